"""Running jobs in step, so that one pass over some data serves them all."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")
Read = Callable[[Sequence[Any]], Iterator[T]]  # the items of some keys, which must be sorted

_AHEAD = 2  # items that may wait for a job


class _StoppedError(Exception):
    """Ends a job whose result is no longer wanted."""


@dataclass
class _Reader(Generic[T]):
    """One job. `asked` has the keys of a pass that has yet to begin."""

    asked: frozenset[Any] | None = None
    waiting: deque[T] = field(default_factory=deque)
    is_done: bool = False


def in_step(
    jobs: Sequence[Callable[[Read[T]], R]], load: Callable[[Any], T], workers: int
) -> Generator[tuple[int, Future[R]], None, None]:
    """Run each job in a thread, of which `workers` work at a time. Yield each that has ended.

    A job is given a function to read with, and must read all that it asks for. A pass begins when
    every job has asked, and loads each item once. A job's result does not depend on the others.
    """
    passes = _Passes[T](len(jobs), workers)
    with ThreadPoolExecutor(len(jobs), initializer=torch.set_num_threads, initargs=(1,)) as pool:
        try:
            running = {n: pool.submit(passes.run, n, job) for n, job in enumerate(jobs)}
            while running:
                wanted = passes.next_pass()
                for number in running.keys() - wanted.keys():
                    yield number, running.pop(number)
                for key in sorted(set().union(*wanted.values())):
                    passes.hand_out(load(key), [n for n, keys in wanted.items() if key in keys])
        finally:
            passes.stop()


class _Passes(Generic[T]):
    """What the jobs' threads and the loading thread tell each other."""

    def __init__(self, jobs: int, workers: int) -> None:
        self._readers = [_Reader[T]() for _ in range(jobs)]
        self._workers = threading.Semaphore(workers)
        self._changed = threading.Condition()
        self._is_stopped = False

    def run(self, number: int, job: Callable[[Read[T]], R]) -> R:
        reader = self._readers[number]
        try:
            with self._workers:
                self._check_wanted()
                return job(partial(self._read, reader))
        finally:
            with self._changing():
                reader.is_done = True
                reader.waiting.clear()

    def next_pass(self) -> dict[int, frozenset[Any]]:
        """The keys that each unfinished job wants, once all have said so."""
        readers = self._readers
        with self._changed:
            self._changed.wait_for(lambda: all(r.is_done or r.asked for r in readers))
            wanted = {number: r.asked for number, r in enumerate(readers) if r.asked}
            for reader in readers:
                reader.asked = None
        return wanted

    def hand_out(self, item: T, numbers: Sequence[int]) -> None:
        readers = [self._readers[number] for number in numbers]
        with self._changing():
            self._changed.wait_for(lambda: all(len(r.waiting) < _AHEAD for r in readers))
            for reader in readers:
                if not reader.is_done:
                    reader.waiting.append(item)

    def stop(self) -> None:
        with self._changing():
            self._is_stopped = True

    def _read(self, reader: _Reader[T], keys: Sequence[Any]) -> Iterator[T]:
        assert list(keys) == sorted(set(keys))
        with self._changing():
            reader.asked = frozenset(keys)
        for _ in keys:
            yield self._next(reader)

    def _next(self, reader: _Reader[T]) -> T:
        self._workers.release()  # another job may work while this one waits
        try:
            with self._changing():
                self._changed.wait_for(lambda: reader.waiting or self._is_stopped)
                self._check_wanted()
                return reader.waiting.popleft()
        finally:
            self._workers.acquire()

    def _check_wanted(self) -> None:
        if self._is_stopped:
            raise _StoppedError

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._changed:
            yield
            self._changed.notify_all()
