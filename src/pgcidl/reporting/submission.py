"""What a journal asks for: each main figure with its data, the flow of slides, and a checklist."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from pgcidl._atomic import write_bytes, write_text
from pgcidl._csv import read_csv, write_csv
from pgcidl._names import counted
from pgcidl.reporting import charts
from pgcidl.reporting.methods import reason_text
from pgcidl.reporting.story import Story
from pgcidl.reporting.style import data_url, markdown_text, rendered
from pgcidl.results.answers import OK, Prediction
from pgcidl.runs.layout import CHECKLIST_FILE, FIGURES_FOLDER, INPUTS_FILE, MODEL_FOLDER

_OWN_FIGURES = (
    *("roc", "calibration", "survival", "predictions", "thresholds", "decision-curve"),
    *("learning-curve", "groups-[0-9]", "groups-[0-9][0-9]"),
)
_BOX_LETTERS = 44


@dataclass(frozen=True)
class SavedCharts:
    """Saves the charts of a run's report as it is rendered."""

    run_folder: Path
    _written: set[Path] = field(default_factory=set)

    def __call__(self, name: str, figure: Figure, data: pd.DataFrame) -> str:
        """Save the figure as SVG and its data as CSV, and return the figure as a data URL."""
        svg = charts.svg_of(figure)
        path = self.run_folder / FIGURES_FOLDER / name
        write_bytes(path.with_suffix(".svg"), svg)
        cells = data.astype(object).where(data.notna(), None)
        write_csv(path.with_suffix(".csv"), list(data.columns), cells.to_numpy().tolist())
        self._written.add(path)
        return data_url("svg+xml", svg)

    def remove_stale(self) -> None:
        """Remove the charts of an earlier scoring that this one did not draw."""
        for pattern in _OWN_FIGURES:
            for path in (self.run_folder / FIGURES_FOLDER).glob(f"{pattern}.svg"):
                if path.with_suffix("") not in self._written:
                    path.unlink()
                    path.with_suffix(".csv").unlink(missing_ok=True)


class Stage(NamedTuple):
    """A box of the flow chart, with the box of what leaves before it."""

    lines: list[str]
    leaving: list[str]


def write_flow_and_checklist(story: Story, predictions: Sequence[Prediction]) -> None:
    folder = story.run.folder
    flow = folder / FIGURES_FOLDER / "flow.svg"
    checklist = folder / CHECKLIST_FILE
    if not story.metrics["n"]:
        for path in (flow, flow.with_suffix(".csv"), checklist):
            path.unlink(missing_ok=True)
        return
    counts = _flow_counts(story, predictions)
    write_csv(flow.with_suffix(".csv"), ("stage", "slides", "patients"), counts)
    write_text(flow, rendered("flow.svg.j2", stages=_stages(counts)))
    page = rendered(
        "checklist.md.j2",
        story=story,
        run=story.run,
        metrics=story.metrics,
        has=story.metrics.get,
        has_model=(folder / MODEL_FOLDER).is_dir(),
        text=markdown_text,
    )
    write_text(checklist, page)


Count = tuple[str, int, int | None]  # a stage, its slides, and their patients if those are known


def _flow_counts(story: Story, predictions: Sequence[Prediction]) -> list[Count]:
    metrics = story.metrics
    flow = metrics["flow"]
    inputs = read_csv(story.run.folder / INPUTS_FILE)
    # `evaluate` may have corrected the patients, and earlier releases listed none in the inputs.
    patient_of = {row["slide_id"]: row.get("patient_id", "") for row in inputs}
    patient_of |= {row.slide_id: row.patient_id for row in predictions}

    def patients(rows: Sequence[Mapping[str, str]], slides: int) -> int | None:
        ids = [row["slide_id"] for row in rows]
        if len(ids) != slides or not all(map(patient_of.get, ids)):
            return None
        return len({patient_of[name] for name in ids})

    counts: list[Count] = [("Given", flow["given"], patients(inputs, flow["given"]))]
    for status, count in flow["excluded"].items():
        counts.append((f"Excluded: {reason_text(status)}", count, None))
    usable = [row for row in inputs if row["status"] == OK]
    counts.append(("Analysed", flow["analysed"], patients(usable, flow["analysed"])))
    unscored = {
        "for training only": flow["training_only"],
        "no label": flow["analysed"] - flow["training_only"] - flow["scored"],
    }
    counts += [(f"Not scored: {why}", count, None) for why, count in unscored.items() if count > 0]
    knows_patients = all(row.patient_id for row in story.scoring.scored(predictions))
    return [*counts, ("Scored", flow["scored"], metrics["n_patients"] if knows_patients else None)]


def _stages(counts: Sequence[Count]) -> list[Stage]:
    stages = []
    leaving: list[str] = []
    for name, slides, patients in counts:
        words = counted(slides, "slide")
        heading, _, reason = name.partition(": ")
        if reason:
            leaving = leaving or [heading]
            leaving += textwrap.wrap(f"{words}: {reason}", _BOX_LETTERS)
            continue
        if patients:
            words += f" of {counted(patients, 'patient')}"
        stages.append(Stage([name, words], leaving))
        leaving = []
    return stages
