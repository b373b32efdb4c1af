"""The cases of one class in one split, and their rows in the caches."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from wardround_client.readers.case import Case
from wardround_common.arrays import Integers
from wardround_common.io.hashing import hash_bytes


@dataclass(frozen=True)
class ClassSplit:
    """The images of one class in one split, in order of digest."""

    cases: tuple[Case, ...]
    superset: "ClassSplit | None" = field(default=None, repr=False)
    """Where classes overlap: all the split's images, which the caches then hold only once."""

    def __len__(self) -> int:
        return len(self.cases)

    @cached_property
    def digest(self) -> str:
        return hash_bytes("".join(case.digest for case in self.cases).encode())

    @property
    def cached(self) -> "ClassSplit":
        """The images under which the caches hold these."""
        return self.superset if self.superset and self.cases else self

    @cached_property
    def rows(self) -> Integers | None:
        """The index of each case in `cached`, or None if that is this split."""
        if self.cached is self:
            return None
        return np.array([self.cached.indices[case.digest] for case in self.cases])

    @cached_property
    def indices(self) -> dict[str, int]:
        return {case.digest: index for index, case in enumerate(self.cases)}


def list_cached_splits(splits: Iterable[ClassSplit]) -> list[ClassSplit]:
    """List the distinct `ClassSplit.cached` of `splits`."""
    return list({split.cached.digest: split.cached for split in splits}.values())
