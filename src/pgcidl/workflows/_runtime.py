"""The device, threads and cache of one command."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from pgcidl._errors import PgcidlError
from pgcidl.encoders.encoder import Encoder
from pgcidl.features.cache import Cache
from pgcidl.features.extractor import Extractor
from pgcidl.workflows._arguments import PathLike, as_path, worker_count


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    workers: int
    cache: Cache

    def extractor(self, encoder: Encoder) -> Extractor:
        return Extractor(encoder.to(self.device), self.cache, self.workers)


@contextmanager
def running_on(device: str, workers: int | None, cache: PathLike | None) -> Iterator[Runtime]:
    """Afterwards PyTorch's thread count and random state are the caller's again."""
    runtime = Runtime(
        _device(device), worker_count(workers), Cache(as_path(cache) if cache else None)
    )
    threads = torch.get_num_threads()
    torch.set_num_threads(runtime.workers)
    try:
        with torch.random.fork_rng(devices=[]):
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
    return torch.device(name)
