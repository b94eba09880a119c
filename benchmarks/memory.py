"""Peak memory of a whole `pgcidl train --end-to-end --epochs 1`, as one training slide grows.

Each SLIDE in turn joins a few slides of a small COHORT, as its first class.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

import pgcidl


def peak_bytes(command) -> int:
    """The sum over the process and its children, read twenty times a second."""
    process, peak = psutil.Popen(command, stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        time.sleep(0.05)
    if process.returncode:
        sys.exit(process.returncode)
    return peak


def write_table(path: Path, cohort: Path, slide: Path) -> None:
    with (cohort / "labels.csv").open() as file:
        labels = {row["slide_id"]: row["label"] for row in csv.DictReader(file)}
    small = sorted((cohort / "slides").iterdir())[:8]
    splits = ["train"] * 4 + ["val"] * 2 + ["test"] * 2
    rows = [(s.stem, s.absolute(), labels[s.stem], x) for s, x in zip(small, splits, strict=True)]
    rows.append(("growing", slide.absolute(), rows[0][2], "train"))
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("slide_id", "path", "label", "split"), *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("slides", type=Path, nargs="+", metavar="slide")
    parser.add_argument("--model", default="pgcidl")
    parser.add_argument("--workers")
    args, peaks = parser.parse_args(), []
    for slide in args.slides:
        with tempfile.TemporaryDirectory() as name:
            table, out, cache = (Path(name) / part for part in ("labels.csv", "run", "cache"))
            write_table(table, args.cohort, slide)
            inputs = [*sorted((args.cohort / "slides").iterdir())[:8], slide]
            flags = "--labels", table, "--out", out, "--cache", cache, "--end-to-end", "--epochs=1"
            flags += ("--model", args.model)
            flags += ("--workers", args.workers) if args.workers else ()
            peaks.append(peak_bytes([sys.executable, "-m", "pgcidl", "train", *inputs, *flags]))
            assert "growing" in json.loads((out / "run.json").read_text())["splits"][0]["train"]
        tiles = pgcidl.inspect(slide)["slides"][0]["tiles"]
        print(f"{tiles} tiles: {peaks[-1] / 1e9:.2f} GB, {peaks[-1] / peaks[0]:.2f}×", flush=True)


if __name__ == "__main__":
    main()
