"""What a device can hold, and what it is fast at."""

import ctypes
import functools
import math
import platform
from collections.abc import Callable

import numpy as np
import psutil
import torch
from torch import Tensor

from pgcidl._launch import ranks
from pgcidl.compute.two_pass import View, vectors
from pgcidl.encoders.encoder import Encoder

_PROCESSOR_BYTES = 640 * 2**20  # larger chunks are no faster there
_MALLOC_MB = {-1: 256, -2: 64, -3: 32}  # M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD


def gains_from_bfloat16(device: torch.device) -> bool:
    """Without instructions for it, bfloat16 is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type != "cpu" or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    # PyTorch 2.6 has no public way to ask.
    return getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()


@functools.cache
def reuse_freed_memory() -> None:
    """glibc would hand back each batch's activations, at an eighth of the time in page faults."""
    if platform.libc_ver()[0] == "glibc":
        for setting, size in _MALLOC_MB.items():
            ctypes.CDLL(None).mallopt(setting, size * 2**20)


def activation_budget(device: torch.device) -> int:
    """In bytes. Not from the processor's free memory, so that a resumed run rounds as before."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] // 2
    return min(_PROCESSOR_BYTES, psutil.virtual_memory().total // 8 // ranks().local_world_size)


def fitting_chunk(encoder: Encoder, view: View, budget: int) -> int:
    """The most tiles, as a power of two, whose graph fits in `budget` bytes."""
    tile_bytes = _graph_bytes(encoder, view, 2) - _graph_bytes(encoder, view, 1)
    tiles = min(encoder.batch_size, max(1, budget // max(1, tile_bytes)))
    return 2 ** int(math.log2(tiles))


def graph_bytes(job: Callable[[], object]) -> int:
    """What `job` keeps for a backward pass."""
    storages = {}

    def note(tensor: Tensor) -> None:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda packed: packed):
        job()
    return sum(storage.nbytes() for storage in storages.values())


def _graph_bytes(encoder: Encoder, view: View, count: int) -> int:
    tiles = np.zeros((count, encoder.tile_px, encoder.tile_px, 3), np.uint8)
    return graph_bytes(lambda: vectors(encoder, tiles, np.zeros((count, 2), np.int64), view))
