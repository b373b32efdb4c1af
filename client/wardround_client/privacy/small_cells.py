"""The site's half of cell suppression: no figure that it returns covers too few patients."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from wardround_client.errors import SiteError
from wardround_common.protocol.aggregation import TestGroup


def check_cell_size(patients: Collection[str], floor: int) -> None:
    """Raise SiteError if a cell has some patients, but fewer than `floor`."""
    if 0 < len(set(patients)) < floor:
        message = (
            f"It refused a figure that covers fewer patients than its evaluation_floor, {floor}."
        )
        raise SiteError("policy", message)


def partition_group(
    group: TestGroup, patients: Mapping[int, Sequence[str]], floor: int
) -> dict[int, NDArray[np.bool_]] | None:
    """Decide which test cases count toward their own class, and which only toward the group.

    Args:
        group: The coordinator's choice of cells, which this function verifies.
        patients: The patient of each case, by class index.
        floor: The minimum number of patients behind any figure.

    Returns:
        For each class outside the residual, a mask of the cases in its own cell. None if the
        whole group has fewer than `floor` patients.
    """
    if len({patient for index in group.classes for patient in patients[index]}) < floor:
        return None
    residual = {patient for index in group.residual for patient in patients[index]}
    cells = {index: patients[index] for index in group.classes if index not in group.residual}
    if not {*group.published, group.donor} <= {*cells, None}:
        raise SiteError("request", "Published and donor classes must be outside the residual.")
    masks = {index: np.ones(len(cell), np.bool_) for index, cell in cells.items()}
    if group.donor is not None:
        # Cases are in order of content hash, so the choice is arbitrary but repeatable.
        candidates = [p for p in dict.fromkeys(cells[group.donor]) if p not in residual]
        donated = candidates[: max(0, floor - len(residual))]
        masks[group.donor] = ~np.isin(cells[group.donor], donated)
        cells[group.donor] = [patient for patient in cells[group.donor] if patient not in donated]
        residual.update(donated)
    check_cell_size(residual, floor)
    for index in group.published:
        check_cell_size(cells[index], floor)
    # The group's total minus its published rows gives the total of the other cells.
    unpublished = [cell for index, cell in cells.items() if index not in group.published]
    check_cell_size([patient for cell in unpublished for patient in cell], floor)
    return masks
