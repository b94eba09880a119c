"""Survival, numbers and several targets on real feature files, with the default model.

DATA has the cohorts `glioma`, `lung` and `breast`, each with `features/` and a `labels.csv` of
patient_id, site, fold, age, months, event and any mutations.
"""

import argparse
import logging
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

import pgcidl

SURVIVAL = {"time_column": "months", "event_column": "event"}
MUTATIONS = ["TP53", "CDH1", "PIK3CA", "GATA3"]


def text(estimate: dict) -> str:
    return f"{estimate['value']:.4f} ({estimate['ci'][0]:.3f} to {estimate['ci'][1]:.3f})"


def scores(data: Path, work: Path, workers: int | None) -> None:
    def train(cohort: str, name: str, **options) -> dict:
        inputs = data / cohort / "features", data / cohort / "labels.csv", work / f"{cohort}-{name}"
        return pgcidl.train(*inputs, maps="none", workers=workers, **options).metrics

    for cohort in ("glioma", "lung", "breast"):
        found = train(cohort, "survival", **SURVIVAL, covariates="age")
        added = {name: text(found["covariates"][name]) for name in ("covariates_alone", "added")}
        gaps = [group["predicted"] - group["observed"]["value"] for group in found["calibration"]]
        print(cohort, "C-index", text(found["c_index"]), added, "miscalibration", np.round(gaps, 2))
    found = train("glioma", "age", label_column="age", regression=True, level="patient")
    print("glioma age", text(found["pearson_r"]), "coverage", text(found["conformal"]["coverage"]))
    for row in train("breast", "mutations", label_column=MUTATIONS)["targets"]:
        print(
            "breast", row["target"], f"AUC {row['auc']:.4f}, false discovery rate {row['fdr']:.3g}"
        )


def shuffles(data: Path, work: Path, workers: int | None, patients: int = 120) -> None:
    """Give a sample of patients each other's outcomes 100 times, and count the significant runs."""
    table = pd.read_csv(data / "glioma" / "labels.csv").drop(columns="site")
    table = table.drop_duplicates("patient_id").sample(patients, random_state=0)
    inputs = [data / "glioma" / "features" / f"{name}.h5" for name in table.slide_id]
    outcomes, called = table[["months", "event"]].to_numpy(), Counter()
    for seed in range(100):
        table[["months", "event"]] = np.random.default_rng(seed).permutation(outcomes)
        table.to_csv(labels := work / "shuffled.csv", index=False)
        out = work / "shuffled" / str(seed)
        found = pgcidl.train(inputs, labels, out, maps="none", workers=workers, **SURVIVAL).metrics
        called["against chance"] += found["p_against_chance"] < 0.05
        called["log-rank"] += found["log_rank"]["p"] < 0.05
        called["interval above 0.5"] += found["c_index"]["ci"][0] > 0.5
    print("Significant of 100:", dict(called))


def main() -> None:
    parts = {part.__name__: part for part in (scores, shuffles)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--workers", type=int)
    args = parser.parse_args()
    logging.getLogger("pgcidl").setLevel(logging.ERROR)
    args.work.mkdir(parents=True, exist_ok=True)
    for name in args.parts:
        parts[name](args.data, args.work, args.workers)


if __name__ == "__main__":
    main()
