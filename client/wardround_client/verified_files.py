"""Checksums for a site's cache files, so that a corrupt entry is rebuilt instead of used."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from cachetools import TTLCache

from wardround_common.io.atomic_write import write_atomically, write_file
from wardround_common.io.hashing import hash_bytes

log = logging.getLogger(__name__)

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_CHUNK_BYTES = 2**20

_FileStamp = tuple[Path, int, int, int, int]
# Entries expire, since a failing disk changes a file's content without changing its stamp.
_verified: TTLCache[tuple[_FileStamp, ...], bool] = TTLCache(maxsize=100_000, ttl=24 * 3600)


def verify_entry(paths: Sequence[Path], is_valid: Callable[[], bool]) -> bool:
    """Return whether the cache entry that consists of `paths` exists and passes `is_valid`.

    After it passes, `is_valid` is not called again until one of the files changes or a day passes.
    """
    try:
        stamps = _read_stamps(paths)
    except FileNotFoundError:
        return False
    if stamps not in _verified:
        if not is_valid():
            log.warning("The cache file %s is corrupt and will be rebuilt.", paths[0])
            return False
        _verified[stamps] = True
    return True


def mark_verified(paths: Sequence[Path]) -> None:
    """Record that this process just wrote the entry, so that `verify_entry` need not read it."""
    _verified[_read_stamps(paths)] = True


@contextmanager
def write_with_checksum(path: Path) -> Iterator[Path]:
    """Like `write_atomically`, and append the SHA-256 of the content to the file."""
    with write_atomically(path) as temporary_path:
        yield temporary_path
        with temporary_path.open("r+b") as file:
            file.write(_hash_prefix(file, temporary_path.stat().st_size))
    mark_verified([path])


def has_valid_checksum(path: Path) -> bool:
    """Return whether `path` exists and is exactly as `write_with_checksum` wrote it."""

    def is_valid() -> bool:
        with path.open("rb") as file:
            return _hash_prefix(file, path.stat().st_size - _CHECKSUM_BYTES) == file.read()

    return verify_entry([path], is_valid)


def read_without_checksum(path: Path) -> bytes:
    """Read the content of a file that passed `has_valid_checksum`."""
    with path.open("rb") as file:
        return file.read(path.stat().st_size - _CHECKSUM_BYTES)


def write_checked_json(path: Path, value: object) -> None:
    """Write `value` atomically, in a JSON object that also holds its SHA-256."""
    text = json.dumps(value)
    write_file(path, f'{{"sha256": "{hash_bytes(text.encode())}", "value": {text}}}'.encode())


def read_checked_json(path: Path) -> Any | None:
    """Read a value that `write_checked_json` wrote. Return None if it is missing or corrupt."""
    try:
        document = json.loads(path.read_bytes())
        checksum, value = document["sha256"], document["value"]
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        return None
    return value if hash_bytes(json.dumps(value).encode()) == checksum else None


def _read_stamps(paths: Sequence[Path]) -> tuple[_FileStamp, ...]:
    # Unlike the modification time, the change time cannot be set back by a copying tool.
    return tuple(
        (path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for path, stat in zip(paths, map(os.stat, paths), strict=True)
    )


def _hash_prefix(file: BinaryIO, byte_count: int) -> bytes:
    digest = hashlib.sha256()
    for offset in range(0, byte_count, _CHUNK_BYTES):
        digest.update(file.read(min(_CHUNK_BYTES, byte_count - offset)))
    return digest.digest()
