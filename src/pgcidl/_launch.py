"""This process's place in its job: its rank under torchrun, and its share of the CPU cores."""

import os
from dataclasses import dataclass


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
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // ranks().local_world_size)


def let_idle_threads_sleep() -> None:
    """Stop OpenMP's and OpenBLAS's idle threads from spinning, which starves any other process.

    The libraries read this once, so call it before PyTorch and NumPy are imported.
    """
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # the least: 2⁴ cycles
