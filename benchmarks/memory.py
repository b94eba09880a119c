"""The peak memory of a process and its children. Linux only."""

import re
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

_SHORTEST_PAUSE_S = 0.1
_SHARE_OF_A_CORE = 0.02


class PeakMemory(threading.Thread):
    """Samples the proportional set size, in which a shared page counts once, within `with`.

    `anonymous` has the bytes that the processes need. `mapped` has the pages of files, libraries
    among them, which the system can take back. Each is a peak of its own, as is `total`.
    """

    def __init__(self, pid: int) -> None:
        super().__init__()
        self.total = self.anonymous = self.mapped = 0
        self._process = psutil.Process(pid)
        self._done = threading.Event()

    def __enter__(self) -> "PeakMemory":
        self.start()
        return self

    def __exit__(self, *_) -> None:
        self._done.set()
        self.join()

    def run(self) -> None:
        pause = _SHORTEST_PAUSE_S
        while not self._done.wait(pause):
            started = time.thread_time()
            with suppress(psutil.Error, OSError):  # a process has just ended
                self._sample()
            # A sample walks the page tables, so a large process is sampled less often.
            pause = max(_SHORTEST_PAUSE_S, (time.thread_time() - started) / _SHARE_OF_A_CORE)

    def _sample(self) -> None:
        sizes = Counter()
        for member in (self._process, *self._process.children(recursive=True)):
            text = Path(f"/proc/{member.pid}/smaps_rollup").read_text()
            for kind, kilobytes in re.findall(r"Pss_(Anon|Shmem|File): +(\d+)", text):
                sizes[kind] += 1024 * int(kilobytes)
        self.total = max(self.total, sizes.total())
        self.anonymous = max(self.anonymous, sizes["Anon"] + sizes["Shmem"])
        self.mapped = max(self.mapped, sizes["File"])
