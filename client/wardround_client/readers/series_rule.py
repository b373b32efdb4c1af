"""The `series` option: a rule that selects among the series or volume files of one study."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

_NUMBERED_PATTERN = re.compile(r"(?P<text>.*)#\s*(?P<selector>\d+|first|last)\s*", re.I)


class SeriesName(NamedTuple):
    description: str
    """The DICOM description, or a volume file's name without its suffix."""
    number: int | None = None
    directory_name: str = ""


def match_series(rule: str, names: Sequence[SeriesName]) -> list[int]:
    """Return the indices that `rule` matches: by description, or else by number or directory."""
    patterns = rule.split("|")
    indices = {index for pattern in patterns for index in _match_description(pattern, names)}
    if not indices:
        # A directory that all the series share is named after the study, not after a series.
        has_series_directories = len({name.directory_name for name in names}) > 1
        indices = {
            index
            for index, name in enumerate(names)
            for pattern in patterns
            if pattern.strip() == str(name.number)
        } or {
            index
            for index, name in enumerate(names)
            for pattern in patterns
            if has_series_directories and _match_text(name.directory_name, pattern)
        }
    return sorted(indices)


def format_series_names(names: Sequence[SeriesName]) -> list[str]:
    """Return a quoted rule for each series, with its number or directory where that is needed."""
    descriptions, numbers = [name.description for name in names], [name.number for name in names]

    def make_rule(name: SeriesName) -> str:
        if name.description and descriptions.count(name.description) == 1:
            return name.description
        if name.number is not None and numbers.count(name.number) == 1:
            return f"{name.description}#{name.number}"
        return name.directory_name

    return [repr(make_rule(name)) for name in names]


def _match_description(pattern: str, names: Sequence[SeriesName]) -> list[int]:
    indices = [index for index, name in enumerate(names) if _match_text(name.description, pattern)]
    if indices or not (parts := _NUMBERED_PATTERN.fullmatch(pattern)):
        return indices
    indices = _match_description(parts["text"], names)
    numbers = [names[index].number or 0 for index in indices] or [0]
    selector = parts["selector"].lower()
    extremes = {"first": min(numbers), "last": max(numbers)}
    number = extremes[selector] if selector in extremes else int(selector)
    return [index for index in indices if (names[index].number or 0) == number]


def _match_text(text: str, pattern: str) -> bool:
    return fnmatchcase(text.casefold(), f"*{pattern.casefold().strip().replace('[', '[[]')}*")
