"""`train --dry-run`: the splits, and what the run would cost. It writes nothing to `--out`."""

import dataclasses
import time
from typing import Any

import numpy as np
import psutil
import torch

from pgcidl._options import as_path
from pgcidl.compute.hardware import activation_budget, graph_bytes
from pgcidl.compute.runtime import Runtime
from pgcidl.dataset.cohort import SlideInput
from pgcidl.features.extractor import Extractor
from pgcidl.features.loading import as_bag
from pgcidl.models.classifier import Classifier
from pgcidl.models.maps import REMOVED
from pgcidl.runs.result import Result
from pgcidl.slides.tileset import TileSet
from pgcidl.training.estimate import announce_time
from pgcidl.training.head import HeadTrainer
from pgcidl.training.run import TrainRun

# Rough figures for the parts that are not worth a trial.
_RECORD_SECONDS, _PICTURE_SECONDS, _REPORT_SECONDS = 0.02, 0.08, 3
_READ_BYTES_A_SECOND = 5e8
_PICTURE_BYTES, _THUMBNAIL_BYTES, _ROW_BYTES = 1_100_000, 100_000, 90
_TRIAL_TILES, _TRIAL_BAG = 64, 2000  # for each thread of the encoder, and for the head
_TRIAL_COHORT = 40_000  # tiles in all, for a head whose steps grow with the cohort
_OTHER_READS = 2  # of each bag in each fold, for validation and the like
_SHARED_READS = 7  # of each bag, where the folds share their passes
_WITH_CELLS = 2  # times the size of a feature file without them
_COPIES = 4  # of a bag's features, and of the weights with their gradients and optimiser


def dry_run(training: TrainRun, runtime: Runtime) -> Result:
    cohort, splits = training.cohort, training.splits

    def describe(slide_ids: tuple[str, ...]) -> dict[str, Any]:
        rows = [cohort.by_id[slide_id].row for slide_id in slide_ids]
        return {
            "slides": list(slide_ids),
            "patients": len({row.patient for row in rows}),
            "classes": splits.target.count([row.label for row in rows]),
            "sites": sorted({row.site for row in rows} - {""}),
        }

    plan = {
        "splits": [
            {"name": fold.name, **{s: describe(getattr(fold, s)) for s in ("train", "val", "test")}}
            for fold in splits.folds
        ],
        "slides": len(cohort.usable),
        "tiles": sum(slide.facts.tiles for slide in cohort.usable),
        **_costs(training, runtime),
    }
    return Result(out=as_path(training.settings.out), plan=plan, failed=cohort.failures)


def _costs(training: TrainRun, runtime: Runtime) -> dict[str, int]:
    settings, cohort, splits = training.settings, training.cohort, training.splits
    extractor, recipe, folds = training.space.extractor, training.recipe, splits.folds
    tiles = {slide.slide_id: slide.facts.tiles for slide in cohort.usable}
    bags = cohort.bag_sizes(settings.level)
    tile_bytes = 4 * training.space.identity.width
    classifier = training.card(runtime.cache).untrained_classifier().to(runtime.device)
    step, forward, kept = _try_head(training, classifier, sum(bags) // len(bags))

    refits = not training.cross_validates and folds[0].val_is_borrowed
    fitted = sum(tiles[s] for f in folds for s in f.train + f.val) * (2 if refits else 1)
    tested = [slide_id for fold in folds for slide_id in fold.test]
    tested_tiles = sum(tiles[slide_id] for slide_id in tested)
    drawn = sum(_has_map(cohort.by_id[name]) for name in set(tested)) * (settings.maps == "all")
    all_bytes = sum(bags) * tile_bytes
    in_memory = min(all_bytes, round(runtime.memory.bytes_for_bags))
    is_cached = all_bytes < psutil.virtual_memory().available  # by the system
    read = 0 if is_cached else (1 - in_memory / all_bytes) * tile_bytes / _READ_BYTES_A_SECOND
    processes = max(1, runtime.processes_for(len(folds), max(bags)))
    reading = 0.0
    if recipe:
        fitting = fitted * (recipe.epochs * (step + read) + _OTHER_READS * read)
    else:  # it learns from a sample of each bag, so a larger one costs little more than the trial's
        fitting = fitted * step * min(1, _TRIAL_BAG * len(bags) / sum(bags))
        reading = _SHARED_READS * sum(bags) * read
    runs_again = settings.maps != "none" and not classifier.head.traits.scores_tiles_alone
    predicting = tested_tiles * forward * (3 * (1 - REMOVED).sum() if runs_again else 1)
    predicting += len(tested) * _RECORD_SECONDS + drawn * _PICTURE_SECONDS
    seconds = (fitting + predicting) / min(processes, runtime.workers) + reading + _REPORT_SECONDS

    weights = 4 * sum(tensor.numel() for tensor in classifier.state_dict().values())
    largest = max(bags) * max(recipe.slides_per_step if recipe else 1, 2)
    memory = processes * (largest * (kept + _COPIES * tile_bytes) + _COPIES * weights)
    memory += max(0, in_memory - runtime.memory.used_bytes)
    if training.fitting_bytes:
        at_once = min(len(folds), runtime.memory.room_for(training.fitting_bytes))
        memory += at_once * training.fitting_bytes
    run = (
        len(folds) * weights
        + drawn * _PICTURE_BYTES
        + (settings.maps == "all") * tested_tiles * _ROW_BYTES
    )
    tilesets = (slide.tileset for slide in cohort.usable)
    new = [own for own in tilesets if own and extractor and not extractor.cached(own)]
    if settings.end_to_end and extractor:
        seconds += announce_time(training, runtime)
        encoder = 4 * sum(parameter.numel() for parameter in extractor.encoder.parameters())
        memory += (2 + _COPIES) * encoder + activation_budget(runtime.device)
        run += (len(folds) + 2 * _COPIES) * encoder  # with two checkpoints
    elif new and extractor:
        seconds += _seconds_a_tile(extractor, new, runtime) * sum(map(len, new))
    cached = tile_bytes * (_WITH_CELLS if settings.fine else 1)
    return {
        "seconds": round(seconds),
        "memory_bytes": psutil.Process().memory_info().rss + memory,
        "cache_bytes": sum(len(slide) * cached + _THUMBNAIL_BYTES for slide in new),
        "run_bytes": run,
    }


def _has_map(slide: SlideInput) -> bool:
    return bool(slide.tileset or (slide.features and slide.features.header.geometry))


def _try_head(training: TrainRun, classifier: Classifier, tiles: int) -> tuple[float, float, int]:
    """Train on noise. For each tile: seconds in an epoch, in prediction, and bytes in a step."""
    target, tiles = training.splits.target, min(tiles, _TRIAL_BAG)
    features = torch.randn(tiles, training.space.identity.width, device=classifier.mean.device)
    bag = as_bag(features, [np.stack(np.divmod(np.arange(tiles), 32), 1)])
    truths = [*dict.fromkeys(training.splits.for_loss(training.splits.folds[0]).truths.values())]
    count = max(4, len(target.outputs))
    recipe = training.recipe and dataclasses.replace(training.recipe, epochs=2)
    if recipe is None or recipe.joins_small_bags:
        count = max(count, min(len(training.splits.folds[0].train), _TRIAL_COHORT // tiles))
    labels = {str(n): truths[n % len(truths)] for n in range(count)}
    rng = np.random.default_rng(0)
    epoch = HeadTrainer(classifier, lambda _: bag, target, recipe, labels, {}, rng).fit()[-1]
    started = time.perf_counter()
    kept = graph_bytes(lambda: classifier(bag).logits.tolist())
    forward = time.perf_counter() - started
    return (epoch.seconds or 0) / len(labels) / tiles, forward / tiles, kept // tiles


def _seconds_a_tile(extractor: Extractor, slides: list[TileSet], runtime: Runtime) -> float:
    tiles = max(slides, key=len).tiles[:_TRIAL_TILES]
    for trial in ([tiles[:1]], [tiles] * runtime.workers):  # the first loads kernels
        started = time.perf_counter()
        list(extractor.encode(trial, runtime))
    return (time.perf_counter() - started) / len(tiles) / len(trial)
