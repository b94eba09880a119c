"""This process's place among those that torchrun started. Alone, it is the first of one."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Place:
    rank: int = 0
    processes: int = 1
    local_rank: int = 0
    local_processes: int = 1


def place() -> Place:
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return Place()
    return Place(
        int(os.environ["RANK"]),
        int(os.environ["WORLD_SIZE"]),
        int(os.environ.get("LOCAL_RANK", 0)),
        int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    )
