"""A model's answer for one slide, as Python's users get it."""

import base64
import html
import io
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

from pgcidl._errors import PgcidlError
from pgcidl.fine.tile_raster import silhouette
from pgcidl.reporting.charts import NotebookFigure
from pgcidl.reporting.overview import overview_png
from pgcidl.reporting.verdict import slide_trust
from pgcidl.runs.slide import SlideResult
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
    tiles
        A DataFrame with the columns of `tiles.csv`.
    vector
        The slide's vector, from which the model decided. Several folds give their mean.
    """

    def __init__(self, result: SlideResult, target: Target, thumbnail: Image.Image | None) -> None:
        answer, self._result, self._target = result.answer, result, target
        self._thumbnail = thumbnail
        self.prediction: str | float = answer.prediction
        self.value: float | None = answer.values[0] if target.is_number else None
        by_class = dict(zip(target.outputs, answer.values, strict=True))
        self.probabilities: dict[str, float] | None = None if target.is_number else by_class
        self.details: dict[str, Any] = target.cells(answer) | {"unlike_training": result.is_unlike}
        self.tiles: pd.DataFrame = result.table
        self.vector: NDArray[np.float64] = np.reshape(result.vector, (result.models, -1)).mean(0)

    def plot(self) -> Figure:
        """Draw the slide, its map and its heatmap as a Matplotlib figure."""
        pixels = np.asarray(Image.open(io.BytesIO(self._png())))
        figure = NotebookFigure((pixels.shape[1] / _DPI, len(pixels) / _DPI), _DPI)
        figure.add_axes((0, 0, 1, 1), frame_on=False, xticks=[], yticks=[]).imshow(pixels)
        return figure

    def _png(self) -> bytes:
        if not (geometry := self._result.geometry):
            raise PgcidlError("These tiles have no positions, so there is no map. Give `coords`.")
        thumbnail = self._thumbnail or silhouette(geometry, self._result.coords, THUMBNAIL_PX)
        return overview_png(thumbnail, self._result, self._target, "")

    def __repr__(self) -> str:
        return f"{self._result.slide_id}: predicted {self._result.answer.describe()}"

    def _repr_html_(self) -> str:
        trust = slide_trust(self._result.answer, self._result.is_unlike)
        page = f"<p><b>{html.escape(repr(self))}</b><br>{html.escape(trust)}</p>"
        if self._result.geometry:
            png = base64.b64encode(self._png()).decode()
            page += f'<img src="data:image/png;base64,{png}" alt="The slide and its maps">'
        return page
