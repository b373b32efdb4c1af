"""One labelled image or volume before decoding, and the result of listing a data set."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from wardround_common.errors import DataError, format_list
from wardround_common.io.hashing import hash_bytes
from wardround_common.names import normalize_name

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
SPLIT_WORDS: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validate": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
_SPLIT_NAME = re.compile(rf"({'|'.join(SPLIT_WORDS)})(?:[ _-]?(?:set|data|dataset|images|split))?")
_MAX_LISTED_PROBLEMS = 1000
# A control character, which no class name of a plan can contain.
_CLASS_SEPARATOR = "\x1f"
UNHASHED_DIGESTS = ("", hash_bytes(b""))
"""A case's digest when its files were listed without being hashed."""


class Case(NamedTuple):
    """Partition files store these fields by position, so append new ones with defaults."""

    path: str
    label: str
    """The class; in a multi-label task, `join_classes` of one class for each known finding."""
    split: Split | None
    digest: str
    """SHA-256 of the content, which moving or renaming a file does not change."""
    array: str | None = None
    """For an image in an .npz file: the name of the array that holds it at index `row`."""
    row: int = 0
    patient: str | None = None
    series: tuple[str, ...] = ()
    """For DICOM: the files, sorted by slice position."""
    site: str | None = None
    """The value of a simulation's `sites_by` column."""
    attributes: tuple[str, ...] = ()
    """In a simulation: alternating names and values of the plan's `subgroups`."""
    study: str | None = None
    """The Study Instance UID, or the value of the mapped `study` column."""
    parts: tuple["Case", ...] = ()
    """The sequences or the views of a case that has several inputs. `path` is the first one's."""
    sequence: str = ""
    """For a part: the name of its sequence. Empty for a view."""
    frames: tuple[int, ...] = ()
    """For a sequence whose files hold several b-values: the indices of the frames to keep."""

    @property
    def classes(self) -> list[str]:
        return split_classes(self.label)

    @property
    def unit(self) -> str:
        """The unit that splits and the floor count: the patient if known, else the image."""
        return f"patient {self.patient}" if self.patient else self.digest

    @property
    def first_file(self) -> str:
        """A file of the case; `path` is a directory for a DICOM series."""
        if self.parts:
            return self.parts[0].first_file
        return self.series[0] if self.series else self.path

    @property
    def views(self) -> tuple["Case", ...]:
        """The cases that `group_by` combined into this one, or else this case."""
        return self.parts if self.parts and not self.parts[0].sequence else (self,)

    @property
    def inputs(self) -> list["Case"]:
        """The single images and series of which the case consists."""
        return [leaf for part in self.parts for leaf in part.inputs] or [self]

    def list_digests(self) -> list[str]:
        """List the digest of the case, and those that its parts have under other options."""
        return [self.digest, *(digest for part in self.parts for digest in part.list_digests())]


def combine_parts(parts: Sequence[Case]) -> Case:
    """Return one case for `parts`, with the label, split and patient of the first."""
    lines = sorted(f"{part.sequence} {part.frames} {part.digest}" for part in parts)
    digest = "" if parts[0].digest in UNHASHED_DIGESTS else hash_bytes("\n".join(lines).encode())
    return parts[0]._replace(digest=digest, series=(), parts=tuple(parts), sequence="", frames=())


@dataclass
class Listing:
    """The cases of a data set. Every text here may name files, so it stays at the site."""

    cases: list[Case] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Errors, each naming a file or a row. Any one stops a run."""
    notes: list[str] = field(default_factory=list)
    """Warnings, and what was inferred or skipped."""
    unused_columns: list[str] = field(default_factory=list)
    """The headings of the sheet columns that have no role."""


def join_classes(classes: Iterable[str]) -> str:
    return _CLASS_SEPARATOR.join(classes)


def split_classes(label: str) -> list[str]:
    return label.split(_CLASS_SEPARATOR)


def list_class_names(cases: Iterable[Case]) -> set[str]:
    return {name for label in {case.label for case in cases} for name in split_classes(label)}


def raise_for_problems(problems: list[str]) -> None:
    """Raise one DataError that lists `problems`, if there are any."""
    if problems:
        listed = format_list(problems, separator="\n", max_items=_MAX_LISTED_PROBLEMS)
        raise DataError(f"Fix these problems in the data ({len(problems)} in all):\n{listed}")


def normalize_id(text: str) -> str:
    """Return the form in which ids are compared. Spreadsheets drop leading zeros."""
    key = normalize_name(text)
    return (key.lstrip("0") or "0") if key.isdigit() else key


def parse_split(name: str) -> Split | None:
    """Return the split that a cell or directory name such as `Training` or `test_set` denotes."""
    match = _SPLIT_NAME.fullmatch(normalize_name(name))
    return SPLIT_WORDS[match[1]] if match else None
