"""Running jobs in threads: for each of many files, or in step. It needs no PyTorch."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from pgcidl._console import progress
from pgcidl._launch import worker_count

T = TypeVar("T")
R = TypeVar("R")
Read = Callable[[Sequence[Any]], Iterator[T]]  # the items of some keys, which must be sorted

_AHEAD = 2  # items that may wait for a job in step
_MOST_THREADS = 6  # more would wait for Python's lock, and each may hold a large mask


def in_threads(job: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """Yield each item's result in order. Only a few run ahead, so that stopping early is quick.

    Decoding, geometry, compression and writing release Python's lock, so for them threads gain
    nearly what forks would. They also work beside a GPU and on every system.
    """
    threads = min(worker_count(None), _MOST_THREADS)
    started: deque[Future[R]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            started.append(pool.submit(job, item))
            if len(started) > 2 * threads:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()


def with_progress(description: str, job: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """All results of `in_threads`, under a progress bar."""
    results = []
    with progress(description, len(items)) as advance:
        for result in in_threads(job, items):
            results.append(result)
            advance(1)
    return results


def in_step(
    jobs: Sequence[Callable[[Read[T]], R]],
    load: Callable[[Any], T],
    workers: int,
    start_thread: Callable[[], object] | None = None,
) -> Generator[tuple[int, Future[R]], None, None]:
    """Run jobs that share their passes over some data, and yield each that has ended.

    Each has a thread, which first calls `start_thread`, and `workers` of them work at a time.
    A job is given a function to read with, and must read all that it asks for. A pass begins when
    every job has asked, and loads each item once. A job's result does not depend on the others.
    """
    working = threading.Semaphore(workers)
    readers = {index: _Reader[T](working) for index in range(len(jobs))}  # of the running jobs
    with ThreadPoolExecutor(len(jobs), initializer=start_thread) as pool:
        try:
            futures = [pool.submit(readers[index].run, job) for index, job in enumerate(jobs)]
            while readers:
                wanted = {index: reader.requests.get() for index, reader in readers.items()}
                for index, keys in wanted.items():
                    if not keys:
                        del readers[index]
                        yield index, futures[index]
                for key in sorted(set().union(*wanted.values())):
                    item = load(key)
                    for index, reader in readers.items():
                        if key in wanted[index]:
                            reader.give(item)
        finally:
            for reader in readers.values():
                reader.stop()


class _StoppedError(Exception):
    """Ends a job whose result is no longer wanted."""


class _Reader(Generic[T]):
    """The link between one job's thread and the loading thread.

    `requests` has the keys of each pass that the job asks for, and an empty set once it has ended.
    """

    def __init__(self, working: threading.Semaphore) -> None:
        self.requests: SimpleQueue[set[Any]] = SimpleQueue()
        self._items: SimpleQueue[Any] = SimpleQueue()
        self._room = threading.Semaphore(_AHEAD)
        self._working = working
        self._is_stopped = False

    def run(self, job: Callable[[Read[T]], R]) -> R:
        try:
            with self._working:
                self._check_wanted()
                return job(self._read)
        finally:
            self.stop()
            self.requests.put(set())

    def give(self, item: T) -> None:
        if not self._is_stopped:
            self._room.acquire()
            self._items.put(item)

    def stop(self) -> None:
        """End the exchange, and wake whichever side is waiting for the other."""
        self._is_stopped = True
        self._items.put(None)
        self._room.release()

    def _read(self, keys: Sequence[Any]) -> Iterator[T]:
        assert list(keys) == sorted(set(keys))
        if keys:
            self.requests.put(set(keys))
        for _ in keys:
            yield self._next()

    def _next(self) -> T:
        self._working.release()  # another job may work while this one waits
        try:
            item = self._items.get()
            self._room.release()
            self._check_wanted()
            return item
        finally:
            self._working.acquire()

    def _check_wanted(self) -> None:
        if self._is_stopped:
            raise _StoppedError
