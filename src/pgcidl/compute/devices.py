"""This machine's devices: which ones `--device` selects, and their precision and memory."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from pgcidl._console import log
from pgcidl._errors import PgcidlError
from pgcidl._launch import ranks

FULL = "float32"
_CPU_BYTES = 640 * 2**20  # larger chunks are no faster on a CPU
CPU_BFLOAT16 = "bfloat16 on the CPU"
NO_BFLOAT16 = "the CPU has no bfloat16 instructions"
_logged: set[str] = set()


def check_device_name(name: str) -> None:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?", name):
        raise PgcidlError(f"--device cannot be {name!r}. Use auto, cpu, cuda, cuda:NUMBER or mps.")


def devices_named(name: str) -> list[torch.device]:
    """The devices that `name` selects for extraction. Under torchrun, each process has one."""
    check_device_name(name)
    gpus = torch.cuda.device_count()
    is_alone = ranks().world_size == 1
    has_mps = torch.backends.mps.is_available() and is_alone
    fault = _cuda_fault(name) if gpus and name not in ("cpu", "mps") else ""
    if fault and name != "auto":
        raise PgcidlError(f"{fault} Or use --device cpu.")
    if fault:
        log.warning(f"{fault} The CPU is used.")
        name = "cpu"
    if name == "auto" and torch.cuda.is_available():
        name = "cuda"
    elif name == "auto":
        name = "mps" if has_mps else "cpu"
    if name == "mps" and not has_mps:
        raise PgcidlError("--device is mps, but PyTorch finds no Apple GPU. Use --device cpu.")
    if name.startswith("cuda") and (torch.device(name).index or 0) >= gpus:
        raise PgcidlError(
            f"--device is {name}, but PyTorch finds {gpus} GPUs. Use --device cpu, or check "
            "the driver and PyTorch's CUDA build."
        )
    if name != "cuda":
        return [torch.device(name)]
    indices = range(gpus) if is_alone else [ranks().local_rank % gpus]
    return [torch.device(name, index) for index in indices]


def _cuda_fault(name: str) -> str:
    """Why this build of PyTorch cannot use the GPUs that it sees, and the remedy."""
    remedy = "or install a build of PyTorch for {} CUDA, from pytorch.org."
    if not torch.cuda.is_available():
        cause = f"The NVIDIA driver does not run CUDA {torch.version.cuda}."
        return f"{cause} Update it, {remedy.format('an older')}"
    code = " ".join(torch.cuda.get_arch_list())
    binaries = [int(number) for number in re.findall(r"sm_(\d+)", code)]
    portable = [int(number) for number in re.findall(r"compute_(\d+)", code)]
    if not binaries:  # a build for AMD's GPUs
        return ""
    wanted = name.partition(":")[2]
    for index in range(torch.cuda.device_count()):
        if wanted not in ("", str(index)):
            continue
        major, minor = torch.cuda.get_device_capability(index)
        gpu = 10 * major + minor
        # A binary runs within its generation, and the driver compiles portable code for later ones.
        has_binary = any(10 * major <= built <= gpu for built in binaries)
        if has_binary or any(built <= gpu for built in portable):
            continue
        age, build = ("old", "an older") if gpu < min(binaries) else ("new", "a newer")
        cause = f"GPU {index} (sm_{gpu}) is too {age} for this PyTorch."
        return f"{cause} Choose another, {remedy.format(build)}"
    return ""


def use_in_this_thread(device: torch.device) -> None:
    """Make a GPU the current one. A new thread has GPU 0, and would take memory on it."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether memory ran out. On a CPU or MPS, only PyTorch's message tells."""
    is_told = re.search("out of memory|can't allocate memory|not enough memory", str(error))
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(is_told)


def log_fallback(path: str, cause: Exception | str) -> str:
    """Warn, once in each process, that a fast path is not used. Returns the cause as one line."""
    if isinstance(cause, Exception):
        cause = f"{type(cause).__name__}: {cause}".splitlines()[0]
    message = f"{path} cannot be used, so encoding is slower ({cause})."
    if message not in _logged:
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


def fastest_precision(device: torch.device) -> str:
    """The name of the fastest floating-point type that the device has instructions for."""
    if device.type == "cuda":  # tensor cores came with compute capability 7, and bfloat16 with 8
        major = torch.cuda.get_device_capability(device)[0]
        if major >= 8:
            return "bfloat16"
        return "float16" if major == 7 else FULL
    if device.type == "mps":
        return "float16"
    return FULL if cpu_bfloat16_fallback() else "bfloat16"


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Give PyTorch this many threads for a while. Threads that start meanwhile inherit it."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def activation_budget(device: torch.device) -> int:
    """The bytes that the activations of one backward pass may take.

    On a CPU it does not depend on the free memory, so that a resumed run rounds as before.
    """
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] // 2
    return min(_CPU_BYTES, psutil.virtual_memory().total // 8 // ranks().local_world_size)
