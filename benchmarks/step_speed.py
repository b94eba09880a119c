"""Time and memory of an end-to-end step on a large slide, in the last release and today.

SLIDE joins a few small slides of a COHORT that is laid out as for `maps.py`. The release takes one
epoch, of which SLIDE's step is its share of the tiles. Each of today's steps includes SLIDE. Both
use the release's default encoder, whose frozen features are made first.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
from memory import PeakMemory
from speed_bench import RELEASE, unpack_release

ROOT = Path(__file__).resolve().parents[1]
STEPS = 10


def write_table(path: Path, cohort: Path, slide: Path, label: str) -> None:
    table = pd.read_csv(cohort / "labels.csv")[["slide_id", "label"]].head(8)
    table["path"] = [cohort.absolute() / "slides" / f"{name}.tiff" for name in table.slide_id]
    table["split"] = ["train"] * 4 + ["val"] * 2 + ["test"] * 2
    table.loc[len(table)] = "large", label, slide.absolute(), "train"
    table.to_csv(path, index=False)


def trained(source: Path, table: Path, out: Path, *flags: str) -> tuple[float, int]:
    """The seconds of all steps, and the peak memory."""
    slides = pd.read_csv(table).path
    command = sys.executable, "-m", "pgcidl", "train", *slides, "--labels", table, "--out", out
    shared = "--encoder=swin-tiny-mid", "--maps=none", "--end-to-end"
    environment = os.environ | {"PYTHONPATH": str(source)}
    process = subprocess.Popen(
        [*command, *shared, *flags], env=environment, stdout=subprocess.DEVNULL
    )
    with PeakMemory(process.pid) as peak:
        if process.wait():
            sys.exit(process.returncode)
    return json.loads((out / "run.json").read_text())["history"]["0"][-1]["seconds"], peak.total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("slide", type=Path)
    parser.add_argument("--label", default="tumor", help="SLIDE's")
    parser.add_argument("--work", type=Path, required=True, help="a new folder")
    args = parser.parse_args()
    work = args.work.absolute()
    work.mkdir(parents=True)
    table = work / "labels.csv"
    write_table(table, args.cohort, args.slide, args.label)

    epoch, peak = trained(unpack_release(work), table, work / RELEASE, "--epochs=1")
    tiles = pd.read_csv(work / RELEASE / "inputs.csv").set_index("slide_id").tiles
    training = pd.read_csv(table).query("split == 'train'").slide_id
    before = epoch * tiles["large"] / tiles[training].sum()
    print(f"{RELEASE}: {before:.1f} s for {tiles['large']:,} tiles, in {peak / 1e9:.2f} GB")
    seconds, peak = trained(ROOT / "src", table, work / "today", f"--steps={STEPS}")
    step = seconds / STEPS
    print(f"today: {step:.2f} s, in {peak / 1e9:.2f} GB; {before / step:.0f} times as fast")


if __name__ == "__main__":
    main()
