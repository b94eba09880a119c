"""The peak memory of a command."""

import subprocess
import sys
import time
from contextlib import suppress

import psutil


def peak_bytes(command, **options) -> int:
    """The sum over the process and its children, in which shared pages count once. Linux only."""
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, **options)
    peak = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_full_info().pss for member in family))
        time.sleep(0.1)
    if process.returncode:
        sys.exit(process.returncode)
    return peak
