"""Whole commands of the last release and of today's code, timed in turn and divided into phases.

It needs this git checkout, and for some rows a cohort:

--bags     real feature files: `features/`, and a `labels.csv` with subtype, patient_id and fold
--mosaics  `slides/`, `annotations/`, and a `labels.csv` with a split
--slide    one slide of about 20,000 tiles, like the mosaics

A row without its cohort is left out. Inputs and untimed features are kept in the work folder.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import phases
import psutil
import speed_inputs
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

RELEASE = "fed5886"
TODAY = "today"
HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Timing:
    out: Path
    seconds: float
    phases: dict[str, float]
    peak_bytes: int

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {seconds:.2f}" for name, seconds in self.phases.items())
        return f"{self.seconds:.1f} s ({parts}); {self.peak_bytes / 1e9:.2f} GB"


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.work = args, args.work.absolute()
        self.sources = {RELEASE: self.work / RELEASE / "src", TODAY: HERE.parent / "src"}
        if not self.sources[RELEASE].exists():
            (self.work / RELEASE).mkdir(parents=True, exist_ok=True)
            code = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=HERE.parent)
            subprocess.run(["tar", "x", "-C", self.work / RELEASE], input=code, check=True)
        for source in self.sources.values():  # or the first command would compile it
            subprocess.run([sys.executable, "-m", "compileall", "-q", source], check=True)

    def run(self, version: str, name: str, *arguments, cache: str = "") -> Timing:
        """Run a command into a new folder, with an empty cache unless one is named."""
        out, log = self.work / f"{name}-{version}", self.work / "phases.log"
        log.unlink(missing_ok=True)
        shutil.rmtree(self.work / "empty", ignore_errors=True)
        if arguments[0] not in ("inspect", "evaluate"):
            shutil.rmtree(out, ignore_errors=True)
            arguments += "--out", out, "--device=cpu", "--cache", self.work / (cache or "empty")
        command = [sys.executable, HERE / "phases.py", log, *map(str, arguments)]
        environment = os.environ | {"PYTHONPATH": str(self.sources[version])}
        with (said := self.work / "output.txt").open("w") as file:
            started, peak = time.perf_counter(), 0
            process = psutil.Popen(command, env=environment, stdout=file, stderr=file)
            while process.returncode is None:
                with suppress(psutil.Error):
                    process.wait(1)
                with suppress(psutil.Error):  # pages that processes share count once
                    family = process, *process.children()
                    peak = max(peak, sum(member.memory_full_info().pss for member in family))
                process.poll()
        if process.returncode:
            sys.exit(said.read_text())
        seconds = time.perf_counter() - started
        return Timing(out, seconds, phases.seconds_by_phase(log, seconds), peak)

    def both(self, name: str, *arguments, phase: str = "", **options) -> list[Timing]:
        timings = [self.run(version, name, *arguments, **options) for version in self.sources]
        report(*timings, phase)
        return timings

    def folds(self) -> tuple:
        """The arguments that train on the real bags' given folds."""
        table = pd.read_csv(self.args.bags / "labels.csv").rename(columns={"subtype": "label"})
        path = self.work / "folds.csv"
        table[["slide_id", "label", "patient_id", "fold"]].to_csv(path, index=False)
        return "train", self.args.bags / "features", "--labels", path


def report(release: Timing, today: Timing, phase: str = "") -> None:
    print(f"  {RELEASE}: {release}\n  {TODAY}: {today}")
    print(f"  {release.seconds / today.seconds:.2f} times as fast")
    if phase:
        print(f"  {phase} alone: {release.phases[phase] / today.phases[phase]:.1f} times as fast")


def score(timing: Timing, name: str = "auc") -> str:
    return f"{json.loads((timing.out / 'metrics.json').read_text())[name]['value']:.4f}"


def default_model(bench: Bench) -> None:
    """Default `train` on the real bags, five folds"""
    print("  AUC", *map(score, bench.both("default", *bench.folds())))
    started, table, means = time.perf_counter(), pd.read_csv(bench.work / "folds.csv"), []
    for name in table["slide_id"]:
        with h5py.File(bench.args.bags / "features" / f"{name}.h5") as file:
            means.append(file["features"][()].mean(0, np.float64))
    model = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000))
    folds, labels = PredefinedSplit(table["fold"]), table["label"]
    values = cross_val_predict(model, np.array(means), labels, cv=folds, method="decision_function")
    seconds, auc = time.perf_counter() - started, roc_auc_score(labels, values)
    print(f"  logistic regression on the means, without start-up: {seconds:.1f} s, AUC {auc:.4f}")


def baselines(bench: Bench) -> None:
    """`abmil` and `clam-sb` on the real bags, five folds, at equal epochs"""
    args = bench.args
    for model in ("abmil", "clam-sb"):
        print(f" {model}")
        arguments = *bench.folds(), "--model", model, "--epochs", args.epochs
        print("  AUC", *map(score, bench.both(model, *arguments)))
        others = (bench.run(TODAY, "seed", *arguments, "--seed", n) for n in range(1, args.seeds))
        print("  today's AUC with other seeds", *map(score, others))
        if args.torchmil:
            given = model, args.bags / "features", bench.work / "folds.csv", str(args.epochs)
            subprocess.run([args.torchmil, HERE / "torchmil_folds.py", *given], check=True)


def large_file(bench: Bench) -> None:
    """`predict` on a synthetic feature file of 100,000 × 768, by the release's five folds"""
    cohort = speed_inputs.write_cohort(bench.work / "small-bags", 30, 200, 768)
    model = bench.run(RELEASE, "model", "train", cohort, "--epochs=3", "--maps=none").out
    bag = speed_inputs.write_bag(bench.work / "large.h5", 100_000, 768, True, 0)
    records = [
        json.loads((timing.out / "slides" / "large" / "slide.json").read_text())
        for timing in bench.both("large", "predict", model, bag)
    ]
    for name in ("logits", "faithfulness"):
        print(f"  {name}", *(record[name] for record in records))


def pictures(bench: Bench) -> None:
    """The pictures of 20 mosaics, on one core"""
    slides = sorted((bench.args.mosaics / "slides").iterdir())[:20]
    model = mosaic_model(bench, RELEASE).out
    bench.both("drawn", "predict", model, *slides, "--workers=1", phase="pictures", cache="cache")


def inspection(bench: Bench) -> None:
    """`inspect` of 100 listed feature files in a folder of 10,000"""
    bag = speed_inputs.write_bag(bench.work / "small.h5", 100, 192, False, 0)
    folder = speed_inputs.write_copies(bag, bench.work / "many", 10_000)
    table = speed_inputs.write_table(bench.work / "listed.csv", 100)
    bench.both("inspect", "inspect", folder, "--labels", table)


def wide_table(bench: Bench) -> None:
    """`inspect` with a table of 9,000 columns and 300 rows"""
    bag = speed_inputs.write_bag(bench.work / "small.h5", 100, 192, False, 0)
    folder = speed_inputs.write_copies(bag, bench.work / "few", 300)
    table = speed_inputs.write_table(bench.work / "wide.csv", 300, 9000)
    bench.both("table", "inspect", folder, "--labels", table, phase="table")


def mosaic_model(bench: Bench, version: str) -> Timing:
    """A model of the mosaics, with its maps scored."""
    cohort = bench.args.mosaics
    table = "--labels", cohort / "labels.csv"
    if not (out := bench.work / f"mosaics-{version}").joinpath("evaluated.json").exists():
        bench.run(version, "mosaics", "train", cohort / "slides", *table, cache="cache")
        bench.run(version, "", "evaluate", out, *table, "--annotations", cohort / "annotations")
    return Timing(out, 0, {}, 0)


def pixels(bench: Bench) -> None:
    """`predict` on a large slide, each with its default encoder"""
    models = mosaic_model(bench, RELEASE), mosaic_model(bench, TODAY)
    pairs = zip(bench.sources, models, strict=True)
    report(*(bench.run(v, "slide", "predict", model.out, bench.args.slide) for v, model in pairs))
    for name in ("auc", "dice"):
        print(f"  {name} on the test mosaics", *(score(model, name) for model in models))


def demo(bench: Bench) -> None:
    """`pgcidl demo`, with the weights downloaded"""
    bench.both("demo", "demo")


def cohort_size(bench: Bench) -> None:
    """Today's `train` on 50 and on 500 synthetic bags of 2,000 × 384: 0.15 and 1.5 GB"""
    for budget in (2, 0.5):
        small, large = (
            bench.run(TODAY, "size", "train", cohort, "--memory-gb", budget)
            for count in (50, 500)
            for cohort in [speed_inputs.write_cohort(bench.work / f"{count}", count, 2000, 384)]
        )
        print(f" --memory-gb {budget}\n  50: {small}\n  500: {large}")
        print(f"  {large.seconds / small.seconds:.1f} times the time")


# Each row, and the options that it needs.
ROWS = {
    default_model: ["bags"],
    baselines: ["bags"],
    large_file: [],
    pictures: ["mosaics"],
    inspection: [],
    wide_table: [],
    pixels: ["mosaics", "slide"],
    demo: [],
    cohort_size: [],
}


def main() -> None:
    formatter, names = argparse.RawDescriptionHelpFormatter, [row.__name__ for row in ROWS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("--work", type=Path, required=True)
    for cohort in ("bags", "mosaics", "slide"):
        parser.add_argument(f"--{cohort}", type=Path)
    parser.add_argument("--torchmil", metavar="PYTHON", help="an interpreter that has torchmil")
    parser.add_argument("--rows", nargs="+", choices=names, default=names)
    parser.add_argument("--epochs", type=int, default=5, help="of the baselines")
    parser.add_argument("--seeds", type=int, default=3, help="of the baselines")
    bench = Bench(args := parser.parse_args())
    sys.stdout.reconfigure(line_buffering=True)
    for row, needed in ROWS.items():
        if row.__name__ in args.rows and all(getattr(args, name) for name in needed):
            print(row.__doc__)
            row(bench)


if __name__ == "__main__":
    main()
