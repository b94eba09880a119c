"""The device, threads and cache of one command."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from pgcidl._errors import PgcidlError
from pgcidl._launch import place
from pgcidl.encoders.encoder import Encoder
from pgcidl.features.cache import Cache
from pgcidl.features.extractor import Extractor
from pgcidl.passes.link import LEADER, connect
from pgcidl.passes.team import Leader
from pgcidl.passes.worker import Worker
from pgcidl.workflows._arguments import PathLike, as_path, worker_count


@dataclass(frozen=True)
class Runtime:
    """`held` has the locks that are released when the command ends."""

    device: torch.device
    workers: int
    cache: Cache
    worker: Worker
    held: ExitStack

    def extractor(self, encoder: Encoder) -> Extractor:
        return Extractor(encoder.to(self.device), self.cache, self.worker)


@contextmanager
def running_on(device: str, workers: int | None, cache: PathLike | None) -> Iterator[Runtime]:
    """Afterwards PyTorch's thread count and random state are the caller's again."""
    count = worker_count(workers)
    leads = place().processes > 1 and place().rank == LEADER
    worker = Leader(count, connect()) if leads else Worker(count)
    runtime = Runtime(
        _device(device), count, Cache(as_path(cache) if cache else None), worker, ExitStack()
    )
    threads = torch.get_num_threads()
    torch.set_num_threads(runtime.workers)
    try:
        with torch.random.fork_rng(devices=[]), runtime.held:
            if place().rank == LEADER:
                runtime.held.enter_context(runtime.cache.in_use())
            yield runtime
    finally:
        torch.set_num_threads(threads)


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not (found := re.fullmatch(r"cpu|cuda(?::(0|[1-9][0-9]?))?", name)):
        raise PgcidlError(f"--device cannot be {name!r}. Use auto, cpu, cuda or cuda:NUMBER.")
    if name != "cpu" and int(found[1] or 0) >= (gpus := torch.cuda.device_count()):
        raise PgcidlError(
            f"--device is {name}, but PyTorch finds {gpus} GPUs. Use --device cpu, or check "
            "the driver and PyTorch's CUDA build."
        )
    if name == "cuda" and place().processes > 1:
        return torch.device(name, place().local_rank % gpus)
    return torch.device(name)
