"""The answers that a run is set beside: its repeats', its learning curve's and a simpler model's.

They are stored by slide and without labels, so that any table can score them.
"""

import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pgcidl import formats
from pgcidl._csv import as_written, read_csv, write_csv
from pgcidl.evaluation.stability import Answers, Repeat, Subset
from pgcidl.formats import Record
from pgcidl.results.answers import Answer
from pgcidl.runs import layout
from pgcidl.runs.run import Run
from pgcidl.targets.base import Target

_RECORD_FILE = "refits.json"
_UNFINISHED_FOLDER = "unfinished"


@dataclass(frozen=True)
class Refits:
    """The content of `refits/refits.json`. Each refit that it lists has a table beside it.

    The first of any `repeats`, and the last of any `subsets`, is the run itself and has none.
    """

    repeats: tuple[Repeat, ...] = ()
    subsets: tuple[Subset, ...] = ()

    @classmethod
    def read(cls, out: Path) -> Self:
        path = out / layout.REFITS_FOLDER / _RECORD_FILE
        return formats.REFITS.read(path, cls) if path.is_file() else cls()

    def write(self, out: Path) -> None:
        formats.REFITS.write(out / layout.REFITS_FOLDER / _RECORD_FILE, formats.entries(self))

    @property
    def names(self) -> list[str]:
        repeats = [repeat.name for repeat in self.repeats[1:]]
        return repeats + [subset.name for subset in self.subsets[:-1]]

    def answers(self, run: Run) -> dict[str, Answers]:
        """Each refit's answers, by its name."""
        return {
            name: read_answers(refit_table(run.folder, name), run.target) for name in self.names
        }


def refit_table(out: Path, name: str) -> Path:
    return out / layout.REFITS_FOLDER / f"{name}.csv"


def unfinished_folder(out: Path) -> Path:
    """It has single folds' answers, and exists until the report tells of them."""
    return out / layout.REFITS_FOLDER / _UNFINISHED_FOLDER


def clear_reported(out: Path, refits: Refits) -> None:
    """Remove the single folds' answers of these refits. An interrupted one's others stay."""
    folder = unfinished_folder(out)
    for name in refits.names:
        for part in folder.glob(f"{name}-*.csv"):
            part.unlink()
    if not any(folder.iterdir()):
        folder.rmdir()


def discard_refits(out: Path) -> None:
    shutil.rmtree(out / layout.REFITS_FOLDER, ignore_errors=True)
    for name in (layout.REPEATS_FILE, layout.LEARNING_CURVE_FILE):
        (out / name).unlink(missing_ok=True)


def write_answers(path: Path, answers: Mapping[str, Answer], target: Target) -> None:
    """Write each slide's answer as `predictions.csv` has it, without columns that are empty."""
    rows = [
        {"slide_id": slide_id, **target.labels.cells("", answers[slide_id])}
        for slide_id in sorted(answers)
    ]
    columns = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    write_csv(path, columns, ([row[name] for name in columns] for row in rows))


def read_answers(path: Path, target: Target) -> dict[str, Answer]:
    with as_written(path):
        return {
            row["slide_id"]: target.labels.read_answer(defaultdict(str, row))
            for row in read_csv(path)
        }


def read_mean_features(run: Run) -> Answers:
    path = run.folder / layout.MEAN_FEATURES_FILE
    return read_answers(path, run.target) if path.is_file() else {}


def write_score_tables(out: Path, metrics: Record, main: str) -> None:
    """Write `repeats.csv` and `learning_curve.csv`, if the metrics have their rows."""
    if repeats := metrics["repeats"]:
        _write_records(out / layout.REPEATS_FILE, repeats["rows"])
    if curve := metrics["learning_curve"]:
        rows = []
        for point in curve["points"]:
            low, high = point[main]["ci"] or (None, None)
            rows.append(
                point | {main: point[main]["value"], f"{main}_low": low, f"{main}_high": high}
            )
        _write_records(out / layout.LEARNING_CURVE_FILE, rows)


def _write_records(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    write_csv(path, [*rows[0]], ([*row.values()] for row in rows))
