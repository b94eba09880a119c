"""The server's routes and their answers. They take slides and models by number, never by path."""

import dataclasses
import functools
import io
import json
import mimetypes
import threading
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pydantic import NonNegativeInt, TypeAdapter, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from pgcidl._atomic import write_text
from pgcidl._errors import PgcidlError
from pgcidl.fine.map import FACTORS_FILE, NOT_ANALYSED, FineMap
from pgcidl.reporting.contours import LEFT_OUT_COLOURS, legend_of
from pgcidl.reporting.overview import coloured, heatmap_scale
from pgcidl.reporting.slide_entries import example_titles, flags_of
from pgcidl.reporting.slide_files import EXAMPLE_PX
from pgcidl.reporting.style import factor_colours, factor_legends
from pgcidl.results.answers import OK
from pgcidl.results.slide import SlideResult
from pgcidl.runs.layout import slide_folder
from pgcidl.runs.slides import read_outline
from pgcidl.viewer import feedback
from pgcidl.viewer.catalogue import ViewedRun
from pgcidl.viewer.images import OVERLAP_PX, TILE_PX, SlideImages
from pgcidl.viewer.what_if import WhatIf

_ROWS = TypeAdapter(list[NonNegativeInt])
_REVIEW_CHANGE = TypeAdapter(feedback.ReviewChange)
_STROKE_CHANGE = TypeAdapter(feedback.StrokeChange)
_MAX_SQUARE_PX = 2**15
_OPEN_FINE_MAPS = 2

# Windows takes these from its registry, where other programs may have made them plain text.
mimetypes.add_type("text/javascript", ".js")
mimetypes.add_type("text/css", ".css")


class Routes:
    """The endpoints for one viewed folder. A `LookupError` in any of them is a 404."""

    def __init__(
        self, folder: Path, runs: list[ViewedRun], images: SlideImages, what_if: WhatIf
    ) -> None:
        self._folder = folder
        self._runs = runs
        self._images = images
        self._what_if = what_if
        self._ids = list(dict.fromkeys(slide_id for run in runs for slide_id in run.rows))
        self._saving = threading.Lock()
        # The pointer asks for cell after cell.
        self._fine_map = functools.lru_cache(_OPEN_FINE_MAPS)(self._read_fine_map)

    def app(self, prefix: str) -> Starlette:
        slide = "/api/slides/{slide:int}"
        model = slide + "/models/{model:int}"
        gets: dict[str, Callable[..., Any]] = {
            "/api/overview": lambda: overview(self._folder, self._runs, self._ids),
            "/api/reviews": self._reviews,
            "/api/reviews/damaged": lambda: feedback.damaged_reviews(self._runs),
            # Without a byte order mark, Excel garbles accents.
            f"/for-excel/{feedback.REVIEWS_FILE}": lambda: self._review_table("\ufeff"),
            f"/{feedback.REVIEWS_FILE}": self._review_table,
            slide: self._image,
            slide + "/tiles/{halvings:int}/{column:int}/{row:int}": self._tile,
            slide + "/squares/{x:int}/{y:int}/{side:int}": self._square,
            model: lambda slide, model: _reasons(self._runs[model], self._ids[slide]),
            model + "/fine/{layer}": self._fine_picture,
            model + "/cells/{column:int}/{row:int}": self._cell,
        }
        posts = {
            model + "/what-if": self._without,
            model + "/review": self._save_review,
            model + "/corrections": self._correct,
        }
        routes = [
            *(Route(path, _endpoint(job)) for path, job in gets.items()),
            *(Route(path, _endpoint(job), methods=["POST"]) for path, job in posts.items()),
            Mount("/", StaticFiles(packages=[("pgcidl.viewer", "static")], html=True)),
        ]
        return Starlette(routes=[Mount(prefix, routes=routes)])

    def _image(self, slide: int) -> dict[str, Any]:
        image = self._images[self._ids[slide]]
        facts = {name: getattr(image, name) for name in ("width", "height", "mpp", "notice")}
        return facts | {"tileSize": TILE_PX, "tileOverlap": OVERLAP_PX}

    def _tile(self, slide: int, halvings: int, column: int, row: int) -> Response:
        content = self._images[self._ids[slide]].tile(halvings, column, row)
        return Response(content, media_type="image/jpeg")

    def _square(self, slide: int, x: int, y: int, side: int) -> Response:
        image = self._images[self._ids[slide]]
        if not (0 < side <= _MAX_SQUARE_PX and x < image.width and y < image.height):
            raise LookupError
        content = image.jpeg((x, y), (side, side), (EXAMPLE_PX, EXAMPLE_PX))
        return Response(content, media_type="image/jpeg")

    def _without(self, slide: int, model: int, body: bytes) -> dict[str, Any]:
        rows = _ROWS.validate_json(body, strict=True)
        return self._what_if.answer(self._runs[model], self._ids[slide], rows)

    def _fine_picture(self, slide: int, model: int, layer: str) -> Response:
        """A fine map's factors or heatmap as a PNG, with a pixel for each cell."""
        run = self._runs[model]
        result = run.slides.with_map(self._ids[slide])
        if not result.fine or layer not in ("factors", "score"):
            raise LookupError
        if layer == "factors":
            path = slide_folder(run.folder, self._ids[slide]) / FACTORS_FILE
            return Response(path.read_bytes(), media_type="image/png")
        colours = coloured(result.fine.scores, *heatmap_scale(result))
        opacity = np.where(result.fine.factors == NOT_ANALYSED, np.uint8(0), np.uint8(255))
        png = io.BytesIO()
        Image.fromarray(np.dstack([colours, opacity])).save(png, "PNG", compress_level=1)
        return Response(png.getvalue(), media_type="image/png")

    def _cell(self, slide: int, model: int, column: int, row: int) -> dict[str, Any]:
        """One cell of a fine map: its factor's index and its score, or None if it is not mapped."""
        fine = self._fine_map(slide, model)
        if fine is None or row >= fine.factors.shape[0] or column >= fine.factors.shape[1]:
            raise LookupError
        factor = int(fine.factors[row, column])
        if factor == NOT_ANALYSED:
            return {"factor": None, "score": None}
        return {"factor": factor - 1, "score": float(fine.scores[row, column])}

    def _read_fine_map(self, slide: int, model: int) -> FineMap | None:
        return self._runs[model].slides.with_map(self._ids[slide]).fine

    def _correct(self, slide: int, model: int, body: bytes) -> dict[str, Any]:
        """Apply a change to a reader's strokes, save them, and answer with them and a preview."""
        run = self._runs[model]
        slide_id = self._ids[slide]
        change = _STROKE_CHANGE.validate_json(body)
        result = run.slides.with_map(slide_id)
        if not result.factors or run.record.target.is_number:
            raise PgcidlError("This model's map has no tumour to correct.")
        path = feedback.strokes_path(self._folder, change.reader, slide_id)
        with self._saving:
            strokes = feedback.change_strokes(path, result, change)
        answer = {"strokes": [*map(dataclasses.asdict, strokes)], "factors": None, "notice": ""}
        if not strokes:
            return answer
        try:
            factors = feedback.preview(result, self._what_if.features(run, slide_id), strokes)
        except PgcidlError as error:
            return answer | {"notice": f"Saved, but there is no preview. {error}"}
        saved = f"Saved. To learn from it, train with --outlines {path.parent}"
        return answer | {"factors": factors.tolist(), "notice": f"This is a preview. {saved}"}

    def _reviews(self) -> list[list[dict[str, str]]]:
        return [list(map(dataclasses.asdict, feedback.current_reviews(run))) for run in self._runs]

    def _save_review(self, slide: int, model: int, body: bytes) -> list[list[dict[str, str]]]:
        change = _REVIEW_CHANGE.validate_json(body)
        with self._saving:
            feedback.save_review(self._runs[model], self._ids[slide], change)
            write_text(self._folder / feedback.REVIEWS_FILE, feedback.review_table(self._runs))
            return self._reviews()

    def _review_table(self, start: str = "") -> Response:
        text = start + feedback.review_table(self._runs)
        return Response(text, media_type="text/csv", headers={"Content-Disposition": "attachment"})


def _endpoint(job: Callable[..., Any]) -> Callable[[Request], Awaitable[Response]]:
    """Wrap a job as an endpoint. An error that the user can mend becomes `{"problem": text}`."""

    def respond(arguments: dict[str, Any]) -> Response:
        try:
            answer = job(**arguments)
        except (PgcidlError, OSError) as error:
            answer = {"problem": str(error)}
        except ValidationError as error:
            return PlainTextResponse(f"{error.errors()[0]['msg']}.", 400)
        except LookupError:
            return PlainTextResponse("This run has no such slide, model or tile.", 404)
        if isinstance(answer, Response):
            return answer
        return Response(json.dumps(answer), media_type="application/json")

    async def endpoint(request: Request) -> Response:
        body = {"body": await request.body()} if request.method == "POST" else {}
        return await run_in_threadpool(respond, request.path_params | body)

    return endpoint


def overview(folder: Path, runs: list[ViewedRun], slide_ids: list[str]) -> dict[str, Any]:
    """What the page is told of the whole folder."""
    first = runs[0]
    target = first.record.target
    factors = zip(target.factors, factor_legends(target), factor_colours(target), strict=True)

    def slide_entry(slide_id: str) -> dict[str, Any]:
        row = first.row(slide_id)
        words = [row.patient_id, row.site]  # what else the search finds it by
        if origin := first.origins.slides.get(slide_id):
            words.append(Path(origin.path or next(iter(origin.features.values()), "")).name)
        return {
            "id": slide_id,
            "label": target.labels.display_label(row.label),
            "words": " ".join(words),
        }

    def model_entry(run: ViewedRun) -> dict[str, Any]:
        rows = map(run.row, slide_ids)
        answers = [{"prediction": row.prediction, "flags": flags_of(row)} for row in rows]
        return {"label": run.label, "caveat": run.record.model.map_caveat, "answers": answers}

    return {
        "name": folder.resolve().name,
        "note": " ".join(n.sentence for n in first.story.notices if n.severity != "note"),
        "classes": target.outputs,
        "numberName": target.number_name or None,
        "factors": [{"key": key, "name": name, "colour": colour} for key, name, colour in factors],
        "slides": list(map(slide_entry, slide_ids)),
        "models": list(map(model_entry, runs)),
    }


def _reasons(run: ViewedRun, slide_id: str) -> dict[str, Any]:
    """What the page is told of one model's answer and map for one slide."""
    row = run.row(slide_id)
    if row.status != OK:
        raise PgcidlError(row.message)
    target = run.record.target
    slide = run.slides[slide_id]
    folder = slide_folder(run.folder, slide_id)
    mapped = run.slides.with_map(slide_id) if run.slides.has_map(slide_id) else None
    fine = {"cell": slide.fine_px, "name": slide.fine_score_name}
    poles = ("lowers", "raises") if target.is_number else ("against", "for")
    return {
        "probabilities": dict(zip(target.outputs, slide.answer.values, strict=True)),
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
            for role, title in example_titles(slide, target).items()
        ],
        "unused": _left_out_tiles(mapped) if mapped else [],
        "outline": read_outline(folder),
        "fine": fine if mapped and mapped.fine else None,
        "canCorrect": bool(mapped and slide.factors and not target.is_number),
        "tiles": _mapped_tiles(mapped) if mapped else None,
    }


def _mapped_tiles(slide: SlideResult) -> dict[str, Any]:
    x, y = slide.coords.T.tolist()
    factor = None if slide.tile_factors is None else slide.tile_factors.tolist()
    return {"side": slide.tile_size, "x": x, "y": y, "factor": factor, **slide.measures}


def _left_out_tiles(slide: SlideResult) -> list[dict[str, Any]]:
    """The tiles that each quality filter left out."""
    layers = []
    for name, left_out in slide.left_out.items():
        x, y = left_out.coords(slide.map_geometry).T.tolist()
        if x:
            legend = {"name": legend_of(name, left_out), "colour": LEFT_OUT_COLOURS[name]}
            layers.append({**legend, "side": slide.tile_size, "x": x, "y": y})
    return layers
