"""The log and the progress, both on standard error."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

log = logging.getLogger("pgcidl")
Advance = Callable[[float], None]

_LOG_FILE_INTERVAL_S = 15
_RATE_WINDOW_S = 3600  # one end-to-end step can take minutes


def quietly(amount: float) -> None:
    """A progress callback that shows nothing."""


@contextmanager
def saying_each_once() -> Iterator[None]:
    """Drop repeated log messages, which several runs on the same slides would give."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        new = record.getMessage() not in said
        said.add(record.getMessage())
        return new

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


@contextmanager
def silence(is_wanted: bool = True) -> Iterator[None]:
    """Show no message and no progress."""
    before = log.disabled
    log.disabled = before or is_wanted
    try:
        yield
    finally:
        log.disabled = before


def duration(seconds: float) -> str:
    """An estimated time in words, rounded to one unit."""
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(2, seconds):.0f} seconds"


@contextmanager
def progress(description: str, total: int) -> Iterator[Advance]:
    """Show progress: a bar on a terminal, and a line now and then in a log file."""
    console = Console(stderr=True)
    if not console.is_terminal or not total or log.disabled:
        yield _logged_progress(description, total)
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    with Progress(
        *columns,
        TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        speed_estimate_period=_RATE_WINDOW_S,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(description, total=total)
        yield lambda amount: bar.advance(task, amount)


def _logged_progress(description: str, total: int) -> Advance:
    started = last_line = time.monotonic()
    done = 0.0

    def advance(amount: float) -> None:
        nonlocal done, last_line
        done += amount
        now = time.monotonic()
        if done > 0 and now - last_line >= _LOG_FILE_INTERVAL_S:
            last_line = now
            remaining = timedelta(seconds=round((now - started) * max(0, total - done) / done))
            log.info(f"{description}: {done / total:.0%}, {remaining} remaining")

    return advance
