"""Executors, which run a job for each of several items: in turn, in processes, or on Ray.

`Runtime.executor` chooses one from a description of the work.
"""

from __future__ import annotations

import ctypes
import mmap
import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np
import torch

from pgcidl._console import Advance, quietly
from pgcidl._errors import PgcidlError, SlideError
from pgcidl.compute.cluster import Cluster
from pgcidl.compute.devices import torch_threads

if TYPE_CHECKING:
    from pgcidl.compute.runtime import Runtime

T = TypeVar("T")
R = TypeVar("R")
Job = Callable[["Runtime", T, Advance], R]
Size = Callable[[T], float]
Completed = Generator[tuple[int, R | SlideError], None, None]

_PR_SET_PDEATHSIG = 1
_PROGRESS_SECONDS = 0.2
_inherited: Callable[[int], Any]  # in a fork, the function that does the item of some number


@dataclass(frozen=True)
class Workload:
    """A description of some work, from which the runtime chooses an executor.

    `jobs` includes those that an interrupted run has finished, because it decides the number of
    threads, which affects rounding. `largest_bag` counts tiles, and each job holds `job_bytes`.
    A heavy job keeps a machine busy by itself, as one that runs an encoder does.
    """

    jobs: int = 1
    largest_bag: int = 1
    job_bytes: int = 0
    is_heavy: bool = False


HEAVY = Workload(is_heavy=True)


class Executor(Protocol):
    """Runs `job(runtime, item, advance)` for each item. A `SlideError` becomes the item's result.

    A job must use only the runtime that it is given, and advance the progress by the item's `size`.
    It may keep what it loads, since each worker gets it once. Up to `at_once` jobs run at a time.
    Local jobs share what this process has in memory, and its console.
    """

    at_once: int
    is_local: bool

    def as_completed(
        self, job: Job[T, R], items: Sequence[T], advance: Advance, size: Size[T]
    ) -> Completed[R]:
        """Yield each item's index and result as it finishes. Closing this stops the others."""

    def map(
        self,
        job: Job[T, R],
        items: Sequence[T],
        advance: Advance = quietly,
        size: Size[T] = lambda item: 1,
    ) -> Generator[R | SlideError, None, None]:
        """Yield the results in the items' order."""
        early: dict[int, R | SlideError] = {}
        with closing(self.as_completed(job, items, advance, size)) as completed:
            for wanted in range(len(items)):
                while wanted not in early:
                    index, result = next(completed)
                    early[index] = result
                yield early.pop(wanted)


@dataclass
class SerialExecutor(Executor):
    """Runs the jobs in turn in this process, with this many of PyTorch's `threads`."""

    runtime: Runtime
    threads: int
    at_once = 1
    is_local = True

    def as_completed(
        self, job: Job[T, R], items: Sequence[T], advance: Advance, size: Size[T]
    ) -> Completed[R]:
        with torch_threads(self.threads):
            for index, item in enumerate(items):
                yield index, _outcome(job, self.runtime, item, advance)


@dataclass
class ProcessExecutor(Executor):
    """Runs the jobs in forked processes of one thread each.

    Work on small bags is mostly Python's, so threads would take turns. A fork starts at once, and
    inherits the job, the items and the bags in memory. Only results are pickled.
    """

    runtime: Runtime
    at_once: int
    is_local = True

    def as_completed(
        self, job: Job[T, R], items: Sequence[T], advance: Advance, size: Size[T]
    ) -> Completed[R]:
        if len(items) < 2:
            yield from SerialExecutor(self.runtime, 1).as_completed(job, items, advance, size)
            return
        progress = np.frombuffer(mmap.mmap(-1, 8 * len(items)))  # shared with the forks

        def run(index: int) -> tuple[int, R | SlideError]:
            advance_item = partial(np.add.at, progress, index)
            return index, _outcome(job, self.runtime, items[index], advance_item)

        processes = min(self.at_once, len(items))
        context = multiprocessing.get_context("fork")
        pool = ProcessPoolExecutor(processes, context, _start_fork, (run, os.getpid()))
        try:
            with torch_threads(1):
                yield from _completed_in(pool, progress, advance)
        except BrokenExecutor:
            raise PgcidlError(
                "A worker process was killed, probably for lack of memory. Run the same command "
                "again, with a lower --workers or --memory-gb."
            ) from None
        finally:
            for fork in list(pool._processes.values()):  # `kill_workers` came with Python 3.14
                fork.kill()
            pool.shutdown()


@dataclass
class RayExecutor(Executor):
    """Runs the jobs on a cluster, each with a runtime that `open_runtime` sets up on its worker."""

    cluster: Cluster
    open_runtime: Callable[[], AbstractContextManager[Runtime]]
    at_once: int
    is_local = False

    def as_completed(
        self, job: Job[T, R], items: Sequence[T], advance: Advance, size: Size[T]
    ) -> Completed[R]:
        for index, result in self.cluster.map(partial(_on_worker, self.open_runtime, job), items):
            advance(size(items[index]))
            yield index, result


def succeeded(outcome: R | SlideError) -> R:
    """Return a job's result, or raise its error."""
    if isinstance(outcome, SlideError):
        raise outcome
    return outcome


def can_fork() -> bool:
    """Whether a fork is safe. It is not beside CUDA, or under the system libraries of macOS."""
    is_daemon = multiprocessing.current_process().daemon  # which may have no children
    return sys.platform == "linux" and not is_daemon and not torch.cuda.is_available()


def _outcome(job: Job[T, R], runtime: Runtime, item: T, advance: Advance) -> R | SlideError:
    try:
        return job(runtime, item, advance)
    except SlideError as error:
        return error.without_traceback()


def _on_worker(
    open_runtime: Callable[[], AbstractContextManager[Runtime]], job: Job[T, R], item: T
) -> R | SlideError:
    with open_runtime() as runtime:
        return _outcome(job, runtime, item, quietly)


def _completed_in(pool: ProcessPoolExecutor, progress: Any, advance: Advance) -> Completed[Any]:
    """Submit all items and yield their results, while passing on the `progress` of each."""
    finished: SimpleQueue[Future[Any]] = SimpleQueue()
    # Python warns of forking beside other threads, such as the progress bar's.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        for index in range(len(progress)):
            pool.submit(_run_inherited, index).add_done_callback(finished.put)
    reported = 0.0
    for _ in progress:
        future = None
        while future is None:
            with suppress(Empty):
                future = finished.get(timeout=_PROGRESS_SECONDS)
            total = float(progress.sum())
            advance(total - reported)
            reported = total
        yield future.result()


def _start_fork(run: Callable[[int], Any], parent: int) -> None:
    global _inherited
    _inherited = run
    # An orphan would go on writing, and hold the output folder's lock.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    for stop in (signal.SIGINT, signal.SIGTERM):  # the parent gets them too, and says so once
        signal.signal(stop, signal.SIG_IGN)


def _run_inherited(index: int) -> Any:
    return _inherited(index)
