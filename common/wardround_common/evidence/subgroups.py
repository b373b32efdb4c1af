"""How the values of an attribute, such as sex or age, map to the subgroups that a plan names."""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Self

from pydantic import Field, model_validator

from wardround_common.names import Name, normalize_name
from wardround_common.records import Record

MAX_ATTRIBUTES = 8
MAX_GROUPS = 12

_DEFAULT_LEVELS: dict[str, tuple[str, ...] | tuple[float, ...]] = {
    "sex": ("female", "male"),
    "age": (40.0, 60.0, 80.0),
}
_SEX_SYNONYMS = {"f": "female", "w": "female", "woman": "female", "m": "male", "man": "male"}
_NUMBER = re.compile(r"(-?\d+(?:[.,]\d+)?) ?([a-z]*)")
# The units of a DICOM Age String, such as 045Y, by their first letter.
_YEARS_PER_UNIT = {"d": 1 / 365.25, "w": 7 / 365.25, "m": 1 / 12}


class Attribute(Record):
    """A site reports on these subgroups by position, so none of its own text leaves it."""

    name: Name
    values: tuple[Name, ...] = Field((), max_length=MAX_GROUPS)
    edges: tuple[float, ...] = Field((), max_length=MAX_GROUPS - 1)
    """Each is the inclusive lower limit of a band. One more band lies below the first."""

    @model_validator(mode="after")
    def _check_levels(self) -> Self:
        if bool(self.values) == bool(self.edges):
            raise ValueError(
                f"the subgroup column {self.name!r} needs its values or band edges, as in "
                'subgroups = { scanner = ["A", "B"], bmi = [25, 30], sex = [] }'
            )
        if any(low >= high for low, high in pairwise(self.edges)):
            raise ValueError(f"the band edges of {self.name!r} must increase, got {self.edges}")
        if len(set(map(self._normalize_value, self.values))) < len(self.values):
            raise ValueError(f"the values of {self.name!r} must be distinct, got {self.values}")
        return self

    def list_groups(self) -> list[str]:
        if self.values:
            return list(self.values)
        bands = [f"{low:g} to under {high:g}" for low, high in pairwise(self.edges)]
        return [f"under {self.edges[0]:g}", *bands, f"{self.edges[-1]:g} and over"]

    def find_group(self, text: str) -> int | None:
        """Return the position of the subgroup of a cell or tag, or None if it has none."""
        key = self._normalize_value(text)
        if self.values:
            keys = list(map(self._normalize_value, self.values))
            return keys.index(key) if key in keys else None
        if not (match := _NUMBER.fullmatch(key)):
            return None
        scale = _YEARS_PER_UNIT.get(match[2][:1], 1) if normalize_name(self.name) == "age" else 1
        return bisect_right(self.edges, float(match[1].replace(",", ".")) * scale)

    def _normalize_value(self, text: str) -> str:
        key = normalize_name(text)
        return _SEX_SYNONYMS.get(key, key) if normalize_name(self.name) == "sex" else key


def parse_subgroups(
    subgroups: Sequence[str] | Mapping[str, Sequence[float] | Sequence[str]],
) -> tuple[Attribute, ...]:
    """Convert the plan's `subgroups`. Raises ValueError if it is invalid."""
    if len(subgroups) > MAX_ATTRIBUTES:
        raise ValueError(f"expected at most {MAX_ATTRIBUTES} subgroups, got {len(subgroups)}")
    attributes = []
    for name in dict.fromkeys(subgroups):
        levels = subgroups[name] if isinstance(subgroups, Mapping) else ()
        levels = levels or _DEFAULT_LEVELS.get(normalize_name(name), ())
        key = "values" if levels and isinstance(levels[0], str) else "edges"
        attributes.append(Attribute.model_validate({"name": name, key: levels}))
    return tuple(attributes)
