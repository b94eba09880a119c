"""What a loaded model says of a slide, or of a patient's slides."""

import base64
import html
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

from pgcidl._calls import checks_call
from pgcidl._errors import PgcidlError
from pgcidl._names import listed
from pgcidl._notices import gravest_first
from pgcidl.fine.raster import silhouette
from pgcidl.reporting.charts import NotebookFigure
from pgcidl.reporting.overview import overview_png
from pgcidl.reporting.story import slide_trust
from pgcidl.results.arrays import MapArrays, as_anndata, fine_arrays, tile_arrays
from pgcidl.results.slide import SlideResult
from pgcidl.slides.reader import THUMBNAIL_PX
from pgcidl.targets.base import Target

_DPI = 130


class SlideAnswer:
    """What a model says of one slide.

    Attributes
    ----------
    prediction
        The predicted class, or the same as `value`.
    probabilities
        Each class's calibrated probability. None for survival and numbers.
    value
        The predicted number, or the risk. None for classes.
    details
        The answer's other columns of `predictions.csv`, such as an interval.
    warnings
        What `predict` would warn of for this slide, the gravest first.
    tiles
        A DataFrame with the columns of `tiles.csv`. It is empty if the model has no map.
    vector
        The slide's vector, from which the model decided. Several folds give their mean.
    """

    def __init__(
        self,
        result: SlideResult,
        target: Target,
        thumbnail: Image.Image | None = None,
        features: NDArray[Any] | None = None,
        why_no_map: str = "",
    ) -> None:
        answer = result.answer
        self._why_no_map = why_no_map
        self._result = result
        self._target = target
        self._thumbnail = thumbnail
        self._features = features
        self.prediction: str | float = answer.prediction
        self.value: float | None = answer.values[0] if target.is_number else None
        by_class = dict(zip(target.outputs, answer.values, strict=True))
        self.probabilities: dict[str, float] | None = None if target.is_number else by_class
        self.details: dict[str, Any] = {
            n: v for n, v in target.labels.cells("", answer).items() if n not in ("time", "event")
        }
        self.details["unlike_training"] = result.is_unlike
        self.warnings: list[str] = list(map(str, result.notices))
        self.tiles: pd.DataFrame = result.table.copy()
        self.vector: NDArray[np.float64] = np.reshape(result.vector, (result.models, -1)).mean(0)

    @checks_call
    def map(self) -> MapArrays:
        """The map of tiles as arrays."""
        self._check_has_map()
        return tile_arrays(self._result)

    @checks_call
    def fine_map(self) -> MapArrays:
        """The fine map as arrays, from a model that was trained with `fine`."""
        self._check_has_map()
        return fine_arrays(self._result)

    @checks_call
    def to_anndata(self) -> Any:
        """The tiles as AnnData, which needs the extra `anndata`.

        `X` has their features, `obs` the columns of `tiles.csv` and `slide_id`, and
        `obsm["spatial"]` their centres (x, y), if they have positions.
        """
        return _as_anndata([self])

    @checks_call
    def plot(self) -> Figure:
        """Draw the slide, its map and its heatmap as a Matplotlib figure."""
        pixels = np.asarray(Image.open(io.BytesIO(self._png())))
        figure = NotebookFigure((pixels.shape[1] / _DPI, len(pixels) / _DPI), _DPI)
        figure.add_axes((0, 0, 1, 1), frame_on=False, xticks=[], yticks=[]).imshow(pixels)
        return figure

    def _check_has_map(self) -> None:
        if self._why_no_map:
            raise PgcidlError(self._why_no_map)

    def _png(self) -> bytes:
        geometry = self._result.geometry
        self._check_has_map()
        if not geometry:
            raise PgcidlError("These tiles have no positions, so there is no map. Give `coords`.")
        thumbnail = self._thumbnail or silhouette(geometry, self._result.coords, THUMBNAIL_PX)
        return overview_png(thumbnail, self._result, self._target, "")

    def __repr__(self) -> str:
        return f"{self._result.slide_id}: predicted {self._result.answer.describe()}"

    def _repr_html_(self) -> str:
        trust = slide_trust(self._result.answer, self._result.notices)
        page = f"<p><b>{html.escape(repr(self))}</b><br>{html.escape(trust)}</p>"
        if self._result.geometry:
            png = base64.b64encode(self._png()).decode()
            page += f'<img src="data:image/png;base64,{png}" alt="The slide and its maps">'
        return page


class BagAnswer:
    """What a model says of a patient's slides together.

    Attributes
    ----------
    prediction, probabilities, value, details, vector
        As for one slide.
    slides
        By each slide's id, the same answer with that slide's tiles and maps.
    warnings
        Those of all the slides.
    tiles
        All slides' tiles, with a column `slide_id`.
    """

    def __init__(self, slides: Sequence[SlideAnswer]) -> None:
        first = slides[0]
        self.slides = {slide._result.slide_id: slide for slide in slides}
        self.prediction = first.prediction
        self.probabilities = first.probabilities
        self.value = first.value
        self.vector = first.vector
        most_unlike = max(slides, key=lambda slide: slide._result.unlikeness or 0)
        self.details = dict(most_unlike.details)
        notices = gravest_first(notice for slide in slides for notice in slide._result.notices)
        self.warnings = list(dict.fromkeys(map(str, notices)))
        tables = [slide.tiles.assign(slide_id=name) for name, slide in self.slides.items()]
        self.tiles = pd.concat(tables, ignore_index=True)

    @checks_call
    def to_anndata(self) -> Any:
        """All slides' tiles as one AnnData."""
        return _as_anndata(list(self.slides.values()))

    def __repr__(self) -> str:
        first = next(iter(self.slides.values()))
        return f"{listed(list(self.slides))}: predicted {first._result.answer.describe()}"

    def _repr_html_(self) -> str:
        pages = "".join(slide._repr_html_() for slide in self.slides.values())
        return f"<p>One answer for {html.escape(listed(list(self.slides)))} together.</p>{pages}"


def _as_anndata(answers: Sequence[SlideAnswer]) -> Any:
    answers[0]._check_has_map()
    features = [answer._features for answer in answers if answer._features is not None]
    return as_anndata([answer._result for answer in answers], features)
