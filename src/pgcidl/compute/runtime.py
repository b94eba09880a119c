"""The devices, threads and cache of one command, and the Ray cluster that it may hand jobs to."""

import dataclasses
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from pgcidl._console import Advance, quietly
from pgcidl._errors import PgcidlError, SlideError
from pgcidl._launch import ranks, worker_count
from pgcidl.compute.cache import Cache
from pgcidl.compute.cluster import Cluster, joined, own_gpu
from pgcidl.compute.devices import check_device_name, devices_named
from pgcidl.compute.distributed import DistributedWorker
from pgcidl.compute.forks import can_fork, in_forks
from pgcidl.compute.memory import Memory, default_budget, reuse_freed_memory
from pgcidl.compute.passes import Read, in_step
from pgcidl.compute.precision import FULL, fastest_precision
from pgcidl.compute.scratch import Scratch
from pgcidl.compute.worker import Worker
from pgcidl.settings import ComputeSettings

T = TypeVar("T")
R = TypeVar("R")

_SMALL_BAG = 5000  # tiles, up to which more threads gain little
_TILES_AT_ONCE = 100_000  # in all processes together, which bounds their memory
_JOBS_IN_STEP = 128  # each has a thread


@dataclass(frozen=True)
class Runtime:
    """What one command computes with.

    `precision` is the one asked for, and `fastest` the one that all devices gain from. `held` has
    the locks that are released when the command ends, and `memory` the bags that were read.
    """

    devices: list[torch.device]
    cache: Cache
    worker: Worker
    held: ExitStack
    precision: str
    fastest: str
    memory: Memory
    may_fork: bool
    cluster: Cluster | None = None
    cluster_memory_gb: float | None = None  # None lets each worker follow its own machine

    @property
    def device(self) -> torch.device:
        """The device for training and prediction. They need float64, which Apple's GPUs lack."""
        return torch.device("cpu") if self.devices[0].type == "mps" else self.devices[0]

    @property
    def workers(self) -> int:
        return self.worker.threads

    def __str__(self) -> str:
        if self.worker.processes > 1:
            return f"{self.device.type}, in {self.worker.processes} processes"
        return str(self.cluster or ", ".join(map(str, self.devices)))

    def processes_for(self, jobs: int, tiles: int) -> int:
        """How many processes of one thread should share jobs on bags of up to `tiles` tiles.

        0 means that this process should take them in turn, with all threads. The number of threads
        affects rounding, so a resumed run must count its finished `jobs` too.
        """
        processes = min(jobs, self.workers, max(1, _TILES_AT_ONCE // tiles))
        if self.device.type != "cpu" or not self.may_fork:
            processes = 1
        if tiles <= _SMALL_BAG:
            processes = min(_without_idle_cores(jobs, processes), _TILES_AT_ONCE // tiles)
        return processes if tiles <= _SMALL_BAG or 2 * processes > self.workers else 0

    @contextmanager
    def in_one_job(self, is_forked: bool) -> Iterator["Runtime"]:
        """The runtime for one of several runs, with its own locks. A fork does not fork again."""
        with ExitStack() as held:
            yield dataclasses.replace(self, held=held, may_fork=self.may_fork and not is_forked)

    def each(
        self,
        job: Callable[["Runtime", T, Advance], R],
        items: Sequence[T],
        advance: Advance = quietly,
        size: Callable[[T], float] = lambda item: 1,
        processes: int = 0,
    ) -> Generator[R | SlideError, None, None]:
        """`as_finished`, with the results in the items' order."""
        early: dict[int, R | SlideError] = {}
        with closing(self.as_finished(job, items, advance, size, processes)) as results:
            for number in range(len(items)):
                while number not in early:
                    early.update([next(results)])
                yield early.pop(number)

    def as_finished(
        self,
        job: Callable[["Runtime", T, Advance], R],
        items: Sequence[T],
        advance: Advance,
        size: Callable[[T], float],
        processes: int,
    ) -> Generator[tuple[int, R | SlideError], None, None]:
        """Run `job` on each item, here or on the cluster, and yield its number and result.

        A cluster's worker gets `job` once, so it may keep what it has loaded. The job must use
        only the runtime that it is given, and advance the progress by the item's `size`.
        `processes` is from `processes_for`.
        """
        if not self.cluster:
            yield from self._here(partial(_outcome, job, self), items, advance, processes)
            return
        device, cores, cache = self.cluster.device, self.cluster.cores, self.cache.root
        memory_gb = self.cluster_memory_gb
        settings = ComputeSettings(device=device, workers=cores, cache=cache, memory_gb=memory_gb)
        shared = {"precision": self.precision, "fastest": self.fastest, "may_fork": False}
        for number, result in self.cluster.map(partial(_on_worker, settings, shared, job), items):
            advance(size(items[number]))
            yield number, result

    def in_step(
        self, jobs: Sequence[Callable[[Read[T]], R]], load: Callable[[Any], T], job_bytes: int
    ) -> Generator[tuple[int, Future[R]], None, None]:
        """Run jobs here that share their passes over some data, as many at once as memory holds."""
        at_once = min(self.memory.room_for(job_bytes), _JOBS_IN_STEP)
        with _threads(1):
            for first in range(0, len(jobs), at_once):
                together = jobs[first : first + at_once]
                workers = _without_idle_cores(len(together), self.workers)
                with closing(in_step(together, load, workers)) as ended:
                    for number, outcome in ended:
                        yield first + number, outcome

    def _here(
        self, job: Callable[[T, Advance], R], items: Sequence[T], advance: Advance, processes: int
    ) -> Iterator[tuple[int, R]]:
        in_turn = enumerate(job(item, advance) for item in items)
        if not processes:
            yield from in_turn
            return
        with _threads(1):
            if (processes := min(processes, len(items))) > 1:
                yield from in_forks(job, items, processes, advance)
            else:
                yield from in_turn


def _without_idle_cores(jobs: int, at_once: int) -> int:
    """How many jobs to run at once: a few more than `at_once`, if that is the whole machine.

    Five folds on four cores would leave three idle for the last, and a job may wait for the disk.
    """
    if not jobs >= at_once == worker_count(None) > 1:
        return at_once
    return min(jobs, max(at_once + 1, math.ceil(jobs / (jobs // at_once))))


def succeeded(outcome: R | SlideError) -> R:
    """A job's result, or its error raised."""
    if isinstance(outcome, SlideError):
        raise outcome
    return outcome


def _outcome(job: Callable[..., R], *arguments: Any) -> R | SlideError:
    try:
        return job(*arguments)
    except SlideError as error:
        return error.without_traceback()


def _on_worker(
    settings: ComputeSettings, shared: dict[str, Any], job: Callable[..., R], item: Any
) -> R | SlideError:
    if settings.device == "cuda":
        settings = dataclasses.replace(settings, device=f"cuda:{own_gpu()}")
    with running_on(settings) as runtime:
        return _outcome(job, dataclasses.replace(runtime, **shared), item, quietly)


@contextmanager
def running_on(settings: ComputeSettings, shared: Sequence[Path] = ()) -> Iterator[Runtime]:
    """Set up a command's runtime, and afterwards restore PyTorch's threads and random state.

    `shared` has the paths that a cluster's nodes must be able to see.
    """
    ray, is_first_rank = settings.ray, not ranks().rank
    if ray and ranks().world_size > 1:
        raise PgcidlError("--ray and torchrun both spread the work. Use one of them.")
    check_device_name(settings.device)
    reuse_freed_memory()
    count, cache = worker_count(None if ray else settings.workers), Cache(settings.cache)
    devices = devices_named("cpu" if ray else settings.device)
    worker, fastest, cluster = Worker(count), _agreed(map(fastest_precision, devices)), None
    if ranks().world_size > 1 and is_first_rank:
        worker, fastest = DistributedWorker(count), fastest if fastest == "bfloat16" else FULL
    precision = settings.precision or "auto"
    given_gb = settings.memory_gb
    memory = Memory(default_budget() if given_gb is None else given_gb * 1e9, Scratch(cache.folder))
    may_fork = ranks().world_size == 1 and can_fork()
    with _threads(count), torch.random.fork_rng(devices=[]), ExitStack() as held:
        if devices[0].type == "cuda":  # or PyTorch would also start GPU 0
            held.enter_context(torch.cuda.device(devices[0]))
        if is_first_rank:
            in_cache = held.enter_context(cache.in_use())
        if ray:
            cluster = held.enter_context(joined(ray, settings.device, settings.workers))
            cluster.check_shared([*shared, in_cache])
            fastest = _agreed(cluster.on_every_node(partial(_fastest, cluster.device)))
        yield Runtime(
            devices, cache, worker, held, precision, fastest, memory, may_fork, cluster, given_gb
        )


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _fastest(device: str) -> str:
    return _agreed(map(fastest_precision, devices_named(device)))


def _agreed(precisions: Iterable[str]) -> str:
    offers = set(precisions)
    return offers.pop() if len(offers) == 1 else FULL
