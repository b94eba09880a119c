"""Running jobs on a Ray cluster. Only `--ray` imports Ray."""

import importlib
import logging
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

from pgcidl._errors import PgcidlError, SlideError

T = TypeVar("T")
R = TypeVar("R")

_RETRIES = 3
_WATCHED = 256  # the oldest tasks, since each one that a wait names makes it slower
_SEE_ALL_GPUS = "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"
_CORES = 4  # for each worker: fewer would mean more copies of the encoder
_jobs: dict[str, Callable[[Any], Any]] = {}  # in a Ray worker, the job that it was last given


class Cluster:
    """A connected Ray cluster. Each of its `workers` has `cores`, and on cuda one GPU."""

    def __init__(self, ray: Any, device: str, cores: int | None) -> None:
        self._ray = ray
        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        has_gpus = device != "cpu" and any(offer.get("GPU") for offer in nodes.values())
        self.device = "cuda" if has_gpus else "cpu"
        if device not in ("auto", self.device):
            raise PgcidlError(
                f"The cluster offers no device {device}. With --ray, use --device auto."
            )
        self._gpus = 1 if has_gpus else 0
        offers = [offer for offer in nodes.values() if self._room(offer, cores=1)]
        if has_gpus:
            usual = min((offer["CPU"] // offer["GPU"] for offer in offers), default=1)
        else:
            usual = min([_CORES, *(offer["CPU"] for offer in offers)])
        self.cores = cores or max(1, int(usual))
        self.workers = sum(self._room(offer, self.cores) for offer in nodes.values())
        self._nodes = [name for name, offer in nodes.items() if self._room(offer, self.cores)]
        if not self._nodes:
            raise PgcidlError(
                f"No node of the cluster has {self.cores} cores to offer. Add a node, or lower "
                "--workers."
            )
        # Without max_calls, Ray would start a new process for each task that has a GPU.
        needs: dict[str, Any] = {"num_cpus": self.cores, "num_gpus": self._gpus}
        if has_gpus:  # CUDA reads the visible GPUs once, so a reused worker must see them all
            needs["runtime_env"] = {"env_vars": {_SEE_ALL_GPUS: "1"}}
        self._task = ray.remote(**needs, max_retries=_RETRIES, max_calls=0)(_work)

    def __str__(self) -> str:
        return f"Ray ({self.device}; nodes: {len(self._nodes)}; cores a worker: {self.cores})"

    def map(
        self, job: Callable[[T], R], items: Sequence[T]
    ) -> Iterator[tuple[int, R | SlideError]]:
        """Yield each item's index and result as it finishes. A dead worker's item is retried."""
        return self._results(job, [(self._task, item) for item in items])

    def on_every_node(self, job: Callable[[], R]) -> list[R]:
        """Run a brief `job` once on each node, however busy. One that dies is skipped."""
        pinned = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        tasks = [
            self._task.options(scheduling_strategy=pinned(n, soft=True), num_cpus=0, num_gpus=0)
            for n in self._nodes
        ]
        results = self._results(lambda _: job(), [(task, None) for task in tasks])
        return [result for _, result in results if not isinstance(result, SlideError)]

    def check_shared(self, paths: Sequence[Path]) -> None:
        """Raise an error if a node cannot see one of the paths that exist here."""
        found = self.on_every_node(lambda: [path for path in paths if not path.exists()])
        unseen = [path for path in chain.from_iterable(found) if path.exists()]
        if unseen:
            raise PgcidlError(
                f"A node of the cluster cannot see {unseen[0]}. The inputs, --out and --cache "
                "must be on storage that all nodes share, under the same paths."
            )

    def _room(self, offer: dict[str, float], cores: int) -> int:
        """How many workers fit on a node."""
        workers = offer.get("CPU", 0) // cores
        return int(min(workers, offer.get("GPU", 0)) if self._gpus else workers)

    def _results(
        self, job: Callable[[Any], R], calls: list[tuple[Any, Any]]
    ) -> Iterator[tuple[int, R | SlideError]]:
        ray = self._ray
        # In a list, the job is not fetched for each task, but only when a worker asks for it.
        order = uuid.uuid4().hex, [ray.put(job)], Path.cwd()
        pending = {task.remote(*order, item): number for number, (task, item) in enumerate(calls)}
        try:
            while pending:
                finished, _ = ray.wait([*islice(pending, _WATCHED)])
                for reference in finished:
                    yield pending.pop(reference), self._result(reference)
        finally:
            if ray.is_initialized():
                for reference in pending:
                    ray.cancel(reference)

    def _result(self, reference: Any) -> Any:
        errors = self._ray.exceptions
        try:
            return self._ray.get(reference)
        except errors.RayTaskError as error:
            is_expected = isinstance(error.cause, PgcidlError | OSError)
            raise (error.cause if is_expected else error) from None
        except errors.RayError as error:
            return SlideError(
                "worker_died",
                f"The cluster's workers kept dying on it ({type(error).__name__}). Give "
                "each more memory, by raising --workers.",
            )


def own_gpu() -> int:
    """PyTorch's number for the GPU that Ray has given to this task."""
    given = str(importlib.import_module("ray").get_gpu_ids()[0])
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",").index(given) if visible else int(given)


def _work(key: str, reference: list[Any], folder: Path, item: Any) -> Any:
    with suppress(FileNotFoundError):  # it matters only to relative paths, which are checked
        os.chdir(folder)
    ray = importlib.import_module("ray")
    key += str(ray.get_gpu_ids())  # a job keeps what it put on a GPU
    if key not in _jobs:
        _jobs.clear()
        _jobs[key] = ray.get(reference[0])
    return _jobs[key](item)


@contextmanager
def joined(address: str, device: str, cores: int | None) -> Iterator[Cluster]:
    """Connect to the Ray cluster. If the caller has a connection, it is used and left open."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == "local":  # Ray's switch for listening on loopback alone
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    try:
        ray: Any = importlib.import_module("ray")
    except ImportError as error:
        raise PgcidlError("--ray needs Ray. Install it: pip install 'pgcidl[ray]'.") from error
    if address.startswith("ray://"):
        raise PgcidlError("--ray takes auto, local or HOST:PORT. Run pgcidl on one of the nodes.")
    is_ours = not ray.is_initialized()
    if is_ours:
        options = {"include_dashboard": False} if address == "local" else {}
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise PgcidlError(
                f"No Ray cluster answers at {address} ({error}). Check it with `ray status`."
            ) from error
    try:
        yield Cluster(ray, device, cores)
    finally:
        if is_ours:
            ray.shutdown()
