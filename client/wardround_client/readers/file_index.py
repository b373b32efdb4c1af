"""Each file's hash and DICOM header, cached so that an unchanged file is read only once."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path

from wardround_client.readers import dicom, picai_box
from wardround_client.readers.case import Case
from wardround_client.readers.decoding import READER_VERSION
from wardround_client.readers.discovery import RASTER_SUFFIXES, VOLUME_SUFFIXES
from wardround_client.verified_files import read_checked_json, write_checked_json
from wardround_common.io.hashing import hash_bytes, hash_file

_DATA_FILE = re.compile(rb"^(?:ElementDataFile\s*=|data ?file:)\s*(.+?)\s*$", re.MULTILINE)
_HEADER_BYTES = 2**16
_SMALL_FILE_BYTES = 2**16
# Headers that another version of the readers cached are read again.
_STAMP_PREFIX = f"{READER_VERSION} {len(dicom.Header._fields)} "


def find_companion_files(path: str) -> list[Path]:
    """Return the voxel file that an .mhd or .nhdr header names."""
    if not path[-5:].lower().endswith((".mhd", ".nhdr")):
        return []
    with Path(path).open("rb") as file:
        names = _DATA_FILE.findall(file.read(_HEADER_BYTES))
    return [found for name in names if (found := Path(path).parent / os.fsdecode(name)).is_file()]


def _read_stamp(path: str | Path) -> str:
    # Unlike the modification time, a copying tool cannot set the change time back.
    stat = os.stat(path)  # noqa: PTH116  (creating a Path takes longer than the call)
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def _hash_with_companions(path: str) -> str:
    # For a small file, `hash_file` spends most of its time on allocating a buffer.
    with open(path, "rb") as file:  # noqa: PTH123
        content = file.read(_SMALL_FILE_BYTES)
    digest = hash_bytes(content) if len(content) < _SMALL_FILE_BYTES else hash_file(Path(path))
    for companion in find_companion_files(path):
        digest = hash_bytes((digest + hash_file(companion)).encode())
    return digest


def compute_case_digest(case: Case) -> str:
    """Hash the case's files as a listing would now, without a cache. Not for .npz rows."""
    if not case.series:
        return picai_box.add_mask_to_digest(case.path, _hash_with_companions(case.path))
    return hash_bytes("".join(map(_hash_with_companions, case.series)).encode())


def _read_header(path: str) -> dicom.Header | None:
    is_named_format = path.lower().endswith((*RASTER_SUFFIXES, *VOLUME_SUFFIXES))
    return None if is_named_format else dicom.read_header(path)


def inspect_file(path: str) -> tuple[str, dicom.Header | None]:
    """Replace a FileIndex where nothing is cached, so that no digest is needed."""
    return "", _read_header(path)


def _parse_entry(entry: str) -> tuple[str, dicom.Header | None]:
    _, digest, header = entry.split("|", 2)
    return digest, dicom.Header(*json.loads(header)) if header else None


class FileIndex:
    """An Inspector whose results are stored in the JSON file `file`.

    Each path's entry is the string `STAMP|DIGEST|HEADER`, which loads faster than a list.
    """

    def __init__(self, file: Path) -> None:
        self._file = file
        self._stored: dict[str, str] = read_checked_json(file) or {}
        self._used: dict[str, str] = {}

    def __call__(self, path: str) -> tuple[str, dicom.Header | None]:
        stamp = _STAMP_PREFIX + _read_stamp(path)
        for companion in find_companion_files(path):
            stamp += f" {_read_stamp(companion)}"
        entry = self._stored.get(path, "")
        if not entry.startswith(f"{stamp}|"):
            digest, header = _hash_with_companions(path), _read_header(path)
            entry = f"{stamp}|{digest}|{json.dumps(header) if header else ''}"
        self._used[path] = entry
        return _parse_entry(entry)

    def save(self) -> None:
        """Store the entries of the inspected files, and drop the others."""
        if self._used != self._stored:
            write_checked_json(self._file, self._used)

    def delete_entries(self, predicate: Callable[[str, dicom.Header | None], bool]) -> None:
        """Delete the stored entries whose path and header satisfy `predicate`."""
        self._used = {
            path: entry
            for path, entry in self._stored.items()
            if not predicate(path, _parse_entry(entry)[1])
        }
        self.save()
