"""Keep the overlapping classes of a multi-label task from revealing a patient by subtraction.

A site releases one sum for each class. If two findings are marked on the same patients but one,
their difference is that patient's features, however many patients each has. In general, sums can be
combined to cover only a set of cases if the leverages of those cases, in the matrix of class
memberships, add up to at least 1. With disjoint classes, that is the rule of the floor itself.
"""

from collections.abc import Sequence

import numpy as np
import scipy

from wardround_client.readers.case import Case, split_classes
from wardround_common.names import normalize_name

_TOLERANCE = 1e-9


def find_exposed_patients(cases: Sequence[Case], floor: int) -> set[str]:
    """Return the units to leave out, so that any combination of sums covers `floor` patients."""
    if not cases:
        return set()
    units, unit_indices = _enumerate_values([case.unit for case in cases])
    labels, label_indices = _enumerate_values([case.label for case in cases])
    # (patients, distinct labels) case counts, and (distinct labels, classes) memberships.
    case_counts = scipy.sparse.csr_array((np.ones(len(cases)), (unit_indices, label_indices)))
    rows = [[normalize_name(name) for name in split_classes(label)] for label in labels]
    _, class_indices = _enumerate_values([name for row in rows for name in row])
    memberships = np.zeros((len(labels), max(class_indices) + 1))
    memberships[np.repeat(range(len(rows)), list(map(len, rows))), class_indices] = 1
    has_class = (case_counts @ memberships) > 0
    is_retained, patient_counts = np.ones(len(units)), has_class.sum(axis=0)
    while True:
        released = memberships[:, patient_counts >= floor]
        inverse = np.linalg.pinv(released.T * (is_retained @ case_counts) @ released, _TOLERANCE)
        leverages = is_retained * (case_counts @ (released @ inverse * released).sum(axis=1))
        # Rounded, so that ties fall to the same patient on every machine.
        order = np.argsort(-leverages.round(9), kind="stable")
        if leverages[order[: floor - 1]].sum() < 1 - _TOLERANCE:
            return {unit for unit, flag in zip(units, is_retained, strict=True) if not flag}
        is_retained[order[0]] = 0
        patient_counts -= has_class[order[0]]


def _enumerate_values(values: Sequence[str]) -> tuple[list[str], list[int]]:
    """Return the sorted distinct values, and the index of each of `values` among them."""
    indices = {value: index for index, value in enumerate(sorted(set(values)))}
    return list(indices), [indices[value] for value in values]
