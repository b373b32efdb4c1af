"""Group the DICOM files of one study into series, and a series into stacks of slices."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wardround_client.readers import dicom, slice_order
from wardround_client.readers.series_rule import SeriesName
from wardround_common.errors import format_list
from wardround_common.io.hashing import hash_file

_MIN_MERGED_SLICE_COUNT = 3
# Unlabelled images in another plane or size are stray if this many slices agree per such image.
_MIN_SLICES_PER_STRAY = 4
_MAX_UNLABELLED_STRAY_COUNT = 2


class DicomFile(NamedTuple):
    path: str
    digest: str
    header: dicom.Header


Series = list[DicomFile]


def group_series(files: Sequence[DicomFile]) -> list[Series]:
    """Group one study's files by Series Instance UID, and drop duplicate files."""
    by_uid: dict[str, Series] = defaultdict(list)
    for file in _drop_duplicates(files):
        by_uid[file.header.series or file.path].append(file)
    # Some anonymisers give each slice its own UID.
    by_acquisition: dict[Hashable, list[str]] = defaultdict(list)
    for series_uid, (file, *others) in by_uid.items():
        if not others and (header := file.header).geometry:
            plane = tuple(round(cosine, 2) for cosine in header.geometry[3:])
            by_acquisition[header.description, header.series_number, plane].append(series_uid)
    for first_uid, *other_uids in by_acquisition.values():
        if 1 + len(other_uids) >= _MIN_MERGED_SLICE_COUNT:
            by_uid[first_uid] += [by_uid.pop(series_uid)[0] for series_uid in other_uids]
    return list(by_uid.values())


def get_series_name(series: Series) -> SeriesName:
    header = select_primary(series)[0].header
    directory_name = series[0].path.rpartition("/")[0].rpartition("/")[2]
    return SeriesName(header.description, header.series_number, directory_name)


def select_primary(files: Series) -> Series:
    """Drop auxiliary images and secondary captures, unless there is nothing else."""
    images = [file for file in files if file.header.kind != "auxiliary"] or files
    # A secondary capture with a position is a slice of a derived volume.
    return [
        file for file in images if file.header.kind != "secondary_capture" or file.header.geometry
    ] or images


def is_view_set(all_series: Sequence[Series]) -> bool:
    """Whether the series are views in one modality, as in mammography, and so are all cases."""
    modalities = {file.header.modality for series in all_series for file in select_primary(series)}
    return (
        len(modalities) == 1
        and modalities.isdisjoint(dicom.CROSS_SECTIONAL_MODALITIES)
        and all(sum(bool(file.header.geometry) for file in series) < 2 for series in all_series)
    )


def split_into_stacks(series: Series) -> list[Series]:
    """Return the files of each case in `series`, in slice order. Stray images are omitted.

    Raises:
        ValueError: If the series is a mosaic, or its slices do not form one complete stack.
    """
    files = select_primary(series)
    if any(file.header.kind == "mosaic" for file in files):
        raise ValueError(dicom.MOSAIC_MESSAGE)
    positioned = [file for file in files if file.header.geometry]
    if 2 * len(positioned) <= len(files):
        stacks: dict[str, Series] = defaultdict(list)
        for file in files:
            stacks[file.header.volume_id or file.path].append(file)
        return list(stacks.values())
    stack = _drop_strays(positioned)
    return [[stack[i] for i in slice_order.sort_slices([file.header.location for file in stack])]]


def _drop_duplicates(files: Sequence[DicomFile]) -> Iterable[DicomFile]:
    """An export may hold a file twice. Equal UIDs do not prove that, as anonymisers reuse them."""
    uid_counts = Counter(file.header.instance for file in files)

    def get_identity(file: DicomFile) -> str:
        if uid_counts[file.header.instance] == 1:
            return file.path
        return file.digest or hash_file(Path(file.path))

    return {get_identity(file): file for file in files}.values()


def _drop_strays(files: Series) -> Series:
    """Return the slices that have the series' plane and size."""
    if len(files) <= _MIN_SLICES_PER_STRAY:
        return files
    formats = np.array([(*file.header.geometry[3:], *file.header.shape) for file in files])
    deviations = np.abs(formats - np.median(formats, axis=0)).max(axis=1)
    is_stray = deviations > slice_order.ORIENTATION_TOLERANCE
    strays = [file.path for file, flag in zip(files, is_stray, strict=True) if flag]
    stack = [file for file, flag in zip(files, is_stray, strict=True) if not flag]
    if len(strays) > min(_MAX_UNLABELLED_STRAY_COUNT, len(stack) // _MIN_SLICES_PER_STRAY):
        raise ValueError(
            "its slices have several planes or sizes; export one plane. These files differ from "
            f"the rest: {format_list(strays, max_items=3)}"
        )
    return stack
