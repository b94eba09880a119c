"""The server's routes and their answers. They take slides and models by number, never by path."""

import dataclasses
import functools
import io
import json
import mimetypes
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageColor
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
from pgcidl.outlines.corrections import Stroke
from pgcidl.reporting.overview import coloured, heatmap_scale
from pgcidl.reporting.slide_files import EXAMPLE_PX
from pgcidl.reporting.style import data_url, factor_colours
from pgcidl.results.slide import SlideResult
from pgcidl.runs.layout import slide_folder
from pgcidl.viewer import content, feedback
from pgcidl.viewer.catalogue import Finder, Viewed, ViewedRun
from pgcidl.viewer.images import OVERLAP_PX, TILE_PX, SlideImages
from pgcidl.viewer.preview import Preview
from pgcidl.viewer.retraining import learns_from_outlines, training_again
from pgcidl.viewer.similar import HELD_BYTES
from pgcidl.viewer.tissue_types import NameChange, ViewedTypes
from pgcidl.viewer.what_if import WhatIf

_ROWS = TypeAdapter(list[NonNegativeInt])
_STROKES = TypeAdapter(list[Stroke])
_REVIEW_CHANGE = TypeAdapter(feedback.ReviewChange)
_STROKE_CHANGE = TypeAdapter(feedback.StrokeChange)
_NAME_CHANGE = TypeAdapter(NameChange)
_MAX_SQUARE_PX = 2**15
_OPEN_FINE_MAPS = 2

# Windows takes these from its registry, where other programs may have made them plain text.
mimetypes.add_type("text/javascript", ".js")
mimetypes.add_type("text/css", ".css")


class Routes:
    """The endpoints for one viewed folder. A `LookupError` in any of them is a 404."""

    def __init__(self, folder: Path, viewed: list[Viewed], finder: Finder, what_if: WhatIf) -> None:
        self._folder = folder
        self._viewed = viewed
        self._runs = [run for run in viewed if isinstance(run, ViewedRun)]  # none after `explore`
        self._types = list(map(ViewedTypes, viewed))
        self._reporting = threading.Lock()
        self._finder = finder
        self._images = SlideImages(viewed, finder)
        # Opening a dozen slides for their tiles must neither close the shown one nor hold it up.
        self._other_images = SlideImages(viewed, finder)
        self._what_if = what_if
        self._ids = list(dict.fromkeys(slide_id for run in viewed for slide_id in run.rows))
        self._saving = threading.Lock()
        # The pointer asks for cell after cell.
        self._fine_map = functools.lru_cache(_OPEN_FINE_MAPS)(self._read_fine_map)
        self._previewing = threading.Lock()
        self._preview = functools.lru_cache(1)(self._open_preview)

    def load_ahead(self) -> None:
        """Read the tiles' vectors, so that the first search need not."""
        typed = [types for types in self._types if types.count]
        for types in typed:
            types.similar.load_ahead(HELD_BYTES // len(typed))

    def app(self, prefix: str) -> Starlette:
        slide = "/api/slides/{slide:int}"
        model = slide + "/models/{model:int}"
        gets: dict[str, Callable[..., Any]] = {
            "/api/overview": lambda: content.overview(self._folder, self._viewed, self._ids),
            "/api/reviews": self._reviews,
            "/api/reviews/damaged": lambda: feedback.damaged_reviews(self._runs),
            # Without a byte order mark, Excel garbles accents.
            f"/for-excel/{feedback.REVIEWS_FILE}": lambda: self._review_table("\ufeff"),
            f"/{feedback.REVIEWS_FILE}": self._review_table,
            slide: self._image,
            slide + "/tiles/{halvings:int}/{column:int}/{row:int}": self._tile,
            slide + "/squares/{x:int}/{y:int}/{side:int}": self._square,
            model: self._map,
            model + "/similar/{row:int}": self._similar,
            model + "/pictures/{row:int}": self._tile_picture,
            model + "/fine/{layer}": self._fine_picture,
            model + "/cells/{column:int}/{row:int}": self._cell,
        }
        posts: dict[str, Callable[..., Any]] = {
            "/api/progress": self._progress,
            model + "/what-if": self._without,
            model + "/review": self._save_review,
            model + "/corrections": self._correct,
            model + "/preview": self._show_strokes,
            model + "/types/{number:int}": self._name_type,
            model + "/report": self._write_report,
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
        jpeg = self._images[self._ids[slide]].tile(halvings, column, row)
        return Response(jpeg, media_type="image/jpeg")

    def _square(self, slide: int, x: int, y: int, side: int) -> Response:
        image = self._images[self._ids[slide]]
        if not (0 < side <= _MAX_SQUARE_PX and x < image.width and y < image.height):
            raise LookupError
        jpeg = image.jpeg((x, y), (side, side), (EXAMPLE_PX, EXAMPLE_PX))
        return Response(jpeg, media_type="image/jpeg")

    def _map(self, slide: int, model: int) -> dict[str, Any]:
        told = content.slide_map(self._viewed[model], self._ids[slide])
        return told | {"types": self._types[model].legend()}

    def _similar(self, slide: int, model: int, row: int) -> dict[str, Any]:
        tiles, note = self._types[model].like(self._ids[slide], row)
        numbered = [{"slide": self._ids.index(name), "row": at} for name, at in tiles]
        return {"tiles": numbered, "note": note}

    def _tile_picture(self, slide: int, model: int, row: int) -> Response:
        """A row of `tiles.csv` as a JPEG, or no content if the slide's pixels are not at hand."""
        with suppress(PgcidlError, OSError):
            image = self._other_images[self._ids[slide]]
            x, y, side = self._types[model].squares(self._ids[slide])[row].tolist()
            if not image.notice:
                jpeg = image.jpeg((max(0, x), max(0, y)), (side, side), (EXAMPLE_PX, EXAMPLE_PX))
                return Response(jpeg, media_type="image/jpeg")
        return Response(status_code=204)

    def _name_type(self, slide: int, model: int, number: int, body: bytes) -> dict[str, Any] | None:
        self._types[model].rename(number, _NAME_CHANGE.validate_json(body).name)
        return self._types[model].legend()

    def _write_report(self, slide: int, model: int, body: bytes) -> dict[str, Any]:
        """A request of its own, because it takes seconds and the next name must not wait."""
        with self._reporting:  # one for all runs, because Matplotlib's settings are global
            self._viewed[model].show_type_names()
        return {}

    def _without(self, slide: int, model: int, body: bytes) -> dict[str, Any]:
        rows = _ROWS.validate_json(body, strict=True)
        run = self._runs[model]
        answer = self._what_if.answer(run, self._ids[slide], rows)
        values = dict(zip(run.record.target.outputs, answer.values, strict=True))
        shown = {"probabilities": values, "prediction": answer.text}
        outlook = content.outlook(run.record, answer)
        return shown | {"outlook": outlook} if outlook else shown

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
        return Response(
            _png(Image.fromarray(np.dstack([colours, opacity]))), media_type="image/png"
        )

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

    def _correctable(self, slide: int, model: int) -> SlideResult:
        run = self._runs[model]
        result = run.slides[self._ids[slide]]
        if not result.factors or run.record.target.is_number:
            raise PgcidlError("This model's map has no tumour to correct.")
        return result

    def _correct(self, slide: int, model: int, body: bytes) -> dict[str, Any]:
        """Store any change to a reader's strokes. Answer with them, and those already learnt."""
        change = _STROKE_CHANGE.validate_json(body)
        result = self._correctable(slide, model)
        corrections = feedback.Corrections.of(change.reader, self._folder, self._runs[model])
        with self._saving:
            corrections.change(result, change)
            strokes = corrections.strokes(result)
        learnt = corrections.learnt_strokes(result)
        return {"strokes": _STROKES.dump_python(strokes), "learnt": _STROKES.dump_python(learnt)}

    def _show_strokes(self, slide: int, model: int, body: bytes) -> dict[str, Any]:
        """The map as these strokes change it: a fine map's picture, and each tile's factor."""
        strokes = _STROKES.validate_json(body)
        with self._previewing:
            preview = self._preview(slide, model)
            answer: dict[str, Any] = {
                "tiles": preview.tile_factors(strokes).tolist(),
                "notice": preview.notice,
            }
            cells = preview.cell_factors(strokes)
        if cells is None:
            return answer
        colours = map(ImageColor.getrgb, factor_colours(self._runs[model].record.target))
        picture = Image.fromarray(cells)
        picture.putpalette(np.ravel([(0, 0, 0), *colours]).tolist())
        return answer | {"picture": data_url("png", _png(picture, transparency=NOT_ANALYSED))}

    def _open_preview(self, slide: int, model: int) -> Preview:
        run = self._runs[model]
        slide_id = self._correctable(slide, model).slide_id
        return Preview(run.slides.with_map(slide_id), run.origins.slides[slide_id], self._finder)

    def _reviews(self) -> list[list[dict[str, str]]]:
        return [list(map(dataclasses.asdict, feedback.current_reviews(run))) for run in self._runs]

    def _progress(self, body: bytes) -> dict[str, Any]:
        """All reviews and painted slides, which of them are this reader's, and how to train."""
        reader = _REVIEW_CHANGE.validate_json(body).reader
        reviews = []
        for current in map(feedback.current_reviews, self._runs):
            mine = set(feedback.reviews_by(reader, current).values())
            reviews.append([vars(review) | {"isMine": review in mine} for review in current])
        answer: dict[str, Any] = {
            "reviews": reviews,
            "paintedByAny": list(feedback.painted_slides(self._folder)),
        }
        if not (reader and self._runs):
            return answer
        run = min(self._runs, key=lambda run: not learns_from_outlines(run))
        corrections = feedback.Corrections.of(reader, self._folder, run)
        training = training_again(self._folder, run, corrections, self._finder.folders)
        return answer | {"painted": corrections.slide_ids(), "training": training}

    def _save_review(self, slide: int, model: int, body: bytes) -> dict[str, Any]:
        change = _REVIEW_CHANGE.validate_json(body)
        with self._saving:
            feedback.save_review(self._runs[model], self._ids[slide], change)
            write_text(self._folder / feedback.REVIEWS_FILE, feedback.review_table(self._runs))
            return self._progress(body)

    def _review_table(self, start: str = "") -> Response:
        text = start + feedback.review_table(self._runs)
        return Response(text, media_type="text/csv", headers={"Content-Disposition": "attachment"})


def _png(picture: Image.Image, **options: Any) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1, **options)
    return file.getvalue()


def _endpoint(job: Callable[..., Any]) -> Callable[[Request], Awaitable[Response]]:
    """Wrap a job as an endpoint. An error that the user can mend becomes `{"problem": text}`."""

    def respond(arguments: dict[str, Any]) -> Response:
        try:
            answer = job(**arguments)
        except feedback.ReaderNameError as error:
            answer = {"problem": str(error), "isNameRefused": True}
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
