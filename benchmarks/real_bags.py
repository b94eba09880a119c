"""Cross-validated scores on real feature files: the default model and its rivals.

A COHORT has `features/`, and a `labels.csv` with subtype, patient_id, site and fold. Each model has
its full schedule, so all rows take days on two cores. The same command goes on where it stopped.
"""

import argparse
import logging
from pathlib import Path

import pandas as pd

import pgcidl
from pgcidl.comparison.specs import GROUPS

NO_SITES = {"model_options": {"site_penalty": 0}}
BY_SITE = {"split_by": "site"}


def entry(text: str) -> dict:
    model, *options = text.split(":")
    return {"model": model, "model_options": dict(option.split("=") for option in options)}


ROWS = {
    **{
        text: entry(text)
        for group in ("all", "ablation-steps", "ablation-effects")
        for text in GROUPS[group]
    },
    "no-sites": NO_SITES,
    "by-site": BY_SITE,
    "by-site-no-sites": BY_SITE | NO_SITES,
    "by-site-abmil": BY_SITE | {"model": "abmil"},
}


def measure(cohort: Path, row: str, work: Path, workers: int | None) -> str:
    settings = ROWS[row]
    table = pd.read_csv(cohort / "labels.csv", dtype=str).rename(columns={"subtype": "label"})
    columns = ["slide_id", "label", "patient_id", "site"]
    if "split_by" not in settings:
        columns.append("fold")
    out = work / cohort.name / row.replace(":", "+")
    out.parent.mkdir(parents=True, exist_ok=True)
    labels = out.with_name(f"{out.name}.csv")
    table[columns].to_csv(labels, index=False)
    options = {"maps": "none", "workers": workers, **settings}
    metrics = pgcidl.train(cohort / "features", labels, out, **options).metrics
    metrics |= metrics["conformal"]
    names = "auc", "accuracy", "weighted_f1", "calibration_error", "coverage", "uncertain"
    low, high = metrics["auc"]["ci"]
    scores = ", ".join(f"{name} {metrics[name]['value']:.4f}" for name in names)
    return f"{scores}, unlike {metrics['n_unlike']}, auc from {low:.3f} to {high:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohorts", nargs="+", type=Path, metavar="COHORT")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, metavar="ROW")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    logging.getLogger("pgcidl").setLevel(logging.ERROR)
    for row in args.rows:
        for cohort in args.cohorts:
            print(row, cohort.name, measure(cohort, row, args.work, args.workers), flush=True)


if __name__ == "__main__":
    main()
