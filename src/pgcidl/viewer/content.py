"""What the page is told of a folder, and of one model's answer for one slide."""

import dataclasses
from itertools import chain
from pathlib import Path
from typing import Any

from pgcidl._errors import PgcidlError
from pgcidl.formats import digest
from pgcidl.reporting.contours import LEFT_OUT_COLOURS, legend_of
from pgcidl.reporting.overview import heatmap_scale
from pgcidl.reporting.slide_entries import example_titles, flags_of
from pgcidl.reporting.story import slide_trust
from pgcidl.reporting.style import factor_colours, factor_legends
from pgcidl.results.answers import OK, SEEN_PATIENT, SEEN_SLIDE, Answer, RiskAnswer
from pgcidl.results.slide import SlideResult
from pgcidl.runs.explored import Explored
from pgcidl.runs.layout import slide_folder
from pgcidl.runs.run import FinishedRun
from pgcidl.runs.slides import read_outline
from pgcidl.targets.survival import Outcome, Outcomes
from pgcidl.viewer.catalogue import Viewed, ViewedExploration, ViewedRun

_SEEN = {
    SEEN_SLIDE: "The model learnt from this slide, so its answer and its map are no test.",
    SEEN_PATIENT: "The model learnt from this patient, so its answer and its map are no test.",
}


def overview(folder: Path, runs: list[Viewed], slide_ids: list[str]) -> dict[str, Any]:
    """What the page is told of the whole folder."""
    first = runs[0]
    told = {
        "name": folder.resolve().name,
        "slides": [_slide_entry(runs, slide_id) for slide_id in slide_ids],
    }
    if isinstance(first, ViewedExploration):
        return told | _of_exploration(first.explored, slide_ids)
    return told | _of_models(folder, [run for run in runs if isinstance(run, ViewedRun)], slide_ids)


def _slide_entry(runs: list[Viewed], slide_id: str) -> dict[str, Any]:
    """A slide as the first run that has it knows it. Compared runs may have different slides."""
    run = next(run for run in runs if slide_id in run.rows)
    row = run.rows[slide_id]
    file = ""
    if origin := run.origins.slides.get(slide_id):
        file = Path(origin.path or next(iter(origin.features.values()), "")).name
    entry = {"id": slide_id, "patient": row.patient_id, "site": row.site, "file": file}
    if not isinstance(run, ViewedRun):
        return entry | {"label": row.label, "truth": row.label and f"Labelled {row.label}"}
    label = run.record.target.labels.display_label(row.label)
    return entry | {"label": label, "truth": _truth(run.record, row.label)}


def _of_models(folder: Path, runs: list[ViewedRun], slide_ids: list[str]) -> dict[str, Any]:
    first = runs[0]
    target = first.record.target
    factors = zip(target.factors, factor_legends(target), factor_colours(target), strict=True)

    def model_entry(run: ViewedRun) -> dict[str, Any]:
        rows = map(run.row, slide_ids)
        answers = [{"prediction": row.prediction, "flags": flags_of(row)} for row in rows]
        return {"label": run.label, "caveat": run.record.model.map_caveat, "answers": answers}

    return {
        "key": digest(str(folder.resolve()), first.record.digests.inputs),
        "note": " ".join(n.sentence for n in first.story.notices if n.severity != "note"),
        "hasAnswers": True,
        "classes": target.outputs,
        "numberName": target.number_name or None,
        "factors": [{"key": key, "name": name, "colour": colour} for key, name, colour in factors],
        "models": list(map(model_entry, runs)),
    }


def _of_exploration(explored: Explored, slide_ids: list[str]) -> dict[str, Any]:
    """An exploration stands in the place of one model, with flags but no predictions."""
    survey = explored.survey
    flagged = {
        "failed": set(explored.failed),
        "unlike the others": set(survey.outliers),
        "has a copy": set(chain(*survey.copies)),
        "perhaps scanned twice": set(chain(*survey.rescans)),
    }
    answers = [
        {"prediction": "", "flags": [flag for flag, ids in flagged.items() if slide_id in ids]}
        for slide_id in slide_ids
    ]
    return {
        "key": explored.digest,
        "note": "",
        "hasAnswers": False,
        "classes": [],
        "factors": [],
        "models": [{"label": "", "answers": answers}],
    }


def _truth(run: FinishedRun, label: str) -> str:
    """A slide's label as a sentence."""
    labels = run.target.labels
    if not label:
        return ""
    if not isinstance(labels, Outcomes):
        return f"Labelled {labels.display_label(label)}"
    outcome = Outcome.parse(label)
    time = _time_text(run, outcome.time)
    if outcome.event:
        return f"The patient had the event at {time}."
    return f"The patient had no event until follow-up ended, at {time}."


def _time_text(run: FinishedRun, time: float) -> str:
    """A time with its column's name, which is all that is known of its unit."""
    unit = f"“{run.label_column}”" if run.label_column else "in the table's unit"
    return f"time {time:g} ({unit})"


def outlook(run: FinishedRun, answer: Answer) -> str:
    """A risk as a chance of survival, in a sentence. Other answers have none."""
    labels = run.target.labels
    if not (isinstance(answer, RiskAnswer) and isinstance(labels, Outcomes)):
        return ""
    spared = f"{100 * answer.survival_at_horizon:.0f}"
    time = _time_text(run, labels.horizon)
    return f"Of 100 such patients, the model expects {spared} to have had no event by {time}."


def slide_map(viewed: Viewed, slide_id: str) -> dict[str, Any]:
    """What the page is told of one slide's map and, if there is a model, of its answer."""
    if isinstance(viewed, ViewedRun):
        return _reasons(viewed, slide_id)
    geometry = viewed.geometry(slide_id)
    if geometry is None:
        return {"tiles": None}
    table = viewed.tiles(slide_id)
    columns = {name: table[name].tolist() for name in ("x", "y")}
    return {"tiles": {"side": geometry.side_px, "type": table["tissue_type"].tolist(), **columns}}


def _reasons(run: ViewedRun, slide_id: str) -> dict[str, Any]:
    row = run.row(slide_id)
    if row.status != OK:
        raise PgcidlError(row.message)
    target = run.record.target
    slide = run.slides[slide_id]
    folder = slide_folder(run.folder, slide_id)
    mapped = run.slides.with_map(slide_id) if run.slides.has_map(slide_id) else None
    # What the scores say of the model is known only after the slides' records were written.
    notices = [*slide.notices, *(notice for notice in run.story.notices if notice.about_model)]
    fine = {"cell": slide.fine_px, "name": slide.fine_score_name}
    poles = ("lowers", "raises") if target.is_number else ("against", "for")
    return {
        "probabilities": dict(zip(target.outputs, slide.answer.values, strict=True)),
        "outlook": outlook(run.record, slide.answer),
        "trust": slide_trust(slide.answer, notices),
        "isUnreliable": any(notice.is_grave for notice in notices),
        "seen": _SEEN.get(row.seen, ""),
        "isUnsure": slide.answer.is_unsure,
        "bag": len(slide.bag),
        "whyNoMap": run.record.model.why_no_map,
        "scoreClass": slide.score_class,
        "scoreName": slide.score_name,
        "isEvidence": slide.scores_are_evidence,
        "poles": poles if slide.scores_are_evidence else ("less", "more"),
        "signed": slide.scores_are_signed,
        "top": heatmap_scale(mapped)[1][1] if mapped else None,
        "threshold": slide.score_threshold,
        "factors": slide.factors and {k: dataclasses.asdict(v) for k, v in slide.factors.items()},
        "examples": [
            {"title": title, "tiles": [e.tile for e in slide.examples if e.role == role]}
            for role, title in example_titles(slide, target).items()
        ],
        "unused": _left_out_tiles(mapped) if mapped else [],
        "outline": read_outline(folder),
        "window": slide.region and slide.region.window(slide.map_geometry),
        "fine": fine if mapped and mapped.fine else None,
        "canCorrect": bool(mapped and slide.factors and not target.is_number),
        "tiles": _mapped_tiles(mapped) if mapped else None,
    }


def _mapped_tiles(slide: SlideResult) -> dict[str, Any]:
    x, y = slide.coords.T.tolist()
    factor = None if slide.tile_factors is None else slide.tile_factors.tolist()
    tiles = {"side": slide.tile_size, "x": x, "y": y, "factor": factor, **slide.measures}
    if "tissue_type" in slide.table:
        tiles["type"] = slide.table["tissue_type"].tolist()
    return tiles


def _left_out_tiles(slide: SlideResult) -> list[dict[str, Any]]:
    """The tiles that each quality filter left out."""
    layers = []
    for name, left_out in slide.left_out.items():
        x, y = left_out.coords(slide.map_geometry).T.tolist()
        if x:
            legend = {"name": legend_of(name, left_out), "colour": LEFT_OUT_COLOURS[name]}
            layers.append({**legend, "side": slide.tile_size, "x": x, "y": y})
    return layers
