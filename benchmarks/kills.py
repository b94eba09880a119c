"""Kill `pgcidl train` at a random moment, run it again, and compare with an undisturbed run.

Each trial has a new output folder and cache. COHORT is laid out as for `maps.py`.
"""

import argparse
import csv
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def start(slides: list[Path], table: Path, folder: Path) -> subprocess.Popen:
    """Returns once the run has made its folder: a kill while Python starts would prove nothing."""
    flags = "--out", folder / "run", "--cache", folder / "cache", "--folds=2", "--workers=1"
    command = [sys.executable, "-m", "pgcidl", "train", *slides, "--labels", table, *flags]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while not (folder / "run").exists() and process.poll() is None:
        time.sleep(0.01)
    return process


def results(process: subprocess.Popen, folder: Path) -> dict[str, bytes]:
    assert process.wait() == 0
    out = folder / "run"
    files = [out / "predictions.csv", *out.glob("model/*"), *out.glob("slides/*/*")]
    return {str(path.relative_to(out)): path.read_bytes() for path in files}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("--slides", type=int, default=8)
    parser.add_argument("--kills", type=int, default=20)
    args, rng = parser.parse_args(), random.Random(0)
    slides = sorted((args.cohort / "slides").iterdir())[: args.slides]
    with tempfile.TemporaryDirectory() as name, (args.cohort / "labels.csv").open() as file:
        work, rows = Path(name), [f"{r['slide_id']},{r['label']}\n" for r in csv.DictReader(file)]
        (table := work / "labels.csv").write_text("slide_id,label\n" + "".join(rows))
        process, started = start(slides, table, work / "undisturbed"), time.monotonic()
        wanted, seconds = results(process, work / "undisturbed"), time.monotonic() - started
        outcomes: list[bool] = []
        while len(outcomes) < args.kills:
            folder, moment = Path(tempfile.mkdtemp(dir=work)), rng.uniform(0, seconds)
            process = start(slides, table, folder)
            time.sleep(moment)
            process.kill()
            if process.wait():  # otherwise it had already ended
                done = [len(list(folder.rglob(p))) for p in ("*.h5", "head-*", "slide.json")]
                outcomes.append(results(start(slides, table, folder), folder) == wanted)
                print(f"{moment:4.1f} s; encoded, trained, drawn {done}; same: {outcomes[-1]}")
    print(f"{sum(outcomes)} of {len(outcomes)} ended with the same bytes")


if __name__ == "__main__":
    main()
