"""No combination of the disclosed test counts isolates fewer patients than the floor."""

from itertools import combinations

import numpy as np
import pytest

from wardround_client.errors import SiteError
from wardround_client.privacy.small_cells import partition_group
from wardround_common.protocol import aggregation
from wardround_server.aggregation.cell_suppression import (
    GroupSizes,
    assign_validation_cells,
    select_test_groups,
)

FLOOR = 3


def list_patients(counts, site=0):
    return {index: [f"{site}-{index}-{n}" for n in range(count)] for index, count in counts.items()}


def list_disclosed_sums(table):
    """Return the set of patients behind each count that the coordinator can read."""
    sizes = [GroupSizes(dict(enumerate(map(int, row))), True) for row in table]
    disclosed, class_totals = [], [set() for _ in table.T]
    for site, group in enumerate(select_test_groups(sizes, FLOOR)):
        patients = list_patients(sizes[site].patient_counts, site)
        if (masks := partition_group(group, patients, FLOOR)) is None:
            continue
        cells = {index: set(np.array(patients[index])[mask]) for index, mask in masks.items()}
        disclosed += [set().union(*patients.values()), *(cells[i] for i in group.published)]
        for index, cell in cells.items():
            class_totals[index] |= cell
    return disclosed + class_totals


@pytest.mark.parametrize("seed", range(60))
def test_no_linear_combination_isolates_small_group(seed):
    rng = np.random.default_rng(seed)
    disclosed = list_disclosed_sums(rng.choice([0, 1, 2, 3, 4, 6], rng.integers(1, 5, 2)))
    patients = sorted(set().union(*disclosed))
    sums = np.array([[p in cell for p in patients] for cell in disclosed], float)
    # A group's total is derivable if its indicator vector is in the row space of `sums`.
    remainders = np.eye(len(patients)) - np.linalg.pinv(sums) @ sums
    for size in range(1, FLOOR):
        for group in combinations(remainders, size):
            assert np.abs(np.sum(group, axis=0)).max() > 1e-6


def test_small_cell_with_protecting_cycle_stays_in_class_total():
    table = np.array([[9, 1], [9, 9]])
    assert [len(cell) for cell in list_disclosed_sums(table)] == [10, 18, 18, 10]


def test_site_refuses_to_publish_or_isolate_small_cell():
    patients = list_patients({0: 9, 1: 1})
    for published in ((0, 1), (0,)):
        with pytest.raises(SiteError, match="evaluation_floor"):
            partition_group(aggregation.TestGroup(classes=(0, 1), published=published), patients, 3)


def test_small_validation_class_shares_smallest_sufficient_cell():
    assert assign_validation_cells([50, 1, 4, 0, 2], FLOOR) == (0, 2, 2, 3, 2)
