"""Partition one data set among simulated sites, so that no image is at two of them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wardround_client.readers.case import Case
from wardround_common.io.hashing import derive_seed
from wardround_common.names import normalize_name
from wardround_common.plan import Plan

# An uneven partition still divides this fraction of each class evenly, so every site has some.
_EVEN_FRACTION = 0.3


@dataclass(frozen=True)
class Scenario:
    """A plan, and the cases that each of its sites holds."""

    plan: Plan
    shares: dict[str, list[Case]]


def partition_cases(cases: Sequence[Case], plan: Plan, *, unevenly: bool) -> dict[str, list[Case]]:
    """Divide each class among the sites whose tasks name it, in every split alike.

    A patient's images of a class stay together. Findings overlap, so in a multi-label task all
    images are divided among all sites.
    """

    def get_key(name: str) -> str:
        return normalize_name(name) if plan.task_type == "single-label" else ""

    class_sites: dict[str, dict[str, None]] = defaultdict(dict)
    for task in plan.tasks:
        for name in task.classes:
            class_sites[get_key(name)][task.site] = None
    groups: dict[tuple[str, str | None], dict[str, list[Case]]] = defaultdict(dict)
    for case in cases:
        groups[get_key(case.label), case.split].setdefault(case.unit, []).append(case)
    partitions: dict[str, list[Case]] = {site: [] for site in plan.sites}
    for (key, _), units in groups.items():
        if sites := list(class_sites[key]):
            fractions = np.full(len(sites), 1 / len(sites))
            if unevenly:
                rng = np.random.default_rng(derive_seed(plan.seed, key))
                fractions = _EVEN_FRACTION * fractions + (1 - _EVEN_FRACTION) * rng.dirichlet(
                    [1] * len(sites)
                )
            order = sorted(units, key=lambda unit: derive_seed(plan.seed, "deal", unit))
            ends = np.cumsum(_allocate_counts(len(order), fractions))
            for site, start, end in zip(sites, [0, *ends], ends, strict=False):
                partitions[site] += [case for unit in order[start:end] for case in units[unit]]
    return partitions


def _allocate_counts(count: int, fractions: np.ndarray) -> np.ndarray:
    """Split `count` into integers: 3 for each site in turn, and the remainder by `fractions`."""
    minimums = np.clip(count - 3 * np.arange(len(fractions)), 0, 3)
    ends = (np.cumsum(fractions) * (count - minimums.sum())).round().astype(int)
    sizes: np.ndarray = minimums + np.diff(ends, prepend=0)
    return sizes
