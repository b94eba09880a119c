"""`pgcidl.load`: a trained model that answers in memory."""

import html
import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import TypeVar

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from PIL import Image

from pgcidl._console import Warnings, progress
from pgcidl._errors import PgcidlError, SlideError
from pgcidl._options import as_path
from pgcidl._units import MAX_MPP, MIN_MPP
from pgcidl.compute.runtime import Runtime, running_on
from pgcidl.dataset.check import check_space
from pgcidl.dataset.cohort import Cohort, SlideInput
from pgcidl.dataset.discover import discover
from pgcidl.dataset.examine import examine
from pgcidl.encoders.cell_code import CellCode
from pgcidl.features import arrays
from pgcidl.features.bags import BagArrays
from pgcidl.features.extractor import Extractor
from pgcidl.features.file import FeatureHeader, read_cells, read_thumbnail
from pgcidl.features.foreign import Foreign
from pgcidl.features.placing import place_tiles
from pgcidl.features.space import FeatureSpace
from pgcidl.inference.answer import SlideAnswer
from pgcidl.inference.fine import wants_fine_maps, within_cell_limit
from pgcidl.inference.predictor import Predictor
from pgcidl.inference.request import within_limit
from pgcidl.reporting.verdict import tested_sentence
from pgcidl.runs.model import ModelFolder
from pgcidl.settings import ComputeSettings, EncoderChoice, PathLike, Paths, SlideSettings
from pgcidl.slides.reader import THUMBNAIL_PX, SlideReader
from pgcidl.slides.tileset import TileSet

T = TypeVar("T")


def load(run: PathLike, *, device: str = "auto", encoder: EncoderChoice | None = None) -> "Model":
    """Load a trained model, to call it on slides, feature files or arrays. It writes nothing.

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
        self._predictor, self._card, self._device = Predictor(folder), folder.card, device
        self._encoder, self._tested = folder.encoder.given(encoder), folder.tested()
        self._extractors: list[Extractor] = []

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
                return self._of_array(slide, coords, mpp, runtime)
            if coords is not None:
                raise PgcidlError("`coords` is for an array. A file has its own positions.")
            cohort = self._checked(slide, mpp, runtime)
            if len(cohort.slides) != 1:
                raise PgcidlError(f"{slide} holds several slides. Give one, or use pgcidl.predict.")
            if wants_fine_maps(self._card):
                cohort = within_cell_limit(cohort, next(iter(self._extractors), None))
            return self._of_input(cohort.slides[0], runtime, is_drawn=True)

    def vectors(self, inputs: Paths, *, mpp: float | None = None) -> pd.DataFrame:
        """The vector of each slide or feature file under these paths, as a row by its id."""
        _check_mpp(mpp)
        with self._running() as runtime:
            slides, rows = self._checked(inputs, mpp, runtime).slides, {}
            with progress("Predicting", len(slides)) as advance:
                for slide in sorted(slides, key=lambda slide: not slide.error):  # fail early
                    rows[slide.slide_id] = self._of_input(slide, runtime, is_drawn=False).vector
                    advance(1)
        return pd.DataFrame.from_dict(rows, "index").rename_axis("slide_id")

    def __repr__(self) -> str:
        card = self._card
        return (
            f"{card.model} for {card.target}, on {self._encoder.space}. "
            f"{tested_sentence(self._tested)}"
        )

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(repr(self))}</p><p>For research, not for diagnosis.</p>"

    @contextmanager
    def _running(self) -> Iterator[Runtime]:
        """A runtime whose cache, which gets only a lock, is gone when the call returns."""
        settings = ComputeSettings(device=self._device)
        if self._card.precision == "float32":
            settings = replace(settings, precision="float32")
        with (
            tempfile.TemporaryDirectory() as cache,
            running_on(replace(settings, cache=cache)) as runtime,
        ):
            try:
                yield runtime
            except SlideError as error:
                raise PgcidlError(error.message) from None

    def _checked(self, inputs: Paths, mpp: float | None, runtime: Runtime) -> Cohort:
        warnings, space = Warnings(), self._encoder.space
        pixels = not space.identity.is_other_tools
        cohort = discover(
            inputs, None, SlideSettings(slide_mpp=mpp), warnings, prefer_pixels=pixels
        )
        warnings.stop_on_faults()
        if cohort.are_features:
            self._encoder.space_for(True, runtime)  # it refuses where pixels are needed
        elif not self._extractors:
            loaded = self._encoder.space_for(False, runtime)
            folds = range(len(self._encoder.trained))
            spaces = [
                FeatureSpace.load(self._encoder.spec(n), space.tiling, runtime) for n in folds
            ]
            self._extractors = [own.extractor for own in spaces or [loaded] if own.extractor]
        cohort = examine(cohort, space.tiling, runtime.workers, warnings)
        return within_limit(check_space(cohort, space, warnings), self._card)

    def _of_input(self, slide: SlideInput, runtime: Runtime, is_drawn: bool) -> SlideAnswer:
        if slide.error:
            raise slide.error
        thumbnail = _thumbnail(slide) if is_drawn else None
        is_fine = is_drawn and wants_fine_maps(self._card)
        if slide.tileset:
            header, bags, codes = self._encoded(slide.tileset, is_fine, runtime)
        else:
            assert slide.features
            header = slide.features.header
            bags = [slide.features.read()]
            codes = [read_cells(slide.path)] if is_fine and header.cells else []
        return self._answer(slide.slide_id, header, bags, codes, thumbnail, runtime)

    def _encoded(
        self, slide: TileSet, is_fine: bool, runtime: Runtime
    ) -> tuple[FeatureHeader, list[BagArrays], list[CellCode]]:
        """What each encoder's feature file would hold."""
        bags = []
        codes = []
        for extractor in self._extractors:
            layout = extractor.layout_for(slide) if is_fine else None
            (outcome,) = extractor.encode([slide.tiles], runtime, layout=layout)
            tiles, encoded = extractor.without_damage(slide, outcome, runtime)
            features = arrays.features_in(slide.path, encoded.features)
            bags.append(BagArrays(features, tiles.coords if tiles.placed else None, tiles.cells))
            if is_fine and encoded.cells:
                codes.append(encoded.cells)
        header = replace(self._header(len(tiles)), geometry=slide.geometry, left_out=slide.left_out)
        return header, bags, codes

    def _of_array(
        self, given: ArrayLike, coords: ArrayLike | None, mpp: float | None, runtime: Runtime
    ) -> SlideAnswer:
        identity, name = self._encoder.space_for(True, runtime).identity, Path("The array")
        features = arrays.features_in(name, _as_array(given))
        if features.shape[1] != identity.width:
            raise PgcidlError(
                f"The array has {features.shape[1]} values a tile, and the model takes "
                f"{identity.width}, from {identity.name}. Give a row of those for each tile."
            )
        points = (
            None if coords is None else arrays.points_in(name, _as_array(coords), len(features))
        )
        bag = Foreign("array", features, points, tile_um=self._card.tiling.tile_um)
        placed = place_tiles(bag, mpp)
        header = replace(self._header(len(features)), geometry=placed.geometry if placed else None)
        return self._answer("Slide", header, [BagArrays.of(bag, placed)], [], None, runtime)

    def _header(self, tiles: int) -> FeatureHeader:
        return FeatureHeader(self._card.encoder, "", self._card.tiling, None, tiles, "", "")

    def _for_all_folds(self, by_encoder: list[T]) -> dict[int, T]:
        return dict(enumerate(by_encoder * (self._card.members // len(by_encoder))))

    def _answer(
        self,
        name: str,
        header: FeatureHeader,
        bags: list[BagArrays],
        codes: list[CellCode],
        thumbnail: Image.Image | None,
        runtime: Runtime,
    ) -> SlideAnswer:
        """Predict from each encoder's bag. With their `codes`, the map is fine."""
        slides = {name: (header, self._for_all_folds(bags))}
        cells = {name: self._for_all_folds(codes)} if codes else None
        (result,) = self._predictor.predict(slides, runtime.device, cells=cells)
        return SlideAnswer(result, self._card.target, thumbnail)


def _check_mpp(mpp: float | None) -> None:
    if mpp is not None and not (isinstance(mpp, Real) and MIN_MPP <= mpp <= MAX_MPP):
        raise PgcidlError(
            f"mpp cannot be {mpp!r}. Give µm per pixel, from {MIN_MPP:g} to {MAX_MPP:g}."
        )


def _as_array(values: ArrayLike) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        return values.detach().cpu().double().numpy()
    return np.asarray(values)


def _thumbnail(slide: SlideInput) -> Image.Image | None:
    if slide.tileset and slide.tileset.geometry:
        with SlideReader(slide.path) as reader:
            return Image.fromarray(reader.thumbnail(THUMBNAIL_PX))
    if slide.features and slide.features.is_own and slide.features.header.geometry:
        return Image.open(io.BytesIO(read_thumbnail(slide.path)))
    return None
