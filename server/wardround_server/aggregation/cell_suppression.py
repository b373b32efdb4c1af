"""The coordinator's half of cell suppression: which evaluation counts each site may disclose.

Test results form a table of site groups by classes. The coordinator learns each group's total and
each class's total over sites, so hiding one small cell is not enough: subtraction would recover
it. In the bipartite graph whose edges are the hidden cells, subtraction recovers exactly the sums
over cuts. A small cell is therefore safe if hidden large cells join its two ends, because every
cut through it then includes a large cell. Any other small cell goes to its group's residual.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from wardround_common.protocol.aggregation import TestGroup
from wardround_server.storage.schema import SiteCounts

# Hiding a further cell costs about 1, slightly more for a large one. Reusing one is almost free.
_REUSE_COST, _COST_PER_PATIENT = 1e-3, 1e-6

_Cell = tuple[int, int]
"""The position of a group, and a class index."""


@dataclass(frozen=True)
class GroupSizes:
    patient_counts: Mapping[int, int]
    """Test patients by class index."""
    can_hide_cells: bool
    """False if the totals without this group are known, as when it joins an unchanged model."""


def select_test_groups(groups: Sequence[GroupSizes], floor: int) -> list[TestGroup]:
    sizes = {
        (position, index): count
        for position, group in enumerate(groups)
        for index, count in group.patient_counts.items()
    }
    small = [cell for cell, count in sizes.items() if 0 < count < floor]
    # A donor to a residual may shrink or vanish, so a group with a residual protects no cell.
    residual = {cell for cell in small if not groups[cell[0]].can_hide_cells}
    while True:
        closed = {position for position, _ in residual}
        usable = {
            cell: count
            for cell, count in sizes.items()
            if count >= floor and groups[cell[0]].can_hide_cells and cell[0] not in closed
        }
        hidden, unprotected = _select_hidden_cells([c for c in small if c not in residual], usable)
        if not unprotected:
            break
        residual |= unprotected
    return [
        _build_group(group.patient_counts, position, hidden, residual, floor)
        for position, group in enumerate(groups)
    ]


def assign_validation_cells(patient_counts: Sequence[int], floor: int) -> tuple[int, ...]:
    """Map each class to itself or, if it is small, to the smallest class that is not."""
    large = [index for index, count in enumerate(patient_counts) if count >= floor]
    host = min(large, key=lambda index: patient_counts[index])
    return tuple(host if 0 < count < floor else index for index, count in enumerate(patient_counts))


def can_rescore(earlier: SiteCounts, groups: Sequence[TestGroup], small: Collection[int]) -> bool:
    """Whether a model's results on changed images, less its `earlier` ones, expose no small cell.

    They would if a group that hid a cell has been split, or a published class is now `small`.
    """
    partition = [set(group.classes) for group in groups]
    return not any(
        index in earlier.classes and index not in earlier.suppressed for index in small
    ) and all(
        set(group.classes) in partition
        for group in earlier.list_groups()
        if group.correct is not None and set(group.classes).intersection(earlier.suppressed)
    )


def select_rescored_groups(
    earlier: Sequence[SiteCounts], groups: Sequence[TestGroup]
) -> tuple[TestGroup, ...]:
    """Publish only the total of a group that hides a cell, now or in any `earlier` results."""
    hidden = {index for counts in earlier for index in counts.suppressed}
    return tuple(
        group
        if set(group.published) - hidden == set(group.classes)
        else TestGroup(classes=group.classes)
        for group in groups
    )


def _select_hidden_cells(
    small: Sequence[_Cell], usable: Mapping[_Cell, int]
) -> tuple[set[_Cell], set[_Cell]]:
    """Return the cells to hide, and the small cells that no path of `usable` cells protects."""
    if not small:
        return set(), set()
    group_count, class_count = np.max([*small, *usable], axis=0) + 1
    costs = scipy.sparse.lil_array((group_count + class_count,) * 2)
    for (position, index), count in usable.items():
        costs[position, group_count + index] = 1 + _COST_PER_PATIENT * count
    hidden, unprotected = set(), set()
    for position, index in small:
        _, predecessors = scipy.sparse.csgraph.dijkstra(
            costs, directed=False, indices=position, return_predecessors=True
        )
        if predecessors[node := group_count + index] < 0:
            unprotected.add((position, index))
            continue
        hidden.add((position, index))
        while node != position:
            group_node, class_node = sorted((int(node), int(predecessors[node])))
            hidden.add((group_node, class_node - int(group_count)))
            costs[group_node, class_node], node = _REUSE_COST, predecessors[node]
    return hidden, unprotected


def _build_group(
    counts: Mapping[int, int], position: int, hidden: set[_Cell], residual: set[_Cell], floor: int
) -> TestGroup:
    merged = [index for index in counts if (position, index) in residual]
    large = [index for index, count in counts.items() if count >= floor]
    donor = max(large, key=counts.__getitem__) if merged and large else None
    # A donor gives up to floor - 1 patients. If too few would remain, all of it is merged.
    if donor is not None and counts[donor] - (floor - max(counts[i] for i in merged)) < floor:
        merged, donor = [*merged, min(large, key=counts.__getitem__)], None
    published = [i for i in counts if i not in merged and (position, i) not in hidden]
    return TestGroup(
        classes=tuple(counts), published=tuple(published), residual=tuple(merged), donor=donor
    )
