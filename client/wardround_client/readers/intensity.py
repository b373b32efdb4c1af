"""Map decoded values to grey levels: the CT window, or a percentile range."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from wardround_common.preprocessing import Preprocessing

_SAMPLE_SIZE = 2**20
_AIR_HU, _MIN_AIR_FRACTION = -800, 0.01
_MAX_SOFT_TISSUE_HU = 300
_MAX_NORMALIZED_MAGNITUDE = 30


def sample_values(values: NDArray[Any], channel_count: int) -> NDArray[Any]:
    """Return a flat, evenly strided sample of `values` without padding (NaN)."""
    pixels = values.reshape(-1, channel_count)
    # An odd stride does not alias with an image width that is a power of two.
    sample = pixels[:: (values.size // _SAMPLE_SIZE) | 1].ravel()
    if sample.dtype.kind == "f":
        sample = sample[~np.isnan(sample)]
    return sample if sample.size else np.zeros(1)


def infer_modality(sample: NDArray[Any]) -> Literal["ct", "mr", "unknown"]:
    """Return "ct" if `sample` has air in Hounsfield units, "mr" if it rules those units out."""
    if (sample < _AIR_HU).mean() > _MIN_AIR_FRACTION:
        return "ct"
    low, high = float(sample.min()), float(sample.max())
    # Any CT crop that includes bone or contrast also includes fat or noise below 0 HU.
    is_magnitude_image = low >= 0 and high > _MAX_SOFT_TISSUE_HU
    is_normalized = max(-low, high) < _MAX_NORMALIZED_MAGNITUDE
    return "mr" if is_magnitude_image or is_normalized else "unknown"


def select_window(
    sample: NDArray[Any], modality: str | None, preprocessing: Preprocessing
) -> tuple[float, float]:
    """Return the values that map to black and white. `modality` is `Scan.modality`."""
    if modality is None:
        ct_offset = preprocessing.ct_offset
    else:
        name = modality.lower() or preprocessing.modality
        if name in ("auto", "mixed"):
            name = infer_modality(sample)
        ct_offset = 0 if name == "ct" else None
    if ct_offset is not None:
        level, width = preprocessing.ct_window
        return ct_offset + level - width / 2, ct_offset + level + width / 2
    black, white = _compute_percentiles(sample, preprocessing.percentiles)
    # In a sparse image, both percentiles are the background value.
    return (black, white) if black < white else (float(sample.min()), float(sample.max()))


def _compute_percentiles(sample: NDArray[Any], percentiles: tuple[float, float]) -> list[float]:
    """Equal to `np.percentile`. For 16-bit integers a histogram is several times faster."""
    if sample.dtype.kind not in "iu" or sample.itemsize > 2:
        return [float(value) for value in np.percentile(sample.astype(np.float64), percentiles)]
    lowest = int(sample.min())
    cumulative_counts = np.bincount(np.subtract(sample, lowest, dtype=np.intp)).cumsum()
    ranks = np.array(percentiles) / 100 * (len(sample) - 1)
    lower, upper = cumulative_counts.searchsorted([np.floor(ranks), np.ceil(ranks)], side="right")
    return [float(value) for value in lowest + lower + (upper - lower) * (ranks % 1)]
