"""What a device offers: bfloat16 instructions, and memory for activations."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import psutil
import torch
from torch import Tensor

from pgcidl._console import log
from pgcidl._launch import ranks
from pgcidl.compute.two_pass import View, vectors
from pgcidl.encoders.encoder import Encoder

_CPU_BYTES = 640 * 2**20  # larger chunks are no faster on a CPU
CPU_BFLOAT16 = "bfloat16 on the CPU"
NO_BFLOAT16 = "the CPU has no bfloat16 instructions"
_logged: set[str] = set()


def log_fallback(path: str, cause: Exception | str) -> str:
    """Warn, once in each process, that a fast path is not used. Returns the cause as one line."""
    if isinstance(cause, Exception):
        cause = f"{type(cause).__name__}: {cause}".splitlines()[0]
    if (message := f"{path} cannot be used, so encoding is slower ({cause}).") not in _logged:
        _logged.add(message)
        log.warning(message)
    return cause


def cpu_bfloat16_fallback() -> str:
    """Why the CPU does not compute in bfloat16, or "" if it does.

    Without instructions for it, bfloat16 is many times slower than float32.
    """
    try:  # PyTorch 2.6 has no public way to ask
        has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
        return "" if has_avx512 and torch.cpu._is_avx512_bf16_supported() else NO_BFLOAT16
    except (AttributeError, RuntimeError, TypeError) as error:
        return log_fallback(CPU_BFLOAT16, error)


@contextmanager
def denormals_as_zero() -> Iterator[None]:
    """Round numbers below float32's 1e-38 to 0, since Intel's CPUs are very slow with them.

    Weight decay takes unused weights there. The mode belongs to a thread, and threads that start
    meanwhile would keep it for good, so it is set only where PyTorch has one.
    """
    was_on = sys.float_info.min / 2 == 0  # PyTorch has no way to ask
    torch.set_flush_denormal(was_on or torch.get_num_threads() == 1)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_on)


def activation_budget(device: torch.device) -> int:
    """The bytes that the activations of one backward pass may take.

    On a CPU it does not depend on the free memory, so that a resumed run rounds as before.
    """
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] // 2
    return min(_CPU_BYTES, psutil.virtual_memory().total // 8 // ranks().local_world_size)


def fitting_chunk(encoder: Encoder, view: View, budget: int) -> int:
    """The most tiles, as a power of two, whose graph fits in `budget` bytes."""

    def bytes_for(count: int) -> int:
        tiles = np.zeros((count, encoder.tile_px, encoder.tile_px, 3), np.uint8)
        return graph_bytes(lambda: vectors(encoder, tiles, np.zeros((count, 2), np.int64), view))

    tile_bytes = bytes_for(2) - bytes_for(1)
    tiles = min(encoder.batch_size, max(1, budget // max(1, tile_bytes)))
    return 2 ** int(math.log2(tiles))


def graph_bytes(job: Callable[[], object]) -> int:
    """The bytes of the tensors that autograd saves for a backward pass while `job` runs."""
    storages = {}

    def note(tensor: Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda packed: packed):
        job()
    return sum(storage.nbytes() for storage in storages.values())
