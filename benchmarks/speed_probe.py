"""Runs Python code and writes what it cost as JSON: `speed_probe.py REPORT SETUP CODE`.

SETUP is not counted. Bytes read are those of read() calls, plus the whole length of each file
mapping that Python makes, less the modules that it imports. Forked processes count too.
Any interpreter can run this, as it needs only the standard library.
"""

import json
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path


def count_mappings_and_modules(tally) -> None:
    """Append to `tally` each amount by which the kernel's count of bytes is to be corrected."""

    def hook(event: str, arguments: tuple) -> None:
        if event == "mmap.__new__" and arguments[0] != -1:
            descriptor, length, _, offset = arguments
            tally.write(b"%d\n" % (length or os.fstat(descriptor).st_size - offset))
        elif event == "open" and str(arguments[0]).endswith((".py", ".pyc")):
            with suppress(OSError):  # Python looks for bytecode that may not be there
                tally.write(b"%d\n" % -Path(arguments[0]).stat().st_size)

    sys.addaudithook(hook)


def counters(tally) -> dict[str, float]:
    """The totals so far. The kernel's include the children that have been waited for."""
    read = int(Path("/proc/self/io").read_text().split()[1])
    corrections = os.pread(tally.fileno(), tally.tell(), 0).split()
    return {
        "seconds": time.perf_counter(),
        "cpu_seconds": sum(os.times()[:4]),
        "read_bytes": read + sum(map(int, corrections)),
    }


def main() -> None:
    report, setup, code = sys.argv[1:]
    # It stays open to the end, because the hook cannot be removed.
    tally = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
    names = {}
    exec(setup, names)
    count_mappings_and_modules(tally)
    before = counters(tally)
    try:
        exec(code, names)
    finally:
        cost = {name: value - before[name] for name, value in counters(tally).items()}
        Path(report).write_text(json.dumps(cost))


if __name__ == "__main__":
    main()
