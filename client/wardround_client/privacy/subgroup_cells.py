"""Cell suppression for subgroups, and the rounding of variances. The site decides both alone."""

import numpy as np

from wardround_common.arrays import Floats, Integers

NO_GROUP = -1
_VARIANCE_STEPS_PER_DOUBLING = 8


def suppress_subgroups(patients: Integers, groups: Integers, floor: int) -> Integers:
    """Remove cases of one published cell from their subgroups, so that no figure is too small.

    Args:
        patients: (cases,) the patient of each case.
        groups: (attributes, cases) the position of each case's subgroup, or NO_GROUP.
        floor: The minimum number of patients behind any figure or difference of figures.

    Returns:
        `groups`, with NO_GROUP for the cases that must not be counted.
    """
    allowed = groups.copy()
    for position, assignment in enumerate(allowed):
        sizes = {
            group: len(np.unique(patients[assignment == group]))
            for group in np.unique(assignment[assignment != NO_GROUP]).tolist()
        }
        # The cell's total minus its subgroups gives the cases that are in none.
        for group in sorted(sizes, key=sizes.__getitem__):
            if sizes[group] < floor or 0 < len(np.unique(patients[assignment == NO_GROUP])) < floor:
                assignment[assignment == group] = NO_GROUP
        if any(
            _has_small_difference(patients, other, assignment, floor)
            for other in allowed[:position]
        ):
            assignment[:] = NO_GROUP
    return allowed


def round_variances(variances: Floats) -> Floats:
    """Round to steps of 9%.

    An exact clustered variance minus the unclustered one depends only on the patients with several
    images, who may be few.
    """
    steps = np.log2(np.where(variances > 0, variances, 1)) * _VARIANCE_STEPS_PER_DOUBLING
    return np.where(variances > 0, 2 ** (steps.round() / _VARIANCE_STEPS_PER_DOUBLING), 0)


def _has_small_difference(
    patients: Integers, first: Integers, second: Integers, floor: int
) -> bool:
    """Whether a union of subgroups of each attribute differ by some, but too few, patients."""
    _, rows, columns = np.unique(np.stack([patients, first, second]), axis=1) - NO_GROUP
    table = np.zeros((rows.max() + 1, columns.max() + 1))
    np.add.at(table, (rows, columns), 1)
    unions = (np.arange(2 ** len(table))[:, None] >> np.arange(len(table))) & 1
    inside = unions @ table
    # The nearest union of the second attribute has each subgroup that is mostly inside.
    distances = np.minimum(inside, table.sum(axis=0) - inside).sum(axis=1)
    return bool(((distances > 0) & (distances < floor)).any())
