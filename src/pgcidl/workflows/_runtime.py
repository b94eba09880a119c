"""The devices, threads and cache of one command, and the cluster that it may hand work to."""

import dataclasses
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from pgcidl._console import Advance, log, quietly
from pgcidl._errors import PgcidlError, SlideError
from pgcidl._launch import ranks
from pgcidl.compute.cluster import Cluster, joined
from pgcidl.compute.devices import check_device_name, devices_named
from pgcidl.compute.distributed import DistributedWorker
from pgcidl.compute.precision import FULL, MIN_COSINE, fastest_precision, fidelity
from pgcidl.compute.worker import Worker
from pgcidl.encoders.encoder import Encoder
from pgcidl.encoders.spec import MODULE, TUNED
from pgcidl.features.cache import Cache
from pgcidl.features.extractor import Extractor
from pgcidl.workflows._arguments import FromArguments, PathLike, as_path, as_paths, worker_count

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Machine(FromArguments):
    """The arguments, under the workflows' own names, that say where and how to compute."""

    device: str = "auto"
    workers: int | None = None
    cache: PathLike | None = None
    precision: str | None = None
    ray: str | None = None


@dataclass(frozen=True)
class Runtime:
    """`fastest` is the precision that all devices gain from, and `precision` the one asked for.

    `held` has the locks that are released when the command ends.
    """

    devices: list[torch.device]
    workers: int
    cache: Cache
    worker: Worker
    held: ExitStack
    precision: str
    fastest: str
    cluster: Cluster | None = None

    @property
    def device(self) -> torch.device:
        """For training and prediction, which need float64. Apple's GPUs lack it."""
        return torch.device("cpu") if self.devices[0].type == "mps" else self.devices[0]

    def __str__(self) -> str:
        if self.worker.processes > 1:
            return f"{self.device.type}, in {self.worker.processes} processes"
        return str(self.cluster or ", ".join(map(str, self.devices)))

    def extractor(self, encoder: Encoder) -> Extractor:
        extractor = Extractor(encoder.to(self.device), self.cache, self.precision)
        if self.precision == "auto":
            extractor.precision = self._true_and_fastest(encoder, extractor.identity)
        return extractor

    def each(
        self,
        job: Callable[["Runtime", T, Advance], R],
        items: Sequence[T],
        advance: Advance = quietly,
        size: Callable[[T], float] = lambda item: 1,
    ) -> Generator[R | SlideError, None, None]:
        """The job's result for each item in turn, here or on the cluster.

        A cluster's worker gets `job` once, so it may keep what it has loaded. The job must use
        only the runtime that it is given. It advances by `size` for each item.
        """
        if not self.cluster:
            yield from (_outcome(job, self, item, advance) for item in items)
            return
        machine = Machine(self.cluster.device, self.cluster.cores, self.cache.root, self.precision)
        results = self.cluster.map(partial(_on_worker, machine, self.fastest, job), items)
        for item, result in zip(items, results, strict=True):
            advance(size(item))
            yield result

    def _true_and_fastest(self, encoder: Encoder, identity: object) -> str:
        """A trained encoder or a user's module may rest on small differences: it stays as it is."""
        name, lower = encoder.spec.name, self.fastest
        if lower == FULL or name.endswith(TUNED) or name.startswith(MODULE):
            return FULL

        def measure() -> str:
            (cosine,) = self.each(lambda on, *_: fidelity(encoder, on.devices[0], lower), [name])
            return str(succeeded(cosine))

        kind = self.cluster.device if self.cluster else self.devices[0].type
        key = "fidelity", repr(identity), encoder.tile_px, lower, kind, str(torch.__version__)
        if (cosine := float(self.cache.remembered(key, measure))) >= MIN_COSINE:
            return lower
        log.info(f"In {lower}, {name} has a cosine of {cosine:.3f} with {FULL}, so that is used.")
        return FULL


def succeeded(outcome: R | SlideError) -> R:
    if isinstance(outcome, SlideError):
        raise outcome
    return outcome


def _outcome(job: Callable[..., R], *arguments: Any) -> R | SlideError:
    try:
        return job(*arguments)
    except SlideError as error:
        return SlideError(error.status, error.message)  # without the frames that hold its pixels


def _on_worker(machine: Machine, fastest: str, job: Callable[..., R], item: Any) -> R | SlideError:
    with running_on(machine) as runtime:
        return _outcome(job, dataclasses.replace(runtime, fastest=fastest), item, quietly)


@contextmanager
def running_on(machine: Machine, inputs: PathLike | Sequence[PathLike] = ()) -> Iterator[Runtime]:
    """Afterwards PyTorch's thread count and random state are the caller's again.

    A cluster's nodes must see `inputs` too.
    """
    if machine.ray and ranks().world_size > 1:
        raise PgcidlError("--ray and torchrun both spread the work. Use one of them.")
    check_device_name(machine.device)
    count = worker_count(None if machine.ray else machine.workers)
    devices = devices_named("cpu" if machine.ray else machine.device)
    cache = Cache(as_path(machine.cache) if machine.cache else None)
    worker, fastest, cluster = Worker(count), _agreed(map(fastest_precision, devices)), None
    if ranks().world_size > 1 and ranks().rank == 0:
        worker, fastest = DistributedWorker(count), fastest if fastest == "bfloat16" else FULL
    threads, precision = torch.get_num_threads(), machine.precision or "auto"
    torch.set_num_threads(count)
    try:
        with torch.random.fork_rng(devices=[]), ExitStack() as held:
            if ranks().rank == 0:
                in_cache = held.enter_context(cache.in_use())
            if machine.ray:
                cluster = held.enter_context(joined(machine.ray, machine.device, machine.workers))
                cluster.check_shared([*as_paths(inputs), in_cache])
                fastest = _agreed(cluster.on_every_node(partial(_fastest, cluster.device)))
            yield Runtime(devices, count, cache, worker, held, precision, fastest, cluster)
    finally:
        torch.set_num_threads(threads)


def _fastest(device: str) -> str:
    return _agreed(map(fastest_precision, devices_named(device)))


def _agreed(precisions: Iterable[str]) -> str:
    offers = set(precisions)
    return offers.pop() if len(offers) == 1 else FULL
