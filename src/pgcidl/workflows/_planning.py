"""`train --dry-run`: the splits, and what the run would cost. It writes nothing to `--out`."""

import dataclasses
import time
from typing import Any

import psutil

from pgcidl._console import Warnings
from pgcidl.compute.hardware import activation_budget
from pgcidl.dataset.classes import count_by_class
from pgcidl.features.extractor import Extractor
from pgcidl.models.faithfulness import REMOVED
from pgcidl.slides.tileset import TileSet
from pgcidl.training.estimate import measure_head
from pgcidl.workflows import _tuning
from pgcidl.workflows._cases import usable
from pgcidl.workflows._runtime import Runtime
from pgcidl.workflows._study import Study, bags_of
from pgcidl.workflows._training import Training

# Rough figures for the parts that are not worth a trial.
_PICTURE_SECONDS, _REPORT_SECONDS, _READ_BYTES_A_SECOND = 0.4, 3, 5e8
_PICTURE_BYTES, _THUMBNAIL_BYTES, _ROW_BYTES = 1_100_000, 100_000, 90
_TRIAL_TILES = 64  # for each thread
_OTHER_READS = 6  # of each bag: for standardising, statistics, validation and the like
_COPIES = 4  # of a bag's features, and of the weights with their gradients and optimiser


def plan_of(training: Training, runtime: Runtime, warnings: Warnings) -> dict[str, Any]:
    study, cases = training.checked_study(runtime, warnings), usable(training.cases)
    by_id = {case.slide_id: case for case in cases}

    def describe(slide_ids: list[str]) -> dict[str, Any]:
        rows = [by_id[slide_id].row for slide_id in slide_ids]
        return {
            "slides": slide_ids,
            "patients": len({row.patient for row in rows}),
            "classes": count_by_class([row.label for row in rows], study.classes),
            "sites": sorted({row.site for row in rows} - {""}),
        }

    return {
        "splits": [
            {"name": fold.name, **{s: describe(getattr(fold, s)) for s in ("train", "val", "test")}}
            for fold in study.folds
        ],
        "slides": len(cases),
        "tiles": sum(case.facts.tiles for case in cases),
        **_costs(training, study, runtime),
    }


def _costs(training: Training, study: Study, runtime: Runtime) -> dict[str, int]:
    source, tuning, cases = training.source, training.choice.tuning, usable(training.cases)
    tiles = {case.slide_id: case.facts.tiles for case in cases}
    bags = [
        sum(case.facts.tiles for case in bag) for bag in bags_of(cases, training.protocol.level)
    ]
    recipe, tile_bytes = training.recipe(), 4 * source.identity.width
    classifier = training.card(study, runtime).untrained_classifier().to(runtime.device)
    head = measure_head(classifier, dataclasses.replace(recipe, epochs=2), sum(bags) // len(bags))

    fitted = sum(tiles[s] for f in study.folds for s in (f.train + f.val) * (1 + f.val_is_borrowed))
    tested = [slide_id for fold in study.folds for slide_id in fold.test]
    tested_tiles = sum(tiles[slide_id] for slide_id in tested)
    drawn = len(set(tested)) if training.protocol.maps == "all" else 0
    read = tile_bytes / _READ_BYTES_A_SECOND
    seconds = fitted * (recipe.epochs * (head.step + read) + _OTHER_READS * read)
    seconds += tested_tiles * head.forward * 3 * (1 - REMOVED).sum()
    seconds += drawn * _PICTURE_SECONDS + _REPORT_SECONDS

    weights = 4 * sum(tensor.numel() for tensor in classifier.state_dict().values())
    largest = max(bags) * max(recipe.slides_per_step, 2)
    memory = largest * (head.graph_bytes + _COPIES * tile_bytes) + _COPIES * weights
    run = (
        len(study.folds) * weights
        + drawn * _PICTURE_BYTES
        + bool(drawn) * tested_tiles * _ROW_BYTES
    )
    new = [
        c.tiled
        for c in cases
        if c.tiled and source.extractor and not source.extractor.cached(c.tiled)
    ]
    if tuning and source.encoder:
        tuning = _tuning.on_device(tuning, runtime)
        seconds += _tuning.announce_time(study, cases, source.encoder, tuning, runtime)
        encoder = 4 * sum(parameter.numel() for parameter in source.encoder.parameters())
        memory += (2 + _COPIES) * encoder + activation_budget(runtime.device)
        run += (len(study.folds) + 2 * _COPIES) * encoder  # with two checkpoints
    elif new and source.extractor:
        seconds += _seconds_a_tile(source.extractor, new, runtime) * sum(map(len, new))
    return {
        "seconds": round(seconds),
        "memory_bytes": psutil.Process().memory_info().rss + memory,
        "cache_bytes": sum(len(slide) * tile_bytes + _THUMBNAIL_BYTES for slide in new),
        "run_bytes": run,
    }


def _seconds_a_tile(extractor: Extractor, slides: list[TileSet], runtime: Runtime) -> float:
    tiles = max(slides, key=len).tiles[:_TRIAL_TILES]
    for trial in ([tiles[:1]], [tiles] * runtime.workers):  # the first loads kernels
        started = time.perf_counter()
        list(extractor.encode(trial, runtime.worker, runtime.devices))
    return (time.perf_counter() - started) / len(tiles) / len(trial)
