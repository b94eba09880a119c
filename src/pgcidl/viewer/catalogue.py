"""The runs of a viewed folder: its own, or one for each model of a comparison."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pgcidl._records import read_record
from pgcidl.evaluation import comparison
from pgcidl.evaluation.prediction_tables import read_predictions
from pgcidl.evaluation.predictions import OK, Prediction
from pgcidl.reporting.given import with_last_labels
from pgcidl.reporting.triage import in_reading_order
from pgcidl.workflows._origins import Origins, read_origins
from pgcidl.workflows._run_folder import Run, read_finished_run


@dataclass(frozen=True, eq=False)
class ViewedRun:
    """`rows` is by slide id, in reading order."""

    label: str
    folder: Path
    record: Run
    rows: dict[str, Prediction]
    origins: Origins

    @classmethod
    def open(cls, folder: Path, label: str = "") -> "ViewedRun":
        run = read_finished_run(folder)
        rows = with_last_labels(folder, read_predictions(folder, run.classes))
        by_id = {row.slide_id: row for row in in_reading_order(rows, run.classes)}
        return cls(label or run.settings["model"], folder, run, by_id, read_origins(folder))

    def row(self, slide_id: str) -> Prediction:
        absent = Prediction(slide_id, status="absent", message="This model did not predict it.")
        return self.rows.get(slide_id, absent)


def open_runs(folder: Path) -> list[ViewedRun]:
    if not (table := folder / comparison.COMPARISON_FILE).is_file():
        return [ViewedRun.open(folder)]
    models = read_record(table, dict[str, Any], comparison.FORMAT)["models"]
    return [ViewedRun.open(folder / m["folder"], m["label"]) for m in models if m["status"] == OK]
