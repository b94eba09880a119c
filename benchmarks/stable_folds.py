"""Count the slides that change fold when one label changes, and when patients are added.

TABLE has `slide_id`, `patient_id` and the label column. Each trial draws 200 of its slides.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from pgcidl._notices import Notices
from pgcidl.dataset.folds import make_folds
from pgcidl.dataset.tables.rows import Row

FIRST = 150
ADDED = 50
FOLDS = 5


def folds_of(rows: list[Row]) -> dict[str, str]:
    folds = make_folds(rows, FOLDS, 0, Notices(shown=False))
    return {slide_id: fold.name for fold in folds for slide_id in fold.test}


def trial(everyone: list[Row], rng: np.random.Generator) -> dict[str, float]:
    rows = [everyone[index] for index in rng.choice(len(everyone), FIRST + ADDED, replace=False)]
    before = folds_of(rows[:FIRST])
    other = rng.choice(sorted({row.label for row in rows} - {rows[0].label}))
    later = {
        "one label": folds_of([replace(rows[0], label=str(other)), *rows[1:FIRST]]),
        "added": folds_of(rows),
    }
    found = {name: sum(after[s] != before[s] for s in before) for name, after in later.items()}
    table = pd.DataFrame([(r.patient, r.label, before[r.slide_id]) for r in rows[:FIRST]])
    counts = pd.crosstab(*(table.drop_duplicates()[column] for column in (1, 2)))
    return found | {"from even": counts.sub(counts.mean(axis=1), axis=0).abs().max(axis=None)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--label-column", default="label")
    parser.add_argument("--trials", type=int, default=100)
    args = parser.parse_args()
    table = pd.read_csv(args.table, dtype=str)[["slide_id", args.label_column, "patient_id"]]
    rows = [Row(*cells) for cells in table.itertuples(index=False)]
    rng = np.random.default_rng(0)
    trials = pd.DataFrame(trial(rows, rng) for _ in range(args.trials))
    print(trials.describe(percentiles=[0.95]).round(1))


if __name__ == "__main__":
    main()
