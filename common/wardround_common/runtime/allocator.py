"""glibc malloc tuning. With any other C library, these functions do nothing."""

import ctypes
import platform

# The mallopt parameter numbers from malloc.h.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -2, -3, -8
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def retain_freed_memory() -> None:
    """Keep freed memory for reuse, so that each batch's activations cause no page faults."""
    _set_malloc_options({_TRIM_THRESHOLD: 2**30, _TOP_PAD: 2**26, _MMAP_THRESHOLD: 2**25})


def release_freed_memory() -> None:
    """Return freed memory to the system. An idle process would otherwise keep about 1 GB."""
    # Flower copies each chunk of a message many times. These thresholds let it reuse the buffers.
    _set_malloc_options({_TRIM_THRESHOLD: 2**25, _TOP_PAD: 2**17, _MMAP_THRESHOLD: 2**23})
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def _set_malloc_options(options: dict[int, int]) -> None:
    if _GLIBC:
        # Use one arena, since malloc_trim does not shrink the top of per-thread arenas.
        for option, value in (options | {_ARENA_MAX: 1}).items():
            _GLIBC.mallopt(option, value)
