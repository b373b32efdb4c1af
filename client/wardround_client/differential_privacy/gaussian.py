"""The Gaussian mechanism, with noise from the operating system's secure random generator."""

import math
import secrets
from collections import Counter
from collections.abc import Sequence

import numpy as np
import scipy

from wardround_common.arrays import Floats

_UNIFORM_BITS = 52
# Outputs lie on a grid, since the low bits of a floating-point sum reveal its addends.
_GRID_STEPS_PER_STD = 1024


def compute_noise_std(sensitivity: float, cost: float) -> float:
    """Compute the noise standard deviation of a release with this L2 `sensitivity` and `cost`."""
    return sensitivity / math.sqrt(cost)


def add_noise(values: Floats, sensitivity: float, cost: float) -> Floats:
    """Return `values` plus Gaussian noise, where one patient changes them by `sensitivity` (L2)."""
    integers = np.frombuffer(secrets.token_bytes(8 * values.size), np.uint64)
    uniform = ((integers >> (64 - _UNIFORM_BITS)) + 0.5) / 2**_UNIFORM_BITS
    noise = scipy.special.ndtri(uniform).reshape(values.shape)
    std = compute_noise_std(sensitivity, cost)
    grid_steps: Floats = np.round((values / std + noise) * _GRID_STEPS_PER_STD)
    # Adding zero turns -0.0 into 0.0, whose sign would otherwise leave.
    return grid_steps * (std / _GRID_STEPS_PER_STD) + 0.0


def clip_rows(rows: Floats, radius: float) -> Floats:
    """Scale down each row whose L2 norm exceeds `radius`."""
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    clipped: Floats = rows * (radius / np.maximum(norms, radius))
    return clipped


def compute_patient_weights(patients: Sequence[Sequence[str]]) -> list[Floats]:
    """Weight images so that each patient's sum to 1 over all classes.

    `patients` has, for each class, the patient of each image. A weighted sum of vectors of norm at
    most r then has the sensitivity r, however many images and classes a patient has.
    """
    image_counts = Counter(patient for class_patients in patients for patient in class_patients)
    return [
        np.array([1 / image_counts[patient] for patient in class_patients])
        for class_patients in patients
    ]
