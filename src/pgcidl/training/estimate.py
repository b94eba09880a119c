"""How long training will take, from a short trial."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from pgcidl._console import duration, log
from pgcidl._errors import SlideError
from pgcidl.compute.hardware import graph_bytes
from pgcidl.compute.runtime import Runtime
from pgcidl.compute.sampling import draws_for
from pgcidl.compute.worker import Worker
from pgcidl.encoders.encoder import Encoder
from pgcidl.features.loading import as_bag
from pgcidl.models.classifier import Classifier
from pgcidl.models.contract import Recipe
from pgcidl.slides.stream import Tiles
from pgcidl.targets.base import Target, Truth
from pgcidl.training.end_to_end import view_for
from pgcidl.training.head import HeadTrainer
from pgcidl.training.recipes import EndToEndRecipe, end_to_end_recipe
from pgcidl.training.run import TrainRun, needed_first

_TRIAL_TILES = 2000


@dataclass(frozen=True)
class Pace:
    """The encoder's seconds for a tile: in prediction, in the first pass, and in the second."""

    plain: float
    first: float
    second: float
    sampled: bool

    def of_epoch(self, train: Sequence[int], val: Sequence[int]) -> float:
        """The seconds that an epoch takes, from each slide's number of tiles."""
        again = sum(map(draws_for, train)) if self.sampled else sum(train)
        return self.first * sum(train) + self.second * again + self.plain * sum(val)


@dataclass(frozen=True)
class HeadCost:
    """For each tile: seconds in an epoch, seconds in prediction, and bytes kept for a step."""

    step: float
    forward: float
    graph_bytes: int


def announce_time(training: TrainRun, runtime: Runtime) -> float:
    """Estimate, announce and return the seconds that training end to end will take."""
    recipe, cohort = end_to_end_recipe(training.settings, runtime.fastest), training.cohort
    extractor, folds = training.space.extractor, training.splits.folds
    assert extractor, "training end to end has pixels, and so an encoder"
    slides = {slide.slide_id: slide.tileset for slide in cohort.usable if slide.tileset}
    try:
        largest = max(slides.values(), key=len).tiles
        pace = measure_pace(runtime.worker, extractor.encoder, largest, recipe)
    except SlideError:  # a damaged slide, which encoding is about to report
        return 0

    def sizes(slide_ids: Sequence[str]) -> list[int]:
        return [len(slides[slide_id]) for slide_id in slide_ids]

    epochs = [pace.of_epoch(sizes(fold.train), sizes(fold.val)) for fold in folds]
    once = [slides[slide.slide_id] for slide in needed_first(cohort, end_to_end=True).usable]
    tiles = sum(len(slide) for slide in once if not extractor.cached(slide))
    tiles += sum(sum(sizes(fold.test)) for fold in folds)
    total = recipe.epochs * sum(epochs) + pace.plain * tiles
    log.info(
        f"End to end with the {recipe.recipe} recipe, in {recipe.precision}. Estimated time: "
        f"{duration(total)} in all, and {duration(epochs[0])} for each of {recipe.epochs} epochs."
    )
    return total


def measure_pace(worker: Worker, encoder: Encoder, tiles: Tiles, recipe: EndToEndRecipe) -> Pace:
    encoder, view = copy.deepcopy(encoder), view_for(recipe, 0)
    encoder.train_last(recipe.encoder_stages)

    def backward(some: Tiles) -> None:
        worker.backpropagate(encoder, some, view, encoder.mean.new_ones(len(some), encoder.width))

    return Pace(
        plain=_pace(lambda some: worker.encode(encoder, some), worker, encoder, tiles),
        first=_pace(lambda some: worker.encode(encoder, some, view), worker, encoder, tiles),
        second=_pace(backward, worker, encoder, tiles, batches=1),
        sampled=recipe.second_pass == "sampled",
    )


def measure_head(
    classifier: Classifier, target: Target, truths: Sequence[Truth], recipe: Recipe, tiles: int
) -> HeadCost:
    """Time a short training on noise with these labels. It changes `classifier`."""
    task, tiles = classifier.head.task, min(tiles, _TRIAL_TILES)
    features = torch.randn(tiles, task.in_features, device=classifier.mean.device)
    bag = as_bag(features, [np.stack(np.divmod(np.arange(tiles), 32), 1)])
    labels = {str(number): truths[number % len(truths)] for number in range(max(4, len(truths)))}
    history = HeadTrainer(
        classifier, lambda _: bag, target, recipe, labels, {}, np.random.default_rng(0)
    ).fit()
    started = time.perf_counter()
    kept = graph_bytes(lambda: classifier(bag).logits.tolist())
    forward = time.perf_counter() - started
    return HeadCost(
        (history[-1].seconds or 0) / len(labels) / tiles, forward / tiles, kept // tiles
    )


def _pace(
    job: Callable[[Tiles], object], worker: Worker, encoder: Encoder, tiles: Tiles, batches: int = 2
) -> float:
    job(tiles[: worker.processes])  # a first call loads kernels and fits the chunk
    trial, started = tiles[: batches * encoder.batch_size * worker.processes], time.perf_counter()
    job(trial)
    if encoder.device.type == "cuda":
        torch.cuda.synchronize(encoder.device)
    return (time.perf_counter() - started) / len(trial)
