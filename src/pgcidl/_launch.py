"""This process's rank and the world size, as torchrun sets them in the environment."""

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
