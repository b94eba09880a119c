"""What one command computes with: its devices, threads, memory and cache, and where its jobs run.

This is where Ray, forks and torchrun are chosen. Other packages only describe their work.
"""

import functools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from pgcidl._console import progress
from pgcidl._errors import FirstRankError, PgcidlError
from pgcidl._launch import ranks, worker_count
from pgcidl.compute import distributed
from pgcidl.compute.cache import Cache
from pgcidl.compute.cluster import joined, own_gpu
from pgcidl.compute.devices import (
    FULL,
    check_device_name,
    devices_named,
    fastest_precision,
    torch_threads,
    use_in_this_thread,
)
from pgcidl.compute.executors import (
    Executor,
    ProcessExecutor,
    RayExecutor,
    SerialExecutor,
    Workload,
    can_fork,
)
from pgcidl.compute.memory import (
    WORTH_MAPPING_BYTES,
    Memory,
    Scratch,
    default_budget,
    reuse_freed_memory,
)
from pgcidl.compute.threads import Read, in_step
from pgcidl.compute.worker import Worker
from pgcidl.encoders.encoder import exact_float32
from pgcidl.settings import (
    ComputeSettings,
    ExploreSettings,
    ExtractSettings,
    PredictSettings,
    StudySettings,
)

T = TypeVar("T")
R = TypeVar("R")
S = TypeVar("S", bound=StudySettings | PredictSettings | ExtractSettings | ExploreSettings)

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
    ray: RayExecutor | None = None

    @property
    def device(self) -> torch.device:
        """The device for training and prediction. They need float64, which Apple's GPUs lack."""
        return torch.device("cpu") if self.devices[0].type == "mps" else self.devices[0]

    @property
    def encoding_device(self) -> str:
        """The type of the devices that encode slides, wherever they are."""
        return self.ray.cluster.device if self.ray else self.devices[0].type

    @property
    def workers(self) -> int:
        return self.worker.threads

    def __str__(self) -> str:
        if self.worker.processes > 1:
            return f"{self.device.type}, in {self.worker.processes} processes"
        return str(self.ray.cluster) if self.ray else ", ".join(map(str, self.devices))

    def executor(self, workload: Workload) -> Executor:
        return self.ray or self.local_executor(workload)

    def local_executor(self, workload: Workload) -> Executor:
        """The executor that this machine would use by itself."""
        processes = self._processes_for(workload)
        if processes is None:
            return SerialExecutor(self, torch.get_num_threads())
        if workload.job_bytes:
            processes = min(processes, self.memory.room_for(workload.job_bytes))
        if processes <= 1:
            return SerialExecutor(self, threads=1)
        return ProcessExecutor(replace(self, may_fork=False), processes)

    def prefers_in_step(self, workload: Workload, bag_bytes: Sequence[int]) -> bool:
        """Whether jobs that can share their passes over these bags should run `in_step`.

        Small bags in memory are Python's work, and need an executor's processes. Either way a job
        has one thread, so the choice cannot change its result.
        """
        if self.ray:
            return False
        small_bytes = min(len(bag_bytes) * WORTH_MAPPING_BYTES, self.memory.bytes_for_bags)
        return sum(bag_bytes) > small_bytes or self._processes_for(workload) is None

    def in_step(
        self, jobs: Sequence[Callable[[Read[T]], R]], load: Callable[[Any], T], job_bytes: int
    ) -> Generator[tuple[int, Future[R]], None, None]:
        """Run jobs here that share their passes over some data, as many at once as memory holds."""
        at_once = min(self.memory.room_for(job_bytes), _JOBS_IN_STEP)

        def start_thread() -> None:
            torch.set_num_threads(1)
            use_in_this_thread(self.device)

        with torch_threads(1):
            for first in range(0, len(jobs), at_once):
                together = jobs[first : first + at_once]
                workers = _without_idle_cores(len(together), self.workers)
                with closing(in_step(together, load, workers, start_thread)) as ended:
                    for index, outcome in ended:
                        yield first + index, outcome

    def check_shared(self, paths: Sequence[Path]) -> None:
        """Raise an error if a machine that runs jobs cannot see one of these paths."""
        if self.ray:
            self.ray.cluster.check_shared(paths)

    def hash_ahead(self, paths: Sequence[Path]) -> None:
        """Let any other machines hash these files, which reads every byte. The cache remembers."""
        if self.ray:
            with progress("Fingerprinting slides", len(paths)) as advance:
                list(self.ray.map(lambda on, path, _: on.cache.content_hash(path), paths, advance))

    def _processes_for(self, workload: Workload) -> int | None:
        """How many processes of one thread to use. None if one job with all threads is faster."""
        if workload.is_heavy:
            return None
        most = max(1, _TILES_AT_ONCE // workload.largest_bag)
        processes = 1
        if self.may_fork and self.device.type == "cpu":
            processes = min(workload.jobs, self.workers, most)
        if workload.largest_bag <= _SMALL_BAG:
            return min(_without_idle_cores(workload.jobs, processes), most)
        return processes if 2 * processes > self.workers else None


@contextmanager
def running_on(settings: ComputeSettings, shared: Sequence[Path] = ()) -> Iterator[Runtime]:
    """Set up a command's runtime, and afterwards restore PyTorch's settings and random state.

    `shared` has the paths that a cluster's nodes must be able to see.
    """
    is_first_rank = ranks().rank == 0
    is_alone = ranks().world_size == 1
    if settings.ray and not is_alone:
        raise PgcidlError("--ray and torchrun both spread the work. Use one of them.")
    check_device_name(settings.device)
    reuse_freed_memory()
    threads = worker_count(None if settings.ray else settings.workers)
    devices = devices_named("cpu" if settings.ray else settings.device)
    fastest = _agreed(map(fastest_precision, devices))
    worker = Worker(threads)
    if is_first_rank and not is_alone:
        worker = distributed.DistributedWorker(threads)
        fastest = fastest if fastest == "bfloat16" else FULL
    cache = Cache(settings.cache)
    budget = default_budget() if settings.memory_gb is None else settings.memory_gb * 1e9
    memory = Memory(budget, Scratch(cache.folder))
    with torch_threads(threads), torch.random.fork_rng(devices=[]), ExitStack() as held:
        held.enter_context(exact_float32())
        if devices[0].type == "cuda":  # or PyTorch would also start GPU 0
            held.enter_context(torch.cuda.device(devices[0]))
        if is_first_rank:
            shared = [*shared, held.enter_context(cache.in_use())]
        ray = None
        if settings.ray:
            cluster = held.enter_context(joined(settings.ray, settings.device, settings.workers))
            cluster.check_shared(shared)
            fastest = _agreed(cluster.on_every_node(functools.partial(_fastest, cluster.device)))
            on_worker = ComputeSettings(
                device=cluster.device,
                workers=cluster.cores,
                cache=cache.root,
                memory_gb=settings.memory_gb,
                precision=settings.precision,
            )
            open_runtime = functools.partial(_running_on_ray_worker, on_worker, fastest)
            ray = RayExecutor(cluster, open_runtime, cluster.workers)
        precision = settings.precision or "auto"
        may_fork = is_alone and can_fork()
        yield Runtime(devices, cache, worker, held, precision, fastest, memory, may_fork, ray)


def on_first_rank(workflow: Callable[[S], R]) -> Callable[[S], R]:
    """Under torchrun, run a workflow on rank 0, while the other ranks encode tiles for it.

    Every rank returns the result of rank 0, or fails with it.
    """

    @functools.wraps(workflow)
    def call(settings: S) -> R:
        if ranks().world_size == 1:
            return workflow(settings)
        if ranks().rank:
            compute = settings.compute
            return _serve(ComputeSettings(device=compute.device, workers=compute.workers))
        try:
            result = workflow(settings)
        except Exception as error:
            distributed.release(FirstRankError(str(error)))
            raise
        distributed.release(result)
        return result

    return call


def _serve(settings: ComputeSettings) -> Any:
    with running_on(settings) as runtime:
        outcome = distributed.serve(runtime.device, runtime.workers)
    if isinstance(outcome, FirstRankError):
        raise outcome
    return outcome


@contextmanager
def _running_on_ray_worker(settings: ComputeSettings, fastest: str) -> Iterator[Runtime]:
    if settings.device == "cuda":
        settings = replace(settings, device=f"cuda:{own_gpu()}")
    with running_on(settings) as runtime:
        yield replace(runtime, fastest=fastest, may_fork=False)


def _without_idle_cores(jobs: int, at_once: int) -> int:
    """How many jobs to run at once: a few more than `at_once`, if that is the whole machine.

    Five folds on four cores would leave three idle for the last, and a job may wait for the disk.
    """
    is_whole_machine = at_once == worker_count(None)
    if not is_whole_machine or at_once == 1 or jobs < at_once:
        return at_once
    rounds = jobs // at_once
    return min(jobs, max(at_once + 1, math.ceil(jobs / rounds)))


def _fastest(device: str) -> str:
    return _agreed(map(fastest_precision, devices_named(device)))


def _agreed(precisions: Iterable[str]) -> str:
    offers = set(precisions)
    return offers.pop() if len(offers) == 1 else FULL
