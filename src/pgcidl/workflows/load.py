"""`pgcidl.load`: a trained model that answers in memory, and its answer for one slide."""

import base64
import html
import io
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from pgcidl._calls import checks_call, shown
from pgcidl._console import log, progress
from pgcidl._errors import PgcidlError, SlideError
from pgcidl._names import listed
from pgcidl._notices import Notices, gravest_first
from pgcidl._options import as_path
from pgcidl._units import MAX_MPP, MIN_MPP
from pgcidl.compute.devices import check_device_name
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
from pgcidl.results.arrays import MapArrays, as_anndata, fine_arrays, tile_arrays
from pgcidl.results.slide import SlideResult
from pgcidl.runs.model import ModelFolder
from pgcidl.settings import (
    ComputeSettings,
    EncoderChoice,
    InspectSettings,
    PathLike,
    Paths,
    PredictSettings,
)
from pgcidl.slides.reader import THUMBNAIL_PX
from pgcidl.targets.base import Target

_DPI = 130
_ARRAY_ID = "Slide"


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
        self,
        result: SlideResult,
        target: Target,
        thumbnail: Image.Image | None = None,
        features: NDArray[Any] | None = None,
    ) -> None:
        answer = result.answer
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
        return tile_arrays(self._result)

    @checks_call
    def fine_map(self) -> MapArrays:
        """The fine map as arrays, from a model that was trained with `fine`."""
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
    features = [answer._features for answer in answers if answer._features is not None]
    return as_anndata([answer._result for answer in answers], features)


@checks_call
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
    given = PredictSettings.of(run=run, inputs=(), out="", device=device, encoder=encoder)
    check_device_name(given.compute.device)  # to refuse a wrong one now, and not at the first slide
    return Model(ModelFolder.open(as_path(given.run)), given.compute.device, given.encoder)


class Model:
    """A trained model. Its answers are those of `pgcidl predict` for a slide or a patient alone."""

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

    @checks_call
    def __call__(
        self,
        slide: Paths | ArrayLike,
        *,
        coords: ArrayLike | None = None,
        mpp: float | None = None,
    ) -> SlideAnswer | BagAnswer:
        """Predict one slide or, from a list, one patient.

        Parameters
        ----------
        slide
            The path of a slide or a feature file, or an array with a row of features for each tile.
            A list of paths or of arrays is one bag, as for `predict` with `level="patient"`.
        coords
            For an array: each tile's top-left corner (x, y), in the slide's level-0 pixels. For a
            list of arrays, a list of those.
        mpp
            The slides' µm per pixel, if they state none.
        """
        _check_mpp(mpp)
        given: Any = slide
        if isinstance(given, Iterator) or _is_column_of_paths(given):
            given = list(given)
        is_bag = _is_bag(given)
        slides = list(given) if is_bag else [given]
        with self._running() as runtime:
            if not any(isinstance(one, str | Path) for one in slides):
                answers = self._of_arrays(_named_arrays(slides, coords, is_bag), mpp, runtime)
            elif not all(isinstance(one, str | Path) for one in slides):
                raise PgcidlError("A patient's slides must be all paths or all arrays.")
            elif coords is not None:
                raise PgcidlError("`coords` is for an array. A file has its own positions.")
            else:
                cohort = self._checked(slides, mpp, runtime)
                if len(cohort.slides) != 1 and not is_bag:
                    raise PgcidlError(
                        f"{given} holds several slides. Give one, or use pgcidl.predict. If they "
                        "are one patient's, give it in a list."
                    )
                answers = self._of_inputs(cohort, runtime, is_drawn=True)
        answer = BagAnswer(answers) if is_bag else answers[0]
        for warning in answer.warnings:
            log.warning(warning)
        return answer

    @checks_call
    def vectors(self, inputs: Paths, *, mpp: float | None = None) -> pd.DataFrame:
        """The vector of each slide or feature file under these paths, as a row by its id."""
        _check_mpp(mpp)
        rows = {}
        with self._running() as runtime:
            cohort = self._checked(inputs, mpp, runtime)
            with progress("Predicting", len(cohort.slides)) as advance:
                for slide in cohort.slides:
                    (answer,) = self._of_inputs(Cohort((slide,)), runtime, is_drawn=False)
                    rows[slide.slide_id] = answer.vector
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

    def _of_inputs(self, cohort: Cohort, runtime: Runtime, is_drawn: bool) -> list[SlideAnswer]:
        """The answers for a cohort as one bag, with thumbnails and features if it `is_drawn`."""
        model = replace(self._folder, card=replace(self._folder.card, level="patient"))
        cohort = cohort.with_rows(replace(slide.row, patient_id="bag") for slide in cohort.slides)
        cohort = _without_failures(within_tile_limit(cohort, model))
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
        outcomes = dict(results(self._predictor, bag, runtime, is_fine=encoded.has_fine_maps))
        answers = []
        for slide, files in bag:
            result = succeeded(outcomes[slide.slide_id])
            thumbnail = None
            if is_drawn and result.geometry and files[0].is_own:
                thumbnail = Image.open(io.BytesIO(thumbnail_jpeg(slide, files[0], result.coords)))
            features = np.array(files[0].read(runtime.memory).features) if is_drawn else None
            answers.append(SlideAnswer(result, model.card.target, thumbnail, features))
        return answers

    def _of_arrays(
        self, given: dict[str, tuple[Any, Any]], mpp: float | None, runtime: Runtime
    ) -> list[SlideAnswer]:
        """The answers for one bag, from each slide's features and positions by its id."""
        slides = [self._of_array(name, *pair, mpp, runtime) for name, pair in given.items()]
        found = self._predictor.predict(slides, runtime.device)
        return [
            SlideAnswer(result, self._folder.card.target, None, slide.arrays[0].features)
            for slide, result in zip(slides, found, strict=True)
        ]

    def _of_array(
        self, slide_id: str, given: Any, coords: Any, mpp: float | None, runtime: Runtime
    ) -> SlideFeatures:
        card = self._folder.card
        identity = self._encoder.space_for(True, runtime).identity
        name = Path(slide_id.replace(_ARRAY_ID, "The array"))
        features = arrays.features_in(name, _as_array("slide", given))
        if features.shape[1] != identity.width:
            raise PgcidlError(
                f"{name} has {features.shape[1]} values a tile, and the model takes "
                f"{identity.width}, from {identity.name}. Give a row of those for each tile."
            )
        points = None
        if coords is not None:
            points = arrays.points_in(name, _as_array("coords", coords), len(features))
        bag = Foreign("array", features, points, tile_um=card.tiling.tile_um)
        placed = place_tiles(bag, mpp)
        geometry = placed.geometry if placed else None
        if placed:
            arrays.check_grid(name, placed.geometry, placed.coords)
        header = FeatureHeader(card.encoder, "", card.tiling, geometry, len(features), "", "")
        by_fold = dict.fromkeys(range(card.members), BagArrays.of(bag, placed))
        return SlideFeatures(slide_id, header, by_fold)


def _is_column_of_paths(given: object) -> bool:
    if not isinstance(given, np.ndarray | pd.Series | pd.Index):
        return False
    return given.ndim == 1 and np.asarray(given).dtype.kind in "OU"


def _is_bag(given: object) -> bool:
    """Whether this is a list of slides. A list of tiles' rows is one slide."""
    if not isinstance(given, list | tuple):
        return False
    if not given:
        raise PgcidlError("The list of slides is empty. Give at least one.")
    return any(isinstance(one, str | Path) or getattr(one, "ndim", 0) > 1 for one in given)


def _named_arrays(slides: list[Any], coords: Any, is_bag: bool) -> dict[str, tuple[Any, Any]]:
    """Each slide's features and positions, by an id that has its index in a bag."""
    if not is_bag:
        return {_ARRAY_ID: (slides[0], coords)}
    if coords is None:
        coords = [None] * len(slides)
    if not (isinstance(coords, list | tuple) and len(coords) == len(slides)):
        raise PgcidlError(f"For a list of {len(slides)} arrays, give `coords` a list of as many.")
    pairs = zip(slides, coords, strict=True)
    return {f"{_ARRAY_ID} {index}": pair for index, pair in enumerate(pairs)}


def _without_failures(cohort: Cohort) -> Cohort:
    for slide in cohort.slides:
        if slide.error:
            raise slide.error
    return cohort


def _check_mpp(mpp: float | None) -> None:
    if mpp is not None and not (
        isinstance(mpp, Real) and mpp is not True and MIN_MPP <= mpp <= MAX_MPP
    ):
        raise PgcidlError(
            f"mpp cannot be {shown(mpp)}. Give µm per pixel, from {MIN_MPP:g} to {MAX_MPP:g}."
        )


def _as_array(argument: str, values: ArrayLike) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        return values.detach().cpu().double().numpy()
    with suppress(ValueError, TypeError, RuntimeError):  # rows differ, or are tensors on a GPU
        array = np.asarray(values)
        if array.ndim:
            return array
    wanted = "each tile's x and y" if argument == "coords" else "a row of features for each tile"
    path = "" if argument == "coords" else "a path, or "
    raise PgcidlError(f"{argument} cannot be {shown(values)}. Give {path}an array with {wanted}.")
