"""The runs of a viewed folder: its own, or one for each model of a comparison."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pgcidl.evaluation.predictions import OK, Prediction
from pgcidl.formats import COMPARISON
from pgcidl.reporting.triage import in_reading_order
from pgcidl.runs.evaluated import with_last_labels
from pgcidl.runs.folder import Run
from pgcidl.runs.layout import COMPARISON_FILE
from pgcidl.runs.origins import Origins, read_origins


@dataclass(frozen=True, eq=False)
class ViewedRun:
    """A finished run in the viewer. `rows` is by slide id, in reading order."""

    label: str
    folder: Path
    record: Run
    rows: dict[str, Prediction]
    origins: Origins

    @classmethod
    def open(cls, folder: Path, label: str = "") -> "ViewedRun":
        run = Run.read_finished(folder)
        rows = with_last_labels(folder, run.predictions())
        by_id = {row.slide_id: row for row in in_reading_order(rows)}
        return cls(label or run.settings["model"], folder, run, by_id, read_origins(folder))

    def row(self, slide_id: str) -> Prediction:
        absent = Prediction(slide_id, status="absent", message="This model did not predict it.")
        return self.rows.get(slide_id, absent)


def open_runs(folder: Path) -> list[ViewedRun]:
    if not (table := folder / COMPARISON_FILE).is_file():
        return [ViewedRun.open(folder)]
    models = COMPARISON.read(table, dict[str, Any])["models"]
    return [ViewedRun.open(folder / m["folder"], m["label"]) for m in models if m["status"] == OK]
