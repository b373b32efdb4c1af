"""Sort and validate the slices of a DICOM series or the frames of a multi-frame file."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ORIENTATION_TOLERANCE = 0.01
_POSITION_TOLERANCE_MM = 1e-3
_SPACING_TOLERANCE = 0.25


class SliceLocation(NamedTuple):
    geometry: Sequence[float]
    """Image Position (Patient), then Image Orientation (Patient). Empty if either is absent."""
    thickness_mm: float | None = None
    number: int | None = None
    """Instance Number, or a frame's In-Stack Position Number."""
    time: float | None = None
    """Trigger time or temporal position."""


def compute_depths(locations: Sequence[SliceLocation]) -> NDArray[np.float64]:
    """Return each position along the slice normal, in millimetres."""
    geometry = np.array([location.geometry for location in locations], np.float64)
    depths: NDArray[np.float64] = geometry[:, :3] @ np.cross(geometry[0, 3:6], geometry[0, 6:])
    return depths


def is_cine_loop(locations: Sequence[SliceLocation]) -> bool:
    """Whether `locations` are one position at several times."""
    times = {location.time for location in locations} - {None}
    return len(times) == len(locations) > 1 and np.allclose(
        [location.geometry for location in locations], locations[0].geometry, atol=0.01
    )


def is_evenly_spaced(gaps_mm: NDArray[np.float64]) -> bool:
    return not len(gaps_mm) or bool(np.ptp(gaps_mm) <= _SPACING_TOLERANCE * np.median(gaps_mm))


def sort_slices(locations: Sequence[SliceLocation]) -> list[int]:
    """Return indices in order of position, or of time for a cine loop.

    Raises:
        ValueError: Unless the slices are parallel, at distinct positions and complete.
    """
    if len(locations) == 1:
        return [0]
    if is_cine_loop(locations):
        return sorted(range(len(locations)), key=lambda index: locations[index].time or 0)
    orientations = np.array([location.geometry[3:] for location in locations])
    if not np.allclose(orientations, orientations[0], atol=ORIENTATION_TOLERANCE):
        raise ValueError("its slices lie in several planes, as in a localiser; export one plane")
    depths = compute_depths(locations)
    order: list[int] = depths.argsort().tolist()
    gaps_mm = np.diff(depths[order])
    if (gaps_mm < _POSITION_TOLERANCE_MM).any():
        raise ValueError("it has several images at one position; export one echo, phase or b-value")
    if not (is_evenly_spaced(gaps_mm) or _is_complete([locations[i] for i in order], gaps_mm)):
        raise ValueError(
            f"its slices are unevenly spaced ({gaps_mm.min():.3g} to {gaps_mm.max():.3g} mm) and "
            "SliceThickness and InstanceNumber indicate missing slices; export the whole series"
        )
    return order


def _is_complete(locations: Sequence[SliceLocation], gaps_mm: NDArray[np.float64]) -> bool:
    """Whether uneven spacing comes from the acquisition protocol, not from missing slices."""
    numbers = sorted({location.number for location in locations if location.number is not None})
    is_numbered = len(numbers) == len(locations)
    if is_numbered and np.ptp(np.diff(numbers)):
        return False
    tolerance = 1 + _SPACING_TOLERANCE
    thicknesses = [max(a.thickness_mm or 0, b.thickness_mm or 0) for a, b in pairwise(locations)]
    if (gaps_mm <= tolerance * np.array(thicknesses)).all():
        return True
    # An export may renumber its files, so a gap wider than both neighbours still counts as missing.
    padded = np.pad(gaps_mm, 1)
    return is_numbered and bool((gaps_mm <= tolerance * np.maximum(padded[:-2], padded[2:])).all())
