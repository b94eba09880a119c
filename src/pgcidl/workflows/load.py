"""`pgcidl.load`: a trained model that answers in memory."""

import html
import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from pgcidl._calls import checks_call, shown
from pgcidl._console import log, progress
from pgcidl._errors import PgcidlError, SlideError
from pgcidl._notices import Notices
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
from pgcidl.inference.cohort import encode_for, extractors, results, within_tile_limit
from pgcidl.inference.fine import wants_fine_maps
from pgcidl.inference.predictor import Predictor, SlideFeatures
from pgcidl.reporting.slide_files import thumbnail_jpeg
from pgcidl.reporting.story import grave_warning, tested_sentence
from pgcidl.results.slide import SlideResult
from pgcidl.runs.model import ModelFolder
from pgcidl.settings import (
    ComputeSettings,
    EncoderChoice,
    InspectSettings,
    OwnModule,
    PathLike,
    Paths,
    PredictSettings,
)
from pgcidl.workflows.slide_answers import BagAnswer, SlideAnswer

_ARRAY_ID = "Slide"


@checks_call
def load(
    run: PathLike,
    *,
    device: str = "auto",
    encoder: EncoderChoice | None = None,
    model: OwnModule | None = None,
) -> "Model":
    """Load a trained model, to call it on slides, feature files or arrays. It leaves no file.

    Parameters
    ----------
    run
        The output folder of `train`, or its `model` folder alone.
    device
        Where to compute: auto, cpu, cuda, cuda:N or mps.
    encoder
        A folder with the encoder's weights, for a machine without a network; or the run's module.
    model
        For a run of your own slide model: its module, or the function or class that makes it.

    Examples
    --------
    >>> answer = pgcidl.load("trained")("new-slides/new.tiff")
    >>> sorted(answer.probabilities), list(answer.tiles)[:4]
    (['normal', 'tumour'], ['x', 'y', 'size', 'factor'])
    """
    given = PredictSettings.of(
        run=run, inputs=(), out="", device=device, encoder=encoder, model=model
    )
    check_device_name(given.compute.device)  # to refuse a wrong one now, and not at the first slide
    stored = ModelFolder.open(as_path(given.run)).given(given.model)
    return Model(stored, given.compute.device, given.encoder)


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
            A model of slide embeddings takes one vector.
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
            answers.append(self._answer(result, thumbnail, features))
        return answers

    def _of_arrays(
        self, given: dict[str, tuple[Any, Any]], mpp: float | None, runtime: Runtime
    ) -> list[SlideAnswer]:
        """The answers for one bag, from each slide's features and positions by its id."""
        slides = [self._of_array(name, *pair, mpp, runtime) for name, pair in given.items()]
        found = self._predictor.predict(slides, runtime.device)
        return [
            self._answer(result, None, slide.arrays[0].features)
            for slide, result in zip(slides, found, strict=True)
        ]

    def _answer(
        self, result: SlideResult, thumbnail: Image.Image | None, features: NDArray[Any] | None
    ) -> SlideAnswer:
        target = self._folder.card.target
        return SlideAnswer(result, target, thumbnail, features, self._predictor.why_no_map)

    def _of_array(
        self, slide_id: str, given: Any, coords: Any, mpp: float | None, runtime: Runtime
    ) -> SlideFeatures:
        card = self._folder.card
        identity = self._encoder.space_for(True, runtime).identity
        name = Path(slide_id.replace(_ARRAY_ID, "The array"))
        values = _as_array("slide", given)
        features = arrays.features_in(name, values)
        if identity.is_embedding and features.shape != (1, identity.width):
            raise PgcidlError(
                f"The array has shape {values.shape}, and the model takes {identity}. Give one "
                "such vector."
            )
        if values.ndim == 1 and not identity.is_embedding:
            raise PgcidlError(
                "The array is one vector, as a slide embedding is, and the model takes tile "
                "features. Give a row of numbers for each tile."
            )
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
