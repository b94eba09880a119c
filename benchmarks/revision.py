"""Time ten repeats and a learning curve against one run of `pgcidl train`.

All arguments but --work go to that command, such as: FEATURES --labels TABLE --workers 2.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

VARIANTS = {
    "one run": [],
    "ten repeats": ["--repeats", "10"],
    "learning curve": ["--learning-curve"],
}


def timed(arguments: list[str]) -> tuple[float, float]:
    """A command's seconds on the clock, and in user and system time with its processes."""
    before = os.times()
    subprocess.run([sys.executable, "-m", "pgcidl", *arguments], check=True, capture_output=True)
    after = os.times()
    user = after.children_user - before.children_user
    system = after.children_system - before.children_system
    return after.elapsed - before.elapsed, user + system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, help="Where the runs are written, and then removed.")
    args, arguments = parser.parse_known_args()
    times = {}
    for name, flags in VARIANTS.items():
        with tempfile.TemporaryDirectory(dir=args.work) as out:
            times[name] = timed(["train", *arguments, *flags, "--out", out])
        wall, cpu = times[name]
        first_wall, first_cpu = times["one run"]
        print(
            f"{name:<15} wall {wall:6.1f} s ({wall / first_wall:.2f} times)   "
            f"user+sys {cpu:6.1f} s ({cpu / first_cpu:.2f} times)",
            flush=True,
        )


if __name__ == "__main__":
    main()
