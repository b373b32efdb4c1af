"""A process-wide cache of loaded encoders, cleared after each job since a site is mostly idle."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch
from cachetools import LRUCache

from wardround_common.encoder import Encoder
from wardround_common.runtime import allocator

# A student and a teacher, or one encoder at two precisions.
_MAX_ENCODERS = 2
_encoders: LRUCache[Hashable, Encoder] = LRUCache(_MAX_ENCODERS)


@contextmanager
def retain_memory() -> Iterator[None]:
    """Keep encoders and freed memory for reuse within the block, and release both on exit."""
    allocator.retain_freed_memory()
    try:
        yield
    finally:
        _encoders.clear()
        torch.cuda.empty_cache()
        allocator.release_freed_memory()


def get_cached_encoder(key: Hashable, load: Callable[[], Encoder]) -> Encoder:
    """Return the encoder cached under `key`, calling `load` on a miss.

    All sites in one process share the cache.
    """
    if key not in _encoders:
        if len(_encoders) == _MAX_ENCODERS:
            _encoders.popitem()  # Evict before loading, to bound peak memory.
        _encoders[key] = load()
    return _encoders[key]
