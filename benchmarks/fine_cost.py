"""Time and peak memory of `pgcidl predict RUN SLIDE`, with and without --fine, from the pixels."""

import argparse
import resource
import sys
import tempfile
import time
from pathlib import Path

from memory import peak_bytes


def seconds() -> tuple[float, float]:
    """On the clock, and of the finished children's processors."""
    return time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run that was trained without --fine")
    parser.add_argument("slide", type=Path)
    args, others = parser.parse_known_args()
    plain = None
    for flags in ([], ["--fine"]):
        with tempfile.TemporaryDirectory() as folder:
            places = "--out", Path(folder, "out"), "--cache", Path(folder, "cache")
            predict = sys.executable, "-m", "pgcidl", "predict", args.run, args.slide, *places
            before, peak = seconds(), peak_bytes([*predict, *flags, *others])
            clock, cpu = (end - start for start, end in zip(before, seconds(), strict=True))
        plain = plain or (clock, cpu)
        ratios = f"{clock / plain[0]:.2f}× on the clock, {cpu / plain[1]:.2f}× of the processor"
        print(*flags, f"{clock:.0f} s, {ratios}, {peak / 1e9:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
