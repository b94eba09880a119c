"""Work on many slides' files at once.

Decoding, geometry, compression and writing all release Python's lock, so threads gain nearly what
forks would. They also need no PyTorch, and work beside a GPU and on every system.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from pgcidl._launch import worker_count

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 6  # more would wait for the lock, and each may hold a large mask


def in_threads(job: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """Yield each item's result in order. Only a few run ahead, so that stopping early is quick."""
    threads = min(worker_count(None), _MOST_THREADS)
    started: deque[Future[R]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            started.append(pool.submit(job, item))
            if len(started) > 2 * threads:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()
