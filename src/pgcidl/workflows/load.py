"""`pgcidl.load`: a trained model that answers in memory, and its answer for one slide."""

import base64
import html
import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from pgcidl._console import log, progress
from pgcidl._errors import PgcidlError, SlideError
from pgcidl._notices import Notices
from pgcidl._options import as_path
from pgcidl._units import MAX_MPP, MIN_MPP
from pgcidl.compute.executors import succeeded
from pgcidl.compute.runtime import Runtime, running_on
from pgcidl.dataset.check import check
from pgcidl.dataset.cohort import Cohort
from pgcidl.dataset.discover import discover
from pgcidl.dataset.tables.columns import ColumnSpec
from pgcidl.features import arrays
from pgcidl.features.bags import BagArrays
from pgcidl.features.extractor import Extractor
from pgcidl.features.file import FeatureHeader
from pgcidl.features.foreign import Foreign, place_tiles
from pgcidl.fine.raster import silhouette
from pgcidl.inference.cohort import encode_for, extractors, results, within_tile_limit
from pgcidl.inference.fine import wants_fine_maps
from pgcidl.inference.predictor import Predictor, SlideFeatures
from pgcidl.reporting.charts import NotebookFigure
from pgcidl.reporting.overview import overview_png
from pgcidl.reporting.slide_files import thumbnail_jpeg
from pgcidl.reporting.story import grave_warning, slide_trust, tested_sentence
from pgcidl.results.slide import SlideResult
from pgcidl.runs.model import ModelFolder
from pgcidl.settings import ComputeSettings, EncoderChoice, InspectSettings, PathLike, Paths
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
        A DataFrame with the columns of `tiles.csv`.
    vector
        The slide's vector, from which the model decided. Several folds give their mean.
    """

    def __init__(
        self, result: SlideResult, target: Target, thumbnail: Image.Image | None = None
    ) -> None:
        answer = result.answer
        self._result = result
        self._target = target
        self._thumbnail = thumbnail
        self.prediction: str | float = answer.prediction
        self.value: float | None = answer.values[0] if target.is_number else None
        by_class = dict(zip(target.outputs, answer.values, strict=True))
        self.probabilities: dict[str, float] | None = None if target.is_number else by_class
        self.details: dict[str, Any] = {
            n: v for n, v in target.labels.cells("", answer).items() if n not in ("time", "event")
        }
        self.details["unlike_training"] = result.is_unlike
        self.warnings: list[str] = list(map(str, result.notices))
        self.tiles: pd.DataFrame = result.table
        self.vector: NDArray[np.float64] = np.reshape(result.vector, (result.models, -1)).mean(0)

    def plot(self) -> Figure:
        """Draw the slide, its map and its heatmap as a Matplotlib figure."""
        pixels = np.asarray(Image.open(io.BytesIO(self._png())))
        figure = NotebookFigure((pixels.shape[1] / _DPI, len(pixels) / _DPI), _DPI)
        figure.add_axes((0, 0, 1, 1), frame_on=False, xticks=[], yticks=[]).imshow(pixels)
        return figure

    def _png(self) -> bytes:
        geometry = self._result.geometry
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


def load(run: PathLike, *, device: str = "auto", encoder: EncoderChoice | None = None) -> "Model":
    """Load a trained model, to call it on slides, feature files or arrays. It leaves no file.

    Parameters
    ----------
    run
        The output folder of `train`, or its `model` folder alone.
    device
        Where to compute: auto, cpu, cuda, cuda:N or mps.
    encoder
        A folder with the encoder's weights, for a machine without a network; or the run's module.

    Examples
    --------
    >>> answer = pgcidl.load("trained")("new-slides/new.tiff")
    >>> sorted(answer.probabilities), list(answer.tiles)[:4]
    (['normal', 'tumour'], ['x', 'y', 'size', 'factor'])
    """
    return Model(ModelFolder.open(as_path(run)), device, encoder)


class Model:
    """A trained model. Its answers are those of `pgcidl predict` for a slide alone."""

    def __init__(self, folder: ModelFolder, device: str, encoder: EncoderChoice | None) -> None:
        folder.files()  # to name one that is missing
        self._folder = folder
        self._tested = folder.tested()
        self._caveats = folder.caveats()
        self._predictor = Predictor(folder, self._caveats)
        self._encoder = folder.encoder.given(encoder)
        self._extractors: list[Extractor | None] = []  # by fold, from the first slide on
        self._temporary = tempfile.TemporaryDirectory()
        self._cache = Path(self._temporary.name, "cache")
        self._compute = folder.matching(ComputeSettings(device=device, cache=self._cache))

    def __call__(
        self,
        slide: PathLike | ArrayLike,
        *,
        coords: ArrayLike | None = None,
        mpp: float | None = None,
    ) -> SlideAnswer:
        """Predict one slide.

        Parameters
        ----------
        slide
            The path of a slide or a feature file, or an array with a row of features for each tile.
        coords
            For an array: each tile's top-left corner (x, y), in the slide's level-0 pixels.
        mpp
            The slide's µm per pixel, if it states none.
        """
        _check_mpp(mpp)
        with self._running() as runtime:
            if not isinstance(slide, str | Path):
                return self._answer(self._of_array(slide, coords, mpp, runtime), None)
            if coords is not None:
                raise PgcidlError("`coords` is for an array. A file has its own positions.")
            cohort = self._checked(slide, mpp, runtime)
            if len(cohort.slides) != 1:
                raise PgcidlError(f"{slide} holds several slides. Give one, or use pgcidl.predict.")
            return self._answer(*self._of_input(cohort, runtime, is_drawn=True))

    def vectors(self, inputs: Paths, *, mpp: float | None = None) -> pd.DataFrame:
        """The vector of each slide or feature file under these paths, as a row by its id."""
        _check_mpp(mpp)
        rows = {}
        with self._running() as runtime:
            cohort = self._checked(inputs, mpp, runtime)
            with progress("Predicting", len(cohort.slides)) as advance:
                for slide in cohort.slides:
                    result, _ = self._of_input(Cohort((slide,)), runtime, is_drawn=False)
                    rows[slide.slide_id] = SlideAnswer(result, self._folder.card.target).vector
                    advance(1)
        return pd.DataFrame.from_dict(rows, "index").rename_axis("slide_id")

    def __repr__(self) -> str:
        card = self._folder.card
        what = f"{card.model} for {card.target}, on {self._encoder.space}."
        return f"{what} {tested_sentence(self._tested)} {grave_warning(self._caveats)}".strip()

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(repr(self))}</p><p>For research, not for diagnosis.</p>"

    @contextmanager
    def _running(self) -> Iterator[Runtime]:
        """A runtime whose cache is gone when the call returns."""
        try:
            with running_on(self._compute) as runtime:
                yield runtime
        except SlideError as error:
            raise PgcidlError(error.message) from None
        finally:
            shutil.rmtree(self._cache, ignore_errors=True)

    def _checked(self, inputs: Paths, mpp: float | None, runtime: Runtime) -> Cohort:
        """The inputs, or the error of the first that cannot be used."""
        notices = Notices()
        encoder = self._encoder
        settings = InspectSettings.of(inputs=inputs, slide_mpp=mpp)
        pixels = not encoder.space.identity.is_other_tools
        cohort = discover(settings, ColumnSpec(), notices, prefer_pixels=pixels)
        notices.stop_on_faults()
        if cohort.are_features:
            encoder.space_for(True, runtime)  # it refuses where pixels are needed
        elif not self._extractors:
            frozen = encoder.space_for(False, runtime).extractor
            extractor_of = extractors(encoder, frozen, wants_fine_maps(self._folder), runtime)
            self._extractors = list(map(extractor_of, range(self._folder.card.members)))
        cohort = within_tile_limit(check(cohort, encoder.space, runtime, notices), self._folder)
        return _without_failures(cohort)

    def _of_input(
        self, cohort: Cohort, runtime: Runtime, is_drawn: bool
    ) -> tuple[SlideResult, Image.Image | None]:
        """The result for a cohort of one slide and, if it `is_drawn`, its thumbnail."""
        model = self._folder
        encoded = encode_for(
            model,
            lambda fold: None if cohort.are_features else self._extractors[fold],
            cohort,
            [cohort.by_id] * model.card.members,
            is_drawn and wants_fine_maps(model),
            runtime,
            Notices(),
        )
        _without_failures(encoded.cohort)
        (bag,) = encoded.bags(model)
        ((_, outcome),) = results(self._predictor, bag, runtime, is_fine=encoded.has_fine_maps)
        result = succeeded(outcome)
        ((slide, files),) = bag
        if not (is_drawn and result.geometry and files[0].is_own):
            return result, None
        return result, Image.open(io.BytesIO(thumbnail_jpeg(slide, files[0], result.coords)))

    def _of_array(
        self, given: ArrayLike, coords: ArrayLike | None, mpp: float | None, runtime: Runtime
    ) -> SlideResult:
        card = self._folder.card
        identity = self._encoder.space_for(True, runtime).identity
        name = Path("The array")
        features = arrays.features_in(name, _as_array(given))
        if features.shape[1] != identity.width:
            raise PgcidlError(
                f"The array has {features.shape[1]} values a tile, and the model takes "
                f"{identity.width}, from {identity.name}. Give a row of those for each tile."
            )
        points = (
            None if coords is None else arrays.points_in(name, _as_array(coords), len(features))
        )
        bag = Foreign("array", features, points, tile_um=card.tiling.tile_um)
        placed = place_tiles(bag, mpp)
        geometry = placed.geometry if placed else None
        header = FeatureHeader(card.encoder, "", card.tiling, geometry, len(features), "", "")
        by_fold = dict.fromkeys(range(card.members), BagArrays.of(bag, placed))
        (result,) = self._predictor.predict(
            [SlideFeatures("Slide", header, by_fold)], runtime.device
        )
        return result

    def _answer(self, result: SlideResult, thumbnail: Image.Image | None) -> SlideAnswer:
        for notice in result.notices:
            log.warning(str(notice))
        return SlideAnswer(result, self._folder.card.target, thumbnail)


def _without_failures(cohort: Cohort) -> Cohort:
    for slide in cohort.slides:
        if slide.error:
            raise slide.error
    return cohort


def _check_mpp(mpp: float | None) -> None:
    if mpp is not None and not (isinstance(mpp, Real) and MIN_MPP <= mpp <= MAX_MPP):
        raise PgcidlError(
            f"mpp cannot be {mpp!r}. Give µm per pixel, from {MIN_MPP:g} to {MAX_MPP:g}."
        )


def _as_array(values: ArrayLike) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        return values.detach().cpu().double().numpy()
    return np.asarray(values)
