"""What one command keeps in memory, up to a budget."""

import ctypes
import functools
import platform
import threading
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from pgcidl.compute.scratch import Scratch

_SHARE_OF_MACHINE = 0.5
_SHARE_FOR_BAGS = 0.25  # fitting needs the rest, and the system caches the other bags if it can
_MALLOC_MB = {-1: 256, -2: 64, -3: 32}  # M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD
_CONTROL_GROUPS = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")


class Memory:
    """Values by key. The first that fit the budget stay, and later ones are turned away.

    Nothing is evicted, because every pass reads all bags: each would be dropped before its turn.
    What is turned away and is slow to read again can go to the `scratch` file.
    """

    def __init__(self, budget_bytes: float, scratch: Scratch | None = None) -> None:
        self.budget_bytes = budget_bytes
        self.bytes_for_bags = _SHARE_FOR_BAGS * budget_bytes
        self.used_bytes = 0
        self.scratch = scratch
        self._values: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        return self._values.get(key)

    def offer(self, key: Hashable, value: object, size_bytes: int, limit_bytes: float) -> bool:
        """Keep the value if all then stay within this limit, and say whether they do."""
        with self._lock:
            fits = self.used_bytes + size_bytes <= limit_bytes
            if fits:
                self._values[key] = value
                self.used_bytes += size_bytes
        return fits

    def room_for(self, size_bytes: int) -> int:
        """How many jobs of this size fit the rest of the budget. One must run in any case."""
        return max(1, int(min(self.budget_bytes - self.used_bytes, 2**62) // size_bytes))


@functools.cache
def reuse_freed_memory() -> None:
    """Make glibc keep freed arrays. Page faults would otherwise take an eighth of the time."""
    if platform.libc_ver()[0] == "glibc":
        for setting, size in _MALLOC_MB.items():
            ctypes.CDLL(None).mallopt(setting, size * 2**20)


def default_budget() -> float:
    """Half of the free memory, or of the limit of a container or a cluster's job."""
    return _SHARE_OF_MACHINE * min([psutil.virtual_memory().available, *_group_limits()])


def _group_limits() -> Iterator[int]:
    """The limits of this process's control groups and their parents, in Linux's two layouts."""
    lines = _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.is_file() else []
    for line in lines:
        _, controller, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        name = "memory.limit_in_bytes" if controller else "memory.max"
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                yield int((_CONTROL_GROUPS / controller / folder / name).read_text())
