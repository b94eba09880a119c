"""The server's routes. They take slides and models by number, never by path."""

import dataclasses
import functools
import json
import mimetypes
import threading
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, TypeAdapter, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from pgcidl._atomic import write_text
from pgcidl._errors import PgcidlError
from pgcidl.fine.map import FineMap
from pgcidl.reporting.slide_files import EXAMPLE_PX
from pgcidl.viewer import corrections, payloads, reviews
from pgcidl.viewer.catalogue import ViewedRun
from pgcidl.viewer.images import OVERLAP_PX, TILE_PX, SlideImages
from pgcidl.viewer.what_if import WhatIf

_ROWS, _OPINION = TypeAdapter(list[NonNegativeInt]), TypeAdapter(reviews.Change)
_CHANGE = TypeAdapter(corrections.Change)
_MAX_SQUARE_PX = 2**15
_OPEN_FINE_MAPS = 2

# Windows takes these from its registry, where other programs may have made them plain text.
mimetypes.add_type("text/javascript", ".js")
mimetypes.add_type("text/css", ".css")


class Routes:
    def __init__(
        self, folder: Path, runs: list[ViewedRun], images: SlideImages, what_if: WhatIf
    ) -> None:
        self._folder, self._runs, self._images, self._what_if = folder, runs, images, what_if
        self._ids = list(dict.fromkeys(slide_id for run in runs for slide_id in run.rows))
        self._saving = threading.Lock()
        # The pointer asks for cell after cell.
        self._fine_map = functools.lru_cache(_OPEN_FINE_MAPS)(self._read_fine_map)

    def app(self, prefix: str) -> Starlette:
        slide = "/api/slides/{slide:int}"
        model = slide + "/models/{model:int}"
        gets: dict[str, Callable[..., Any]] = {
            "/api/overview": lambda: payloads.overview(self._folder, self._runs, self._ids),
            "/api/reviews": self._reviews,
            "/api/reviews/damaged": lambda: reviews.damaged_reviews(self._runs),
            # Without a byte order mark, Excel garbles accents.
            f"/for-excel/{reviews.REVIEWS_FILE}": lambda: self._review_table("\ufeff"),
            f"/{reviews.REVIEWS_FILE}": self._review_table,
            slide: self._image,
            slide + "/tiles/{halvings:int}/{column:int}/{row:int}": self._tile,
            slide + "/squares/{x:int}/{y:int}/{side:int}": self._square,
            model: lambda slide, model: payloads.reasons(self._runs[model], self._ids[slide]),
            model + "/fine/{layer}": self._fine,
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
        run, rows = self._runs[model], _ROWS.validate_json(body, strict=True)
        return self._what_if.answer(run, self._ids[slide], rows)

    def _fine(self, slide: int, model: int, layer: str) -> Response:
        content = payloads.fine_picture(self._runs[model], self._ids[slide], layer)
        return Response(content, media_type="image/png")

    def _cell(self, slide: int, model: int, column: int, row: int) -> dict[str, Any]:
        return payloads.fine_cell(self._fine_map(slide, model), column, row)

    def _read_fine_map(self, slide: int, model: int) -> FineMap | None:
        return self._runs[model].record.slide_with_map(self._ids[slide]).fine

    def _correct(self, slide: int, model: int, body: bytes) -> dict[str, Any]:
        """Apply a change to a reader's strokes, save them, and answer with them and a preview."""
        run, slide_id, change = self._runs[model], self._ids[slide], _CHANGE.validate_json(body)
        result = run.record.slide_with_map(slide_id)
        if not result.factors or run.record.target.is_number:
            raise PgcidlError("This model's map has no tumour to correct.")
        path = corrections.strokes_path(self._folder, change.reader, slide_id)
        with self._saving:
            strokes = corrections.load_strokes(path, result)
            if change.add or change.undo:
                strokes = [*strokes, change.add] if change.add else strokes[:-1]
                corrections.save_strokes(path, result, strokes)
        answer = {"strokes": [*map(dataclasses.asdict, strokes)], "factors": None, "notice": ""}
        if not strokes:
            return answer
        try:
            factors = corrections.preview(result, self._what_if.features(run, slide_id), strokes)
        except PgcidlError as error:
            return answer | {"notice": f"Saved, but there is no preview. {error}"}
        saved = f"Saved. To learn from it, train with --outlines {path.parent}"
        return answer | {"factors": factors.tolist(), "notice": f"This is a preview. {saved}"}

    def _reviews(self) -> list[list[dict[str, str]]]:
        return [list(map(dataclasses.asdict, reviews.current_reviews(run))) for run in self._runs]

    def _save_review(self, slide: int, model: int, body: bytes) -> list[list[dict[str, str]]]:
        with self._saving:
            reviews.save_review(self._runs[model], self._ids[slide], _OPINION.validate_json(body))
            write_text(self._folder / reviews.REVIEWS_FILE, reviews.review_table(self._runs))
            return self._reviews()

    def _review_table(self, start: str = "") -> Response:
        headers = {"Content-Disposition": "attachment"}
        return Response(
            start + reviews.review_table(self._runs), media_type="text/csv", headers=headers
        )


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
