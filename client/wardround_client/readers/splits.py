"""Create the splits that the data does not give, out of its training images."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from wardround_client.readers.case import Case, Split
from wardround_common.io.hashing import derive_seed
from wardround_common.names import normalize_name

_PERCENTAGES: dict[Split, int] = {"test": 20, "val": 15}


def assign_hash_splits(cases: Sequence[Case]) -> list[Case]:
    """Split by the hash of `Case.unit` alone, so that adding images moves no other."""
    missing_splits = _find_missing_splits(cases)

    def choose_split(case: Case) -> Split:
        bucket = derive_seed(case.unit) % 100
        for split, percentage in _PERCENTAGES.items():
            if 0 <= bucket < percentage and split in missing_splits:
                return split
            bucket -= percentage
        return "train"

    return _assign_splits(cases, choose_split) if missing_splits else list(cases)


def assign_simulation_splits(cases: Sequence[Case], seed: int) -> list[Case]:
    """Split by hash where patients are known, and otherwise in exact fractions of each class.

    Images are ordered by `seed` and digest, so names have no effect and copies stay together.
    """
    if any(case.patient for case in cases):
        return assign_hash_splits(cases)
    class_digests, missing_splits = defaultdict(set), _find_missing_splits(cases)
    for case in cases:
        if case.split not in _PERCENTAGES:
            # Combinations of findings are too rare to be divided in fractions.
            key = normalize_name(case.label) if len(case.classes) == 1 else ""
            class_digests[key].add(case.digest)
    splits: dict[str, Split] = {}
    for _, digests in sorted(class_digests.items()):
        order = sorted(digests, key=lambda digest: derive_seed(seed, digest))
        for split in missing_splits:
            for _ in range(len(digests) * _PERCENTAGES[split] // 100):
                splits[order.pop()] = split
    return _assign_splits(cases, lambda case: splits.get(case.digest, "train"))


def _find_missing_splits(cases: Sequence[Case]) -> list[Split]:
    given_splits = {case.split for case in cases}
    return [split for split in _PERCENTAGES if split not in given_splits]


def _assign_splits(cases: Sequence[Case], choose_split: Callable[[Case], Split]) -> list[Case]:
    return [c if c.split in _PERCENTAGES else c._replace(split=choose_split(c)) for c in cases]
