"""Resolving `--device` to the PyTorch devices of this machine."""

import re

import torch

from pgcidl._errors import PgcidlError
from pgcidl._launch import ranks


def check_device_name(name: str) -> None:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?", name):
        raise PgcidlError(f"--device cannot be {name!r}. Use auto, cpu, cuda, cuda:NUMBER or mps.")


def devices_named(name: str) -> list[torch.device]:
    """The devices that `name` selects for extraction. Under torchrun, each process has one."""
    check_device_name(name)
    gpus, rank, is_alone = torch.cuda.device_count(), ranks().local_rank, ranks().world_size == 1
    has_mps = torch.backends.mps.is_available() and is_alone
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    if name == "mps" and not has_mps:
        raise PgcidlError("--device is mps, but PyTorch finds no Apple GPU. Use --device cpu.")
    if name.startswith("cuda") and (torch.device(name).index or 0) >= gpus:
        raise PgcidlError(
            f"--device is {name}, but PyTorch finds {gpus} GPUs. Use --device cpu, or check "
            "the driver and PyTorch's CUDA build."
        )
    if name != "cuda":
        return [torch.device(name)]
    return [torch.device(name, n) for n in (range(gpus) if is_alone else [rank % gpus])]
