"""This process's place in its job: its rank under torchrun, and its share of the CPU cores."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_CONTROL_GROUPS = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")


@dataclass(frozen=True)
class Ranks:
    """A process's index and the number of processes, in the whole job and on this machine."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1


def ranks() -> Ranks:
    """This process's rank and the world size; 0 and 1 outside torchrun."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return Ranks()
    return Ranks(
        int(os.environ["RANK"]),
        int(os.environ["WORLD_SIZE"]),
        int(os.environ.get("LOCAL_RANK", 0)),
        int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    )


def worker_count(workers: int | None) -> int:
    """`workers`, or else this process's share of the CPU cores that the job may use."""
    if workers is not None:
        return workers
    cores = min([_visible_cores(), *_quotas()])
    return max(1, cores // ranks().local_world_size)


def control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control groups and their parents, in Linux's two layouts."""
    lines = _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.is_file() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            roots = {_CONTROL_GROUPS}
        elif controller in controllers.split(","):  # those that are joined may have one folder
            roots = {_CONTROL_GROUPS / controllers, _CONTROL_GROUPS / controller}
        else:
            continue
        group = Path(path.lstrip("/"))
        yield from (root / folder for root in roots for folder in (group, *group.parents))


def _visible_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _quotas() -> Iterator[int]:
    """The cores' worth of time that a container allows, though it shows all of the host's cores."""
    for group in control_groups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # no such file, or "max"
                text = " ".join((group / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)


def let_idle_threads_sleep() -> None:
    """Stop OpenMP's and OpenBLAS's idle threads from spinning, which starves any other process.

    Their number is also held to a container's quota. The libraries read all this once, so call it
    before PyTorch and NumPy are imported.
    """
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # the least: 2⁴ cycles
    quota = min(_quotas(), default=math.inf)
    if quota < _visible_cores():
        os.environ.setdefault("OMP_NUM_THREADS", str(quota))
