"""PI-CAI file names, and the box around the prostate that is cropped from each scan."""

import re
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from wardround_client.readers.discovery import VOLUME_SUFFIXES, split_path
from wardround_client.readers.scan import Scan
from wardround_client.readers.voxel_grid import VoxelGrid
from wardround_common.io.hashing import hash_bytes, hash_file

PICAI_NAME = re.compile(r"(?P<patient>\d{5})_(?P<study>\d{7})_(?P<sequence>[a-z0-9]+)", re.I)

GLAND_FIELD_MM = (96.0, 96.0, 80.0)
# Without a mask the box is centred on the scan, where the gland may be off centre.
UNMASKED_FIELD_MM = (144.0, 144.0, 96.0)
_MASK_DIRECTORY = "anatomical_delineations/whole_gland/AI"
# The subdirectories of _MASK_DIRECTORY in order of preference. Early releases have none.
_MASK_SOURCES = ("Bosma22b", "Guerbet23", "")
# ROOT/images/FOLD/PATIENT/FILE has four parents up to ROOT.
_MAX_PARENT_COUNT = 4


def match_file_name(path: str) -> re.Match[str] | None:
    return PICAI_NAME.fullmatch(split_path(path)[1])


def find_gland_mask(path: str) -> Path | None:
    """Return the study's whole-gland mask in a clone of picai_labels near the image at `path`.

    The lookup depends on `path` alone, so that training and prediction find the same mask.
    """
    file_name = f"{split_path(path)[1].rpartition('_')[0]}.nii.gz"
    candidates = (
        directory / source / file_name
        for parent in Path(path).absolute().parents[:_MAX_PARENT_COUNT]
        for directory in (
            parent / _MASK_DIRECTORY,
            *_find_clones(parent, parent.stat().st_mtime_ns),
        )
        for source in _MASK_SOURCES
    )
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def add_mask_to_digest(path: str, digest: str) -> str:
    """Extend the digest of a PI-CAI image with its gland mask, which determines its pixels."""
    is_picai = path.lower().endswith(VOLUME_SUFFIXES) and match_file_name(path)
    mask_path = find_gland_mask(path) if is_picai else None
    return hash_bytes((digest + hash_file(mask_path)).encode()) if mask_path else digest


def apply_box(scan: Scan, grid: VoxelGrid, mask: VoxelGrid | None) -> Scan:
    """Centre the box of `scan`, whose voxels are `grid`, on the bounding box of `mask`."""
    if mask is None or not mask.values.any():
        return replace(scan, field_mm=UNMASKED_FIELD_MM)
    indices = np.argwhere(mask.values)[:, :3]
    offset = (indices.min(axis=0) + indices.max(axis=0) - mask.values.shape[:3] + 1) / 2
    centre_mm = mask.centre_mm + offset @ mask.steps_mm
    offset = np.linalg.solve(grid.steps_mm.T, centre_mm - grid.centre_mm)
    if (np.abs(offset) > np.array(grid.values.shape[:3]) / 2).any():
        raise ValueError("its centre is outside the scan; use the mask published for this study")
    depth, height, width = (offset * grid.spacing_mm).round(2).tolist()
    return replace(scan, field_mm=GLAND_FIELD_MM, centre_offset_mm=(width, height, depth))


@lru_cache(maxsize=64)
def _find_clones(parent: Path, modified_ns: int) -> list[Path]:
    """Return the mask directories of clones in `parent`. `modified_ns` invalidates the cache."""
    return sorted(parent.glob(f"*/{_MASK_DIRECTORY}"))
