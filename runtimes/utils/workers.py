"""A bounded thread pool for processing many photos."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import cv2

from .process import count_usable_cores, disable_malloc_trim

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_WORKERS = 8  # Each holds a decoded photo.


def configure_worker_process() -> None:
    """Configure a process that parallelizes over photos. The settings are process-wide."""
    cv2.setNumThreads(1)
    disable_malloc_trim()  # Pillow holds the GIL while it faults in new pages.


def map_bounded(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int | None = None
) -> Iterator[Result]:
    """Map a function over items on threads, with bounded lookahead so that memory use is constant.

    Args:
        function: Called once for each item.
        items: The arguments, consumed lazily.
        workers: The thread count. None uses the usable cores, up to MAX_WORKERS.

    Yields:
        The results, in the order of `items`.
    """
    workers = workers or min(count_usable_cores(), MAX_WORKERS)
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(workers)
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 4 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
