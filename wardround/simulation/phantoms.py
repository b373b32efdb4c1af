"""Synthetic head scans, for trying wardround without data. They depict no patient."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import gaussian_filter

from wardround_common.arrays import Floats
from wardround_common.io.atomic_write import write_atomically
from wardround_common.io.hashing import derive_seed

SIDE_PX = 64
CLASSES = ("normal", "tumour", "cyst", "bleed", "calcification", "atrophy")
TASKS = (("normal", "tumour"), ("normal", "cyst", "bleed"), ("calcification", "atrophy"))
_IMAGES_PER_CLASS = {"train": 40, "val": 20, "test": 25}
_ROWS, _COLUMNS = np.mgrid[-1 : 1 : SIDE_PX * 1j, -1 : 1 : SIDE_PX * 1j]


@dataclass(frozen=True)
class Phantom:
    image: Image.Image
    lesion_mask: NDArray[np.bool_]
    """(SIDE_PX, SIDE_PX): the pixels that the finding covers. All False for `normal`."""


@dataclass(frozen=True)
class _Scanner:
    """The acquisition parameters that distinguish one site's images."""

    blur_px: float
    noise: float
    gamma: float
    shading: float

    @classmethod
    def from_site(cls, site: str, seed: int) -> Self:
        rng = np.random.default_rng(derive_seed(seed, site))
        return cls(*rng.uniform([0.3, 0.01, 0.8, 0.05], [0.8, 0.04, 1.25, 0.3]))

    def acquire_image(self, tissue: Floats, rng: np.random.Generator) -> Image.Image:
        """Apply shading, blur, gamma and Rician noise to `tissue`."""
        shaded = tissue * (1 + self.shading * _ROWS)
        signal = gaussian_filter(shaded, self.blur_px).clip(0, 1) ** self.gamma
        real, imaginary = rng.normal(0, self.noise, (2, SIDE_PX, SIDE_PX))
        magnitude = np.hypot(signal + real, imaginary)
        return Image.fromarray((255 * magnitude.clip(0, 1)).astype(np.uint8))


def write_site(directory: Path, site: str, classes: Sequence[str], seed: int) -> None:
    """Write `directory/SPLIT/CLASS/*.png`, skipping existing files. The output is deterministic."""
    for split, image_count in _IMAGES_PER_CLASS.items():
        for finding in classes:
            for index in range(image_count):
                path = directory / split / finding / f"synthetic-{index:03}.png"
                if not path.exists():
                    phantom = generate_phantom(seed, site, split, finding, index)
                    with write_atomically(path) as temporary_path:
                        phantom.image.save(temporary_path, "PNG")


def generate_phantom(seed: int, site: str, split: str, finding: str, index: int) -> Phantom:
    """Return image `index` of the class `finding` in `split` at `site`, with its lesion mask."""
    rng = np.random.default_rng(derive_seed(seed, site, split, finding, index))
    tissue, lesion_mask = _draw_head(finding, rng)
    return Phantom(_Scanner.from_site(site, seed).acquire_image(tissue, rng), lesion_mask)


def _draw_head(finding: str, rng: np.random.Generator) -> tuple[Floats, NDArray[np.bool_]]:
    """Return an axial slice (skull, cortex, ventricles and `finding`) and its lesion mask."""
    tilt, shift = rng.normal(0, 0.12), rng.normal(0, 0.03, 2)
    x = (_COLUMNS * np.cos(tilt) - _ROWS * np.sin(tilt) + shift[0]) / rng.uniform(0.72, 0.82)
    y = (_COLUMNS * np.sin(tilt) + _ROWS * np.cos(tilt) + shift[1]) / rng.uniform(0.86, 0.95)
    radius = np.hypot(x, y)
    lesion_mask = np.zeros(x.shape, np.bool_)

    def compute_distance(angle: float, offset: float) -> Floats:
        distance: Floats = np.hypot(x - offset * np.cos(angle), y - offset * np.sin(angle))
        return distance

    def fill_region(mask: Floats, intensity: float, *, is_lesion: bool = False) -> None:
        tissue[...] += mask * (intensity - tissue)
        lesion_mask[mask > 0.5] = is_lesion

    folds = gaussian_filter(rng.normal(size=x.shape), 1.3)
    tissue: Floats = 0.45 + 0.05 * np.tanh(folds / folds.std()) * (0.4 + radius)
    has_atrophy = finding == "atrophy"
    ventricle_scale = rng.uniform(1.35, 1.9) if has_atrophy else rng.uniform(0.7, 1.15)
    horn = np.abs(x) - 0.07 - 0.07 * ventricle_scale - 0.5 * y**2
    ventricles = _make_soft_mask(np.hypot(horn / 0.07, y / 0.3), ventricle_scale)
    fill_region(ventricles, 0.15, is_lesion=has_atrophy)
    angle, offset, size = rng.uniform([0, 0.38, 0.11], [2 * np.pi, 0.62, 0.2])
    if finding == "tumour":
        distance = compute_distance(angle, offset) + 0.12 * folds
        fill_region(_make_soft_mask(distance, 1.6 * size), 0.37, is_lesion=True)  # Oedema.
        fill_region(_make_soft_mask(distance, size), rng.uniform(0.6, 0.8), is_lesion=True)
    elif finding == "cyst":
        cyst = _make_soft_mask(compute_distance(angle, offset), size)
        fill_region(cyst, rng.uniform(0.12, 0.28), is_lesion=True)
    elif finding == "bleed":
        crescent = 1 - _make_soft_mask(compute_distance(angle, -1.6 * size), 0.9)
        fill_region(crescent, rng.uniform(0.62, 0.78), is_lesion=True)
    elif finding == "calcification":
        for _ in range(rng.integers(2, 6)):
            distance = compute_distance(rng.uniform(0, 2 * np.pi), rng.uniform(0.25, 0.7))
            fill_region(_make_soft_mask(distance, 0.05), 0.95, is_lesion=True)
    fill_region(1 - _make_soft_mask(radius, 0.85), 0.15)  # Cerebrospinal fluid.
    fill_region(1 - _make_soft_mask(radius, 0.9), 0.95)  # Skull.
    fill_region(1 - _make_soft_mask(radius, 1.0), 0.0)  # Air.
    return tissue, lesion_mask


def _make_soft_mask(distance: Floats, threshold: float) -> Floats:
    """Return a mask that falls smoothly from 1 to 0 as `distance` passes `threshold`."""
    mask: Floats = 0.5 + np.tanh((threshold - distance) / (0.04 * threshold + 0.01)) / 2
    return mask
