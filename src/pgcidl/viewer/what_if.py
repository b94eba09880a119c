"""The model's answer for a slide without some of its tiles."""

import functools
import threading
from pathlib import Path

import numpy as np
import torch

from pgcidl._console import quietly
from pgcidl._errors import PgcidlError
from pgcidl._launch import worker_count
from pgcidl.compute.devices import FULL, fastest_precision
from pgcidl.compute.executors import succeeded
from pgcidl.compute.pipeline import Pipeline
from pgcidl.encoders.encoder import load_pretrained
from pgcidl.features.bags import BagArrays, BagFile, rows_at
from pgcidl.inference.predictor import LoadedBag, Predictor
from pgcidl.models.maps import Masks
from pgcidl.results.answers import Answer
from pgcidl.runs.model import ModelFolder
from pgcidl.slides.stream import Tiles
from pgcidl.viewer.catalogue import Finder, ViewedRun

_CPU = torch.device("cpu")
_LOADED_SLIDES = 2
_TOLERANCE = 0.05  # of the logits: features made on another device differ a little


class WhatIf:
    """Runs a viewed run's model again. `model` is where the user says that it is now."""

    def __init__(self, finder: Finder, model: Path | None) -> None:
        self._finder = finder
        self._model = model
        self._lock = threading.Lock()
        self._loaded = functools.lru_cache(_LOADED_SLIDES)(self._load)

    def answer(self, run: ViewedRun, slide_id: str, without: list[int]) -> Answer:
        """The answer without these rows of the slide's `tiles.csv`, counted from 0."""
        with self._lock:
            bag, rows = self._loaded(run, slide_id)
            kept = _all_tiles(bag)
            kept[0, [rows[row] for row in without]] = False
            if not kept.any():
                raise PgcidlError("No tile is left, so there is no prediction.")
            return bag.calibrator.answer(bag.logits_from(kept)[0])

    def _load(self, run: ViewedRun, slide_id: str) -> tuple[LoadedBag, range]:
        """The slide's bag, which may be its patient's, and the rows of its tiles in that."""
        model = self._open_model(run)
        slide = run.slides[slide_id]
        folds = list(run.origins.slides[slide_id].features)
        features = []
        for name in slide.bag:
            if model.card.end_to_end:
                features.append({fold: self._features(run, name, model, fold) for fold in folds})
            else:
                features.append(dict.fromkeys(folds, self._features(run, name, model, folds[0])))
        shapes = [by_fold[folds[0]].features.shape for by_fold in features]
        place = slide.bag.index(slide_id)
        start = sum(tiles for tiles, _ in shapes[:place])
        has_same_shape = shapes[place] == (slide.tiles, model.card.encoder.width)
        if has_same_shape and max(folds) < model.card.members and self._has_weights(model, run):
            bag = Predictor(model).load(features, _CPU)
            found = bag.logits_from(_all_tiles(bag))[0]
            if np.allclose(found, [*slide.answer.logits.values()], _TOLERANCE, _TOLERANCE):
                return bag, range(start, start + slide.tiles)
        raise PgcidlError(
            f"The model in {model.path} and the features of {slide_id} no longer give the "
            "stored prediction. Give the originals with --run and --slides, or predict again."
        )

    def _open_model(self, run: ViewedRun) -> ModelFolder:
        places = [self._model] if self._model else [run.folder / p for p in run.origins.model]
        if place := next((place for place in places if place.is_dir()), None):
            model = ModelFolder.open(place)
            if model.card.target.outputs == run.record.target.outputs:
                return model
        raise PgcidlError(
            f"The model is not in {places[-1]}. Start again with --run and its folder."
        )

    def _has_weights(self, model: ModelFolder, run: ViewedRun) -> bool:
        """Whether the model's files are those that `predict` read. `train` records no such list."""
        if not isinstance(run.record.digests.weights, list):
            return True
        return run.record.digests.weights == list(
            map(self._finder.cache.content_hash, model.files())
        )

    def _features(self, run: ViewedRun, slide_id: str, model: ModelFolder, fold: int) -> BagArrays:
        """Read a slide's features or, if their file is gone, encode its tiles again."""
        origin = run.origins.slides[slide_id]
        if path := self._finder.features(origin.features[fold]):
            bag = BagFile.checked(path, origin.mpp).read()
            if not run.slides[slide_id].region or bag.coords is None:
                return bag
            return bag.of_tiles(rows_at(bag.coords, run.slides.with_map(slide_id).coords))
        if model.card.encoder.is_other_tools:
            raise PgcidlError(
                f"{origin.features[fold]} is gone. Start again with --slides and its folder."
            )
        stored = run.slides.with_map(slide_id)
        path = self._finder.slide(slide_id, origin)
        tile_px = model.card.tiling.tile_px
        tiles = Tiles(path, stored.map_geometry.side_px, tile_px, True, stored.coords, stored.stain)
        encoder = load_pretrained(model.encoder.spec(fold), tile_px)
        fastest = fastest_precision(_CPU)
        precision = fastest if run.record.features.precision == fastest else FULL
        pipeline = Pipeline(encoder, [_CPU], precision, worker_count(None))
        (encoded,) = pipeline.encode([tiles], quietly)
        return BagArrays(succeeded(encoded).features, tiles.coords, tiles.cells)


def _all_tiles(bag: LoadedBag) -> Masks:
    return np.ones((1, bag.ensemble.bags[0].tiles), bool)
