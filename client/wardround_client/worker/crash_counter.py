"""Crash loop detection: the kernel would kill an out-of-memory worker again on every retry."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from wardround_client.errors import SiteError

MAX_CONSECUTIVE_CRASHES = 3


@contextmanager
def track_crashes(counter_path: Path) -> Iterator[None]:
    """Count consecutive worker crashes during the block, as one byte each in `counter_path`.

    Raises:
        SiteError: The last MAX_CONSECUTIVE_CRASHES jobs all crashed. The count is then reset.
    """
    try:
        with counter_path.open("ab") as file:
            if file.tell() >= MAX_CONSECUTIVE_CRASHES:
                raise SiteError(
                    "memory",
                    f"Its worker crashed {MAX_CONSECUTIVE_CRASHES} times in a row, probably out of "
                    "memory. Lower batch_size or image_size.",
                )
            file.write(b".")
        yield
    finally:
        counter_path.unlink(missing_ok=True)
