"""Resolving `--device` to the PyTorch devices of this machine."""

import re

import torch

from pgcidl._console import log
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
    if gpus and name not in ("cpu", "mps") and (fault := _cuda_fault(name)):
        if name != "auto":
            raise PgcidlError(f"{fault} Or use --device cpu.")
        log.warning(f"{fault} The CPU is used.")
        name = "cpu"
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


def _cuda_fault(name: str) -> str:
    """Why this build of PyTorch cannot use the GPUs that it sees, and the remedy."""
    remedy = "or install a build of PyTorch for an older CUDA, from pytorch.org."
    if not torch.cuda.is_available():
        return f"The NVIDIA driver does not run CUDA {torch.version.cuda}. Update it, {remedy}"
    built = [
        int(found[1])
        for arch in torch.cuda.get_arch_list()
        if (found := re.match(r"sm_(\d+)", arch))
    ]
    wanted = name.partition(":")[2]
    for index in (n for n in range(torch.cuda.device_count()) if wanted in ("", str(n))):
        major, minor = torch.cuda.get_device_capability(index)
        if 10 * major + minor < min(built, default=0):
            return (
                f"GPU {index} (sm_{major}{minor}) is too old for this PyTorch. Choose another, "
                f"{remedy}"
            )
    return ""


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch has a class of its own only for CUDA. On a CPU or MPS, the message tells."""
    is_told = re.search("out of memory|can't allocate memory|not enough memory", str(error))
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(is_told)
