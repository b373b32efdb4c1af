"""A prefetching thread-pool map, and the BLAS thread limit."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from threadpoolctl import threadpool_limits

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_with_prefetch(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    thread_count: int,
    initializer: Callable[[], object] = object,
) -> Iterator[Result]:
    """Map `function` over `items` in order, at most `thread_count` items ahead of the consumer.

    Each thread calls `initializer` first.
    """
    with ThreadPoolExecutor(thread_count, initializer=initializer) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def limit_blas_threads() -> threadpool_limits:
    """Limit BLAS to one thread: its threads spin after each product and halve torch's speed.

    The limit applies immediately. Used as a context manager, it is restored on exit.
    """
    return threadpool_limits(1, "blas")
