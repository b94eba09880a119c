"""What the page is told of a folder, and of one model's map of one slide."""

import dataclasses
from pathlib import Path
from typing import Any

from pgcidl._errors import PgcidlError
from pgcidl.evaluation.predictions import OK
from pgcidl.models.contract import FACTORS
from pgcidl.reporting.examples import example_titles
from pgcidl.reporting.given import read_outline
from pgcidl.reporting.layout import TILES_FILE, slide_folder
from pgcidl.reporting.slide_map import SlideMap, read_slide, read_slide_map
from pgcidl.reporting.style import FACTOR_COLOURS, FACTOR_LEGENDS
from pgcidl.reporting.triage import flags_of
from pgcidl.viewer.catalogue import ViewedRun


def overview(folder: Path, runs: list[ViewedRun], slide_ids: list[str]) -> dict[str, Any]:
    first, classes = runs[0], runs[0].record.classes

    def answers(run: ViewedRun) -> list[dict[str, Any]]:
        rows = map(run.row, slide_ids)
        return [{"prediction": r.predicted(classes), "flags": flags_of(r, classes)} for r in rows]

    return {
        "name": folder.resolve().name,
        "note": first.record.note,
        "classes": classes,
        "factors": [
            {"key": key, "name": name, "colour": colour}
            for key, name, colour in zip(FACTORS, FACTOR_LEGENDS, FACTOR_COLOURS, strict=True)
        ],
        "slides": [{"id": name, "label": first.row(name).label} for name in slide_ids],
        "models": [
            {"label": run.label, "caveat": run.record.map_caveat, "answers": answers(run)}
            for run in runs
        ],
    }


def reasons(run: ViewedRun, slide_id: str) -> dict[str, Any]:
    if (row := run.row(slide_id)).status != OK:
        raise PgcidlError(row.message)
    slide = read_slide(folder := slide_folder(run.folder, slide_id))
    has_map = slide.geometry and (folder / TILES_FILE).is_file()
    titles = example_titles(slide.score_class, slide.scores_are_signed)
    return {
        "probabilities": slide.probabilities,
        "couldBe": row.class_set,
        "bag": len(slide.bag),
        "scoreClass": slide.score_class,
        "scoreName": slide.score_name,
        "signed": slide.scores_are_signed,
        "factors": dataclasses.asdict(slide)["factors"],
        "examples": [
            {"title": title, "tiles": [e.tile for e in slide.examples if e.role == role]}
            for role, title in titles.items()
        ],
        "outline": read_outline(folder),
        "tiles": _tiles(read_slide_map(folder, slide)) if has_map else None,
    }


def _tiles(tiles: SlideMap) -> dict[str, Any]:
    return {
        "side": tiles.geometry.side_px,
        "x": tiles.coords[:, 0].tolist(),
        "y": tiles.coords[:, 1].tolist(),
        "factor": None if tiles.factors is None else tiles.factors.tolist(),
        **{name: values.tolist() for name, values in tiles.measures.items()},
    }
