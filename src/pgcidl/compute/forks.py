"""Running jobs side by side on one machine, in forked processes.

Work on small bags is mostly Python's, so threads would take turns. A fork starts at once, and
shares the bags that are in memory.
"""

import ctypes
import multiprocessing
import os
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Generator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar, cast

import torch

from pgcidl._console import Advance
from pgcidl._errors import PgcidlError

T = TypeVar("T")
R = TypeVar("R")

_PR_SET_PDEATHSIG = 1
_PROGRESS_SECONDS = 0.2


def can_fork() -> bool:
    """Whether a fork is safe. It is not beside CUDA, or under the system libraries of macOS."""
    is_daemon = multiprocessing.current_process().daemon  # which may have no children
    return sys.platform == "linux" and not is_daemon and not torch.cuda.is_available()


def in_forks(
    job: Callable[[T, Advance], R], items: Sequence[T], processes: int, advance: Advance
) -> Generator[tuple[int, R], None, None]:
    """Yield each item's number and result as it finishes.

    The job must use one thread of PyTorch's, and not log.
    """
    context = multiprocessing.get_context("fork")
    forks: dict[Any, BaseProcess] = {}  # by our end of the pipe to each
    upcoming, unfinished = iter(range(len(items))), len(items)
    try:
        for _ in range(processes):
            ours, theirs = context.Pipe()
            fork = context.Process(target=_serve, args=(job, items, theirs, os.getpid()))
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                fork.start()  # Python warns of other threads, such as the progress bar's
            forks[ours] = fork
            theirs.close()
            ours.send(next(upcoming, None))
        while unfinished:
            for pipe in cast(list[Connection], wait(list(forks))):
                match _receive(pipe):
                    case ("progress", amount):
                        advance(amount)
                    case ("error", error):
                        raise error
                    case ("result", number, result, amount):
                        advance(amount)
                        unfinished -= 1
                        pipe.send(next(upcoming, None))
                        yield number, result
    finally:
        for pipe, process in forks.items():
            process.kill()
            process.join()
            pipe.close()


def _receive(pipe: Connection) -> tuple[Any, ...]:
    try:
        return pipe.recv()
    except (EOFError, ConnectionError):
        raise PgcidlError(
            "A worker process was killed, probably for lack of memory. Run the same command "
            "again, with a lower --workers or --memory-gb."
        ) from None


def _serve(
    job: Callable[[T, Advance], object], items: Sequence[T], pipe: Connection, parent: int
) -> None:
    """Do the items whose numbers arrive, until the parent kills this process."""
    # An orphan would go on writing, and hold the output folder's lock.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for stop in (signal.SIGINT, signal.SIGTERM):  # the parent gets them too, and says so once
        signal.signal(stop, signal.SIG_IGN)
    while os.getppid() == parent:
        if (number := pipe.recv()) is None:
            continue
        advance = _Progress(pipe)
        try:
            pipe.send(("result", number, job(items[number], advance), advance.unsent))
        except Exception as error:
            if not isinstance(error, PgcidlError | OSError):
                error.add_note(traceback.format_exc())
            pipe.send(("error", error))


class _Progress:
    """A job's progress, sent a few times a second. Each message takes a core from some job."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe, self._sent_at, self.unsent = pipe, time.monotonic(), 0.0

    def __call__(self, amount: float) -> None:
        self.unsent += amount
        if (now := time.monotonic()) > self._sent_at + _PROGRESS_SECONDS:
            self._pipe.send(("progress", self.unsent))
            self._sent_at, self.unsent = now, 0.0
