"""Test scores of one model, frozen and end to end, on a cohort laid out as for `maps.py`.

Options that it does not know go to the end-to-end `pgcidl train`. The same command resumes.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

from maps import dice_at_best_threshold

import pgcidl
from pgcidl.evaluation import maps


def scores(out: Path, cohort: Path) -> str:
    with (
        patch(
            "pgcidl.reporting.annotations.summarise_maps", wraps=maps.summarise_maps
        ) as summarise,
        patch("pgcidl.reporting.annotations.write_overview"),
    ):
        found = pgcidl.evaluate(out, cohort / "labels.csv", annotations=cohort / "annotations")
    values = {n: found.metrics[n]["value"] for n in ("auc", "dice", "tumour_on_normal", "tile_auc")}
    if values["dice"] is None:
        values["dice"] = dice_at_best_threshold(summarise.call_args.args[0])
    return ", ".join(f"{name} {value:.3f}" for name, value in values.items() if value is not None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--model", default="pgcidl")
    parser.add_argument("--encoder", default="convnext-tiny-mid")
    parser.add_argument("--seed", default="0")
    parser.add_argument("--processes", type=int, default=1)
    shared = [parser.add_argument(flag) for flag in ("--workers", "--tile-um", "--tile-px")]
    args, tuning = parser.parse_known_args()
    train = [
        *("-m", "pgcidl", "train", args.cohort / "slides", "--labels", args.cohort / "labels.csv"),
        *("--model", args.model, "--encoder", args.encoder, "--seed", args.seed),
        *(f"{a.option_strings[0]}={value}" for a in shared if (value := getattr(args, a.dest))),
    ]
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={args.processes}"]
    for name, launcher, flags in (
        ("frozen", [], []),
        (
            "".join(["end-to-end", *tuning]),
            torchrun if args.processes > 1 else [],
            ["--end-to-end", *tuning],
        ),
    ):
        out = args.work / name
        command = [sys.executable, *launcher, *train, "--out", out, *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        history = json.loads((out / "run.json").read_text())["history"]["0"]
        kept = [epoch["epoch"] for epoch in history if epoch["kept"] and epoch["end_to_end"]]
        print(
            f"{name}: {scores(out, args.cohort)}; encoder epoch {max(kept, default=0)}", flush=True
        )


if __name__ == "__main__":
    main()
