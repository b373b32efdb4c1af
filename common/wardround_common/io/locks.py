"""Exclusive inter-process locks on directories."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from wardround_common.errors import StorageError

_LOCK_FILE = ".lock"


def is_empty_directory(directory: Path) -> bool:
    """Return whether `directory` is missing, or empty apart from lock and system files."""
    ignored = {_LOCK_FILE, ".DS_Store", "lost+found"}
    return not directory.exists() or (
        directory.is_dir() and {path.name for path in directory.iterdir()} <= ignored
    )


def is_directory_locked(directory: Path) -> bool:
    try:
        with lock_directory(directory):
            return False
    except StorageError:
        return True


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold an exclusive lock on `directory` for the duration of the block.

    Raises:
        StorageError: Another process holds the lock.
    """
    lock = FileLock(directory / _LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise StorageError(
            f"Another wardround is using {directory}. Stop that process first."
        ) from None
    try:
        yield
    finally:
        lock.release()
