"""What the page is told of a folder, and of one model's map of one slide."""

import dataclasses
import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from pgcidl._errors import PgcidlError
from pgcidl.evaluation.predictions import OK
from pgcidl.fine.map import FACTORS_FILE, NOT_ANALYSED, FineMap
from pgcidl.reporting.left_out import COLOURS, legend_of
from pgcidl.reporting.overview import coloured, heatmap_scale
from pgcidl.reporting.style import factor_colours, factor_legends
from pgcidl.reporting.triage import example_titles, flags_of
from pgcidl.runs.evaluated import read_outline
from pgcidl.runs.layout import TILES_FILE, slide_folder
from pgcidl.runs.slide import SlideResult
from pgcidl.viewer.catalogue import ViewedRun


def overview(folder: Path, runs: list[ViewedRun], slide_ids: list[str]) -> dict[str, Any]:
    first, target = runs[0], runs[0].record.target
    factors = zip(target.factors, factor_legends(target), factor_colours(target), strict=True)

    def answers(run: ViewedRun) -> list[dict[str, Any]]:
        rows = map(run.row, slide_ids)
        return [{"prediction": r.prediction, "flags": flags_of(r)} for r in rows]

    def words(name: str) -> str:
        """What else the search finds a slide by."""
        row, origin = first.row(name), first.origins.slides.get(name)
        files = (
            [origin.path or "", *origin.features.values()][: 1 + (not origin.path)]
            if origin
            else []
        )
        return " ".join([row.patient_id, row.site, *(Path(file).name for file in files)])

    return {
        "name": folder.resolve().name,
        "note": first.record.note,
        "classes": target.outputs,
        "numberName": target.output_name(target.outputs[0]) if target.is_number else None,
        "factors": [{"key": key, "name": name, "colour": colour} for key, name, colour in factors],
        "slides": [
            {"id": name, "label": target.spoken(first.row(name).label), "words": words(name)}
            for name in slide_ids
        ],
        "models": [
            {"label": run.label, "caveat": run.record.map_caveat, "answers": answers(run)}
            for run in runs
        ],
    }


def reasons(run: ViewedRun, slide_id: str) -> dict[str, Any]:
    if (row := run.row(slide_id)).status != OK:
        raise PgcidlError(row.message)
    slide, folder = run.record.slide(slide_id), slide_folder(run.folder, slide_id)
    mapped = (
        slide.with_table(folder) if slide.geometry and (folder / TILES_FILE).is_file() else None
    )
    poles = ("lowers", "raises") if run.record.target.is_number else ("against", "for")
    titles = example_titles(slide, run.record.target)
    return {
        "probabilities": dict(zip(run.record.target.outputs, slide.answer.values, strict=True)),
        "couldBe": row.could_be,
        "isUnsure": slide.answer.is_unsure,
        "bag": len(slide.bag),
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
            for role, title in titles.items()
        ],
        "unused": _unused(mapped) if mapped else [],
        "outline": read_outline(folder),
        "fine": _fine(mapped) if mapped else None,
        "canCorrect": bool(mapped and slide.factors and not run.record.target.is_number),
        "tiles": _tiles(mapped) if mapped else None,
    }


def _tiles(slide: SlideResult) -> dict[str, Any]:
    (x, y), factors = slide.coords.T.tolist(), slide.tile_factors
    factor = None if factors is None else factors.tolist()
    return {"side": slide.tile_size, "x": x, "y": y, "factor": factor, **slide.measures}


def _unused(slide: SlideResult) -> list[dict[str, Any]]:
    """The tiles that each quality filter left out."""
    found = []
    for name, own in slide.left_out.items():
        x, y = own.coords(slide.map_geometry).T.tolist()
        tiles = {"side": slide.tile_size, "x": x, "y": y}
        found += [{"name": legend_of(name, own), "colour": COLOURS[name], **tiles}] * bool(x)
    return found


def _fine(slide: SlideResult) -> dict[str, Any] | None:
    if not slide.fine:
        return None
    return {"cell": slide.fine_px, "name": slide.fine_score_name}


def fine_picture(run: ViewedRun, slide_id: str, layer: str) -> bytes:
    """A fine map's factors or heatmap as a PNG, with a pixel for each cell."""
    if not (slide := run.record.slide_with_map(slide_id)).fine or layer not in ("factors", "score"):
        raise LookupError
    if layer == "factors":
        return (slide_folder(run.folder, slide_id) / FACTORS_FILE).read_bytes()
    opacity = (slide.fine.factors > 0) * np.uint8(255)
    picture = Image.fromarray(
        np.dstack([coloured(slide.fine.scores, *heatmap_scale(slide)), opacity])
    )
    picture.save(png := io.BytesIO(), "PNG", compress_level=1)
    return png.getvalue()


def fine_cell(fine: FineMap | None, column: int, row: int) -> dict[str, Any]:
    """One cell of a fine map: its factor's index and its score, or None if it is not mapped."""
    if fine is None or row >= fine.factors.shape[0] or column >= fine.factors.shape[1]:
        raise LookupError
    if fine.factors[row, column] == NOT_ANALYSED:
        return {"factor": None, "score": None}
    return {"factor": int(fine.factors[row, column]) - 1, "score": float(fine.scores[row, column])}
