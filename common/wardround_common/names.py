"""Validated names of sites and classes, and the form in which they are compared."""

import unicodedata
from typing import Annotated

from pydantic import AfterValidator, Field

from wardround_common.errors import format_list

MAX_CLASSES = 1000
MAX_NAME_LENGTH = 100


def normalize_name(name: str) -> str:
    """Normalize a class name for comparison: Unicode form, letter case and whitespace."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _validate_name(name: str) -> str:
    name = " ".join(unicodedata.normalize("NFC", name).split())
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise ValueError(
            f"expected a name of 1 to {MAX_NAME_LENGTH} printable characters, "
            f"got {name[:MAX_NAME_LENGTH]!r} of length {len(name)}"
        )
    return name


def _validate_site_name(name: str) -> str:
    # A site name is also used as a directory name.
    if not name[0].isalnum() or not all(char.isalnum() or char in " ._-" for char in name):
        raise ValueError(
            f"{name!r} cannot name a site. Start with a letter or digit, then use letters, "
            "digits, spaces, '.', '_' or '-'"
        )
    return name


Name = Annotated[str, AfterValidator(_validate_name)]
SiteName = Annotated[Name, AfterValidator(_validate_site_name)]


def _check_unique_names(names: tuple[str, ...]) -> tuple[str, ...]:
    if len({normalize_name(name) for name in names}) < len(names):
        raise ValueError(
            f"the list has a duplicate name: {format_list(names)}. "
            "List each class once; names are case-insensitive"
        )
    return names


ClassNames = Annotated[
    tuple[Name, ...], Field(max_length=MAX_CLASSES), AfterValidator(_check_unique_names)
]
