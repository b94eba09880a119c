"""Whether a loss that knows the order of the grades helps `pgcidl-v1`.

The grades are simulated from two cohorts' training slides: normal, a small lesion and a large one.
Each of SMALL and LARGE is a folder of feature files, followed by its table.
"""

import argparse
import csv
import logging
import tempfile
from pathlib import Path

import numpy as np

import pgcidl

NAMES = "quadratic_kappa", "mean_absolute_error", "auc"


def link_grades(folder: Path, grade: int, features: Path, table: Path) -> None:
    with table.open() as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == "train"]
    for row in rows[:60]:
        if row["label"] != "normal" or grade == 1:
            link = folder / str(grade * (row["label"] != "normal")) / f"{grade}{row['slide_id']}.h5"
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(features.absolute() / f"{row['slide_id']}.h5")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("small", type=Path, nargs=2)
    parser.add_argument("large", type=Path, nargs=2)
    args = parser.parse_args()
    logging.getLogger("pgcidl").setLevel(logging.ERROR)
    settings = {"ordinal": True, "normal_class": "0", "folds": 3, "maps": "none", "workers": 1}
    with tempfile.TemporaryDirectory() as name:
        for grade, cohort in enumerate((args.small, args.large), 1):
            link_grades(Path(name, "slides"), grade, *cohort)
        for weight in (0, 1, 4):
            settings |= {"model": "pgcidl-v1", "model_options": {"order_weight": weight}}
            runs = [
                pgcidl.train(f"{name}/slides", None, f"{name}/{weight}-{s}", seed=s, **settings)
                for s in (0, 1)
            ]
            scores = {n: np.round([run.metrics[n]["value"] for run in runs], 3) for n in NAMES}
            print(f"weight {weight}:", *(f"{n} {v}" for n, v in scores.items()), flush=True)


if __name__ == "__main__":
    main()
