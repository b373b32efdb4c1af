"""Values taken from a file's path in place of a column: `directory:N` and `filename:N`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from wardround_client.readers.case import Split, parse_split
from wardround_client.readers.discovery import split_path

_FIELD = re.compile(r"(directory|filename)\s*:\s*(-?[1-9]\d*)", re.IGNORECASE)
_FILENAME_SEPARATOR = re.compile(r"[ _.-]+")


@dataclass(frozen=True)
class PathField:
    """The Nth directory below the data's root, or the Nth part of the file name."""

    kind: str
    position: int
    """From 1. Negative positions count from the end."""

    def __str__(self) -> str:
        return f"{self.kind}:{self.position}"

    def get_value(self, root: str, path: str) -> str:
        """Return the field of the file `path`, or an empty string if it has no such field."""
        if self.kind == "directory":
            parts = get_directory_names(root, path.rpartition("/")[0])
        else:
            parts = split_filename(path)
        if abs(self.position) > len(parts):
            return ""
        return parts[self.position - (self.position > 0)]


def find_path_fields(columns: Mapping[Any, str]) -> dict[str, PathField]:
    """Return the roles that `columns` maps to a part of the path instead of a heading."""
    return {
        role: PathField(match[1].lower(), int(match[2]))
        for role, name in columns.items()
        if role != "path" and (match := _FIELD.fullmatch(name.strip()))
    }


def get_directory_names(root: str, directory: str) -> list[str]:
    """Return the names from `root` down to `directory`; none if it lies elsewhere."""
    return directory[len(root) + 1 :].split("/") if directory.startswith(f"{root}/") else []


def split_filename(path: str) -> list[str]:
    return _FILENAME_SEPARATOR.split(split_path(path)[1])


def find_directory_split(root: str, path: str) -> Split | None:
    """Return the split that the outermost train, val or test directory of `path` gives."""
    return _find_split(root, path.rpartition("/")[0])


@lru_cache(maxsize=1024)
def _find_split(root: str, directory: str) -> Split | None:
    return next(filter(None, map(parse_split, get_directory_names(root, directory))), None)
