"""What a run will cost: the plan of `train --dry-run`, and the time of training end to end."""

import copy
import dataclasses
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from pgcidl._console import duration, log
from pgcidl._errors import SlideError
from pgcidl._names import counted
from pgcidl.compute.devices import activation_budget
from pgcidl.compute.executors import Workload
from pgcidl.compute.runtime import Runtime
from pgcidl.compute.two_pass import draws_for, graph_bytes
from pgcidl.dataset.cohort import SlideInput
from pgcidl.dataset.folds import Fold
from pgcidl.features.extractor import Extractor
from pgcidl.features.loading import as_bag
from pgcidl.models.classifier import Classifier
from pgcidl.models.maps import REMOVED
from pgcidl.slides.stream import Tiles
from pgcidl.slides.tileset import TileSet
from pgcidl.training.head import HeadTrainer
from pgcidl.training.recipes import TILES_OF_A_SLIDE, end_to_end_recipe
from pgcidl.training.run import TrainRun, needed_first

# Rough figures for the parts that are not worth a trial.
_RECORD_SECONDS = 0.02
_PICTURE_SECONDS = 0.08
_REPORT_SECONDS = 3
_READ_BYTES_A_SECOND = 5e8
_PICTURE_BYTES = 1_100_000
_THUMBNAIL_BYTES = 100_000
_ROW_BYTES = 90
_TRIAL_TILES = 64  # for each thread of the encoder
_TRIAL_BAG = 2000  # tiles, for the head
_TRIAL_COHORT = 40_000  # tiles in all, for a head whose steps grow with the cohort
_OTHER_READS = 2  # of each bag in each fold, for validation and the like
_SHARED_READS = 7  # of each bag, where the folds share their passes
_WITH_CELLS = 2  # times the size of a feature file without them
_COPIES = 4  # of a bag's features, and of the weights with their gradients and optimiser


class _TileCost(NamedTuple):
    """What one tile costs the slide model."""

    epoch_seconds: float
    prediction_seconds: float
    graph_bytes: int


def dry_run(training: TrainRun, runtime: Runtime) -> dict[str, Any]:
    """The splits, and what the run would cost. It writes nothing to `--out`."""
    cohort = training.cohort
    splits = training.splits

    def describe(slide_ids: tuple[str, ...]) -> dict[str, Any]:
        rows = [cohort.by_id[slide_id].row for slide_id in slide_ids]
        return {
            "slides": list(slide_ids),
            "patients": len({row.patient for row in rows}),
            "classes": splits.target.labels.count([row.label for row in rows]),
            "sites": sorted({row.site for row in rows} - {""}),
        }

    def describe_fold(fold: Fold) -> dict[str, Any]:
        parts = {part: describe(getattr(fold, part)) for part in ("train", "val", "test")}
        return {"name": fold.name, **parts}

    return {
        "splits": [describe_fold(fold) for fold in splits.folds],
        "slides": len(cohort.usable),
        "tiles": sum(slide.facts.tiles for slide in cohort.usable),
        **_costs(training, runtime),
    }


def _costs(training: TrainRun, runtime: Runtime) -> dict[str, int]:
    settings = training.settings
    cohort = training.cohort
    folds = training.splits.folds
    recipe = training.recipe
    tiles = {slide.slide_id: slide.facts.tiles for slide in cohort.usable}
    bags = cohort.bag_sizes(settings.split.level)
    tile_bytes = 4 * training.space.identity.width
    classifier = training.card(runtime.cache).untrained_classifier().to(runtime.device)
    cost = _try_head(training, classifier, sum(bags) // len(bags))
    processes = runtime.local_executor(Workload(len(folds), max(bags))).at_once

    all_bytes = sum(bags) * tile_bytes
    in_memory = min(all_bytes, round(runtime.memory.bytes_for_bags))
    read = 0.0  # seconds a tile
    if all_bytes >= psutil.virtual_memory().available:  # so the system cannot cache the files
        read = (1 - in_memory / all_bytes) * tile_bytes / _READ_BYTES_A_SECOND
    fitted = sum(tiles[slide_id] for fold in folds for slide_id in fold.train + fold.val)
    if folds[0].val_is_borrowed and not training.cross_validates:
        fitted *= 2  # for the refit
    seconds: float = _REPORT_SECONDS
    if recipe:
        fitting = fitted * (recipe.epochs * (cost.epoch_seconds + read) + _OTHER_READS * read)
    else:  # it learns from a sample of each bag, so a larger one costs little more than the trial's
        fitting = fitted * cost.epoch_seconds * min(1, _TRIAL_BAG * len(bags) / sum(bags))
        seconds += _SHARED_READS * sum(bags) * read

    tested = [slide_id for fold in folds for slide_id in fold.test]
    tested_tiles = sum(tiles[slide_id] for slide_id in tested)
    predicting = tested_tiles * cost.prediction_seconds
    if settings.maps != "none" and not classifier.head.traits.scores_tiles_alone:
        predicting *= 3 * (1 - REMOVED).sum()  # it runs again with tiles removed
    predicting += len(tested) * _RECORD_SECONDS
    weights = 4 * sum(tensor.numel() for tensor in classifier.state_dict().values())
    run_bytes = len(folds) * weights
    if settings.maps == "all":
        drawn = sum(_has_map(cohort.by_id[slide_id]) for slide_id in set(tested))
        predicting += drawn * _PICTURE_SECONDS
        run_bytes += drawn * _PICTURE_BYTES + tested_tiles * _ROW_BYTES
    seconds += (fitting + predicting) / min(processes, runtime.workers)

    step_tiles = max(bags) * max(recipe.slides_per_step if recipe else 1, 2)
    step_bytes = step_tiles * (cost.graph_bytes + _COPIES * tile_bytes)
    memory = processes * (step_bytes + _COPIES * weights)
    memory += max(0, in_memory - runtime.memory.used_bytes)
    if training.fitting_bytes:
        at_once = min(len(folds), runtime.memory.room_for(training.fitting_bytes))
        memory += at_once * training.fitting_bytes

    new = []
    if extractor := training.space.extractor:
        tilesets = [slide.tileset for slide in cohort.usable if slide.tileset]
        new = [tileset for tileset in tilesets if not extractor.cached(tileset)]
        if settings.fit.end_to_end:
            seconds += announce_time(training, runtime)
            encoder = 4 * sum(parameter.numel() for parameter in extractor.encoder.parameters())
            memory += (2 + _COPIES) * encoder + activation_budget(runtime.device)
            run_bytes += (len(folds) + 2 * _COPIES) * encoder  # with two checkpoints
        elif new:
            seconds += _encoding_seconds(extractor, new, runtime)
    cached = tile_bytes * (_WITH_CELLS if settings.tiles.fine else 1)
    return {
        "seconds": round(seconds),
        "memory_bytes": psutil.Process().memory_info().rss + memory,
        "cache_bytes": sum(len(slide) * cached + _THUMBNAIL_BYTES for slide in new),
        "run_bytes": run_bytes,
    }


def _has_map(slide: SlideInput) -> bool:
    return bool(slide.tileset or (slide.features and slide.features.header.geometry))


def _try_head(training: TrainRun, classifier: Classifier, tiles: int) -> _TileCost:
    """Train on noise, in bags of about this many tiles."""
    target = training.splits.target
    fold = training.splits.folds[0]
    tiles = min(tiles, _TRIAL_BAG)
    features = torch.randn(tiles, training.space.identity.width, device=classifier.mean.device)
    bag = as_bag(features, [np.stack(np.divmod(np.arange(tiles), 32), 1)])
    truths = [*dict.fromkeys(training.splits.for_loss(fold).truths.values())]
    count = max(4, len(target.outputs))
    recipe = training.recipe and dataclasses.replace(training.recipe, epochs=2)
    if recipe is None or recipe.joins_small_bags:
        count = max(count, min(len(fold.train), _TRIAL_COHORT // tiles))
    labels = {str(n): truths[n % len(truths)] for n in range(count)}
    rng = np.random.default_rng(0)
    epoch = HeadTrainer(classifier, lambda _: bag, target, recipe, labels, {}, rng).fit()[-1]
    started = time.perf_counter()
    kept = graph_bytes(lambda: classifier(bag).logits.tolist())
    forward = time.perf_counter() - started
    return _TileCost((epoch.seconds or 0) / count / tiles, forward / tiles, kept // tiles)


def _encoding_seconds(extractor: Extractor, slides: list[TileSet], runtime: Runtime) -> float:
    tiles = max(slides, key=len).tiles[:_TRIAL_TILES]
    for trial in ([tiles[:1]], [tiles] * runtime.workers):  # the first loads kernels
        started = time.perf_counter()
        list(extractor.encode(trial, runtime))
    return (time.perf_counter() - started) * sum(map(len, slides)) / (len(tiles) * len(trial))


def announce_time(training: TrainRun, runtime: Runtime) -> float:
    """Estimate, announce and return the seconds that training end to end will take."""
    recipe = end_to_end_recipe(training.settings, runtime.fastest)
    cohort = training.cohort
    folds = training.splits.folds
    extractor = training.space.extractor
    assert extractor, "training end to end has pixels, and so an encoder"
    slides = {slide.slide_id: slide.tileset for slide in cohort.usable if slide.tileset}
    encoder = copy.deepcopy(extractor.encoder)
    recipe.unfreeze(encoder)
    worker = runtime.worker
    view = recipe.view(0)

    def backward(some: Tiles) -> None:
        worker.backpropagate(encoder, some, view, encoder.mean.new_ones(len(some), encoder.width))

    pace = partial(worker.seconds_a_tile, encoder, max(slides.values(), key=len).tiles)
    try:
        plain = pace(lambda some: worker.encode(encoder, some), batches=2)
        first_pass = pace(lambda some: worker.encode(encoder, some, view), batches=2)
        second_pass = pace(backward, batches=1)
    except SlideError:  # a damaged slide, which encoding is about to report
        return 0

    def sizes(slide_ids: Sequence[str]) -> list[int]:
        return [len(slides[slide_id]) for slide_id in slide_ids]

    def seconds_for(fold: Fold) -> float:
        train = sizes(fold.train)
        validation = plain * sum(sizes(fold.val))
        if recipe.starts_warm:
            tiles = recipe.steps_for(len(train)) * recipe.slides_per_step * TILES_OF_A_SLIDE
            marked = tiles if training.settings.outlines else 0
            # The frozen encoder reads each drawn tile too.
            return (2 * tiles + marked) * first_pass + (tiles + marked) * second_pass + validation
        again = map(draws_for, train) if recipe.second_pass == "sampled" else train
        epoch = first_pass * sum(train) + second_pass * sum(again) + validation
        return (recipe.epochs or 1) * epoch

    once = [slides[slide.slide_id] for slide in needed_first(cohort, end_to_end=True).usable]
    tiles = sum(len(slide) for slide in once if not extractor.cached(slide))
    tiles += sum(sum(sizes(fold.test)) for fold in folds)
    total = sum(map(seconds_for, folds)) + plain * tiles
    length = counted(recipe.steps, "step") if recipe.steps else counted(recipe.epochs or 1, "epoch")
    each = f" for each of {len(folds)} folds" if len(folds) > 1 else ""
    log.info(
        f"End to end with the {recipe.recipe} recipe, in {recipe.precision}: {length}{each}. "
        f"Estimated time: {duration(total)}."
    )
    return total
