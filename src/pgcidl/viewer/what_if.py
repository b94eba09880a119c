"""The model's answer for a slide without some of its tiles."""

import functools
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from pgcidl._console import quietly
from pgcidl._errors import PgcidlError
from pgcidl.compute.pipeline import Pipeline
from pgcidl.compute.precision import FULL, fastest_precision
from pgcidl.encoders.encoder import load_pretrained
from pgcidl.evaluation.calibration import Calibration
from pgcidl.features.bags import BagArrays, BagFile
from pgcidl.models.classifier import Classifier
from pgcidl.models.contract import Bag
from pgcidl.models.ensemble import Values, logits_of_part
from pgcidl.reporting.layout import slide_folder
from pgcidl.reporting.slide_map import read_slide, read_slide_map
from pgcidl.slides.stream import Tiles
from pgcidl.training.feeds import on_device
from pgcidl.training.model_folder import ModelFolder
from pgcidl.viewer.catalogue import ViewedRun
from pgcidl.viewer.finding import Finder
from pgcidl.workflows._arguments import worker_count
from pgcidl.workflows._encoder_choice import frozen_spec
from pgcidl.workflows._runtime import succeeded

_LOADED_SLIDES = 2
_TOLERANCE = 0.05  # of the logits: features made on another device differ a little


@dataclass(frozen=True)
class _Loaded:
    """`rows` are the slide's own tiles in its bag, which may be its patient's."""

    classifiers: list[Classifier]
    bags: list[Bag]
    calibration: Calibration
    rows: range

    def logits(self, without: list[int]) -> Values:
        kept = np.ones(len(self.bags[0].features), bool)
        kept[[self.rows[row] for row in without]] = False
        if not kept.any():
            raise PgcidlError("No tile is left, so there is no prediction.")
        return logits_of_part(self.classifiers, self.bags, kept) + self.calibration.shift


class WhatIf:
    """`model` is where the user says that the model is now."""

    def __init__(self, finder: Finder, model: Path | None) -> None:
        self._finder, self._model, self._lock = finder, model, threading.Lock()
        self._loaded = functools.lru_cache(_LOADED_SLIDES)(self._load)

    def probabilities(self, run: ViewedRun, slide_id: str, without: list[int]) -> dict[str, float]:
        """`without` has rows of the slide's `tiles.csv`, from 0."""
        with self._lock:
            loaded = self._loaded(run, slide_id)
            chances = loaded.calibration.probabilities(loaded.logits(without))
        return dict(zip(run.record.classes, chances.tolist(), strict=True))

    def _load(self, run: ViewedRun, slide_id: str) -> _Loaded:
        model, slide = self._open_model(run), read_slide(slide_folder(run.folder, slide_id))
        members = list(run.origins.slides[slide_id].features)
        bags: list[Bag] = []
        for member in members:
            if model.card.end_to_end or not bags:
                parts = [self._features(run, name, model, member) for name in slide.bag]
                bag = on_device(parts, torch.device("cpu"))
            bags.append(bag)
        starts, own = np.cumsum([0, *(len(p.features) for p in parts)]), slide.bag.index(slide_id)
        classifiers = [model.classifier(member) for member in members]
        loaded = _Loaded(
            classifiers, bags, model.calibration(members), range(*starts[own : own + 2])
        )
        stored = list(slide.logits.values())
        fits = bag.features.shape[1] == model.card.encoder.width and len(loaded.rows) == slide.tiles
        if not fits or not np.allclose(loaded.logits([]), stored, _TOLERANCE, _TOLERANCE):
            raise PgcidlError(
                f"The model in {model.path} and the features of {slide_id} no longer give the "
                "stored prediction. Give the originals with --run and --slides, or predict again."
            )
        return loaded

    def _open_model(self, run: ViewedRun) -> ModelFolder:
        places = [self._model] if self._model else [run.folder / p for p in run.origins.model]
        if place := next((place for place in places if place.is_dir()), None):
            model = ModelFolder.open(place)
            if model.card.classes == run.record.classes:
                return model
        raise PgcidlError(
            f"The model is not in {places[-1]}. Start again with --run and its folder."
        )

    def _features(
        self, run: ViewedRun, slide_id: str, model: ModelFolder, member: int
    ) -> BagArrays:
        """Made again from the slide if their file is gone, as after pruning the cache."""
        origin, card = run.origins.slides[slide_id], model.card
        if path := self._finder.features(origin.features[member]):
            return BagFile.checked(path, origin.mpp).read()
        if card.encoder.is_other_tools:
            raise PgcidlError(
                f"{origin.features[member]} is gone. Start again with --slides and its folder."
            )
        stored, tile_px = read_slide_map(slide_folder(run.folder, slide_id)), card.tiling.tile_px
        slide, side_px = self._finder.slide(slide_id, origin), stored.geometry.side_px
        tiles = Tiles(slide, side_px, tile_px, True, stored.coords, stored.slide.stain)
        if card.end_to_end:
            encoder = model.trained_encoder(member)
        else:
            encoder = load_pretrained(frozen_spec(model), tile_px)
        cpu = torch.device("cpu")
        alike = run.record.feature_precision == fastest_precision(cpu)
        pipeline = Pipeline(
            encoder, [cpu], fastest_precision(cpu) if alike else FULL, worker_count(None)
        )
        (features,) = pipeline.encode([tiles], quietly)
        return BagArrays(succeeded(features), tiles.coords, tiles.cells)
