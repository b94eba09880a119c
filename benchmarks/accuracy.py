"""Test AUC of each model on a cohort: a folder with `slides/` and a `labels.csv` with a split."""

import argparse
import statistics
import tempfile
from pathlib import Path

import pgcidl
from pgcidl.models.registry import MODELS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("--tile-um", type=float)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--models", nargs="+", default=list(MODELS))
    args = parser.parse_args()
    print("| Model | AUC, seed 0 (95% interval) | Mean of the seeds (range) |\n|---|---|---|")
    for model in args.models:
        aucs = []
        for seed in range(args.seeds):
            with tempfile.TemporaryDirectory() as out:
                result = pgcidl.train(
                    args.cohort / "slides",
                    args.cohort / "labels.csv",
                    out,
                    model=model,
                    tile_um=args.tile_um,
                    seed=seed,
                    maps="none",
                )
            aucs.append(result.metrics["auc"])
        values, (low, high) = [auc["value"] for auc in aucs], aucs[0]["ci"]
        print(
            f"| `{model}` | {values[0]:.3f} ({low:.3f}–{high:.3f}) "
            f"| {statistics.mean(values):.3f} ({min(values):.3f}–{max(values):.3f}) |",
            flush=True,
        )


if __name__ == "__main__":
    main()
