"""Test scores of models on cohorts of feature files whose tiles' truth is known.

A COHORT has `features/`, a `labels.csv` with a split, and `truth/<slide_id>.csv` with x, y and
factor. Cohorts named alike up to a dot, such as layouts `three.0` and `three.1`, are averaged.
Finished runs are kept in the work folder.
"""

import argparse
import logging
import time
from pathlib import Path

import pandas as pd
from no_pictures import no_pictures
from sklearn.metrics import f1_score

import pgcidl


def measure(cohort: Path, model: str, out: Path, workers: int | None) -> dict[str, float]:
    started, scores = time.perf_counter(), []
    with no_pictures():
        inputs = cohort / "features", cohort / "labels.csv"
        run = pgcidl.train(*inputs, out, model=model, workers=workers)
    seconds = time.perf_counter() - started
    for path in out.glob("slides/*/tiles.csv"):
        truth = pd.read_csv(cohort / "truth" / f"{path.parent.name}.csv")
        tiles = truth.merge(pd.read_csv(path), on=["x", "y"], suffixes=("_true", ""))
        true, found = tiles["factor_true"], tiles["factor"]
        if (true == "tumour").any():
            factors = {"tumour", "microenvironment"} & set(true)
            scores.append({f"{f} dice": f1_score(true == f, found == f) for f in factors})
        else:
            scores.append({"red normal slides": float((found == "tumour").any())})
    return {"auc": run.metrics["auc"]["value"], **pd.DataFrame(scores).mean(), "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohorts", nargs="+", type=Path, metavar="COHORT")
    parser.add_argument("--models", nargs="+", default=["pgcidl"])
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    logging.getLogger("pgcidl").setLevel(logging.ERROR)
    rows = [
        {"cohort": cohort.stem, "model": model}
        | measure(cohort, model, args.work / model / cohort.name, args.workers)
        for cohort in args.cohorts
        for model in args.models
    ]
    print(pd.DataFrame(rows).groupby(["cohort", "model"]).mean().round(3).to_string())


if __name__ == "__main__":
    main()
