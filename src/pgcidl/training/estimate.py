"""How long training end to end will take, from a short trial."""

import copy
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

from pgcidl._console import duration, log
from pgcidl._errors import SlideError
from pgcidl._names import counted
from pgcidl.compute.runtime import Runtime
from pgcidl.compute.sampling import draws_for
from pgcidl.compute.worker import Worker
from pgcidl.dataset.folds import Fold
from pgcidl.encoders.encoder import Encoder
from pgcidl.slides.stream import Tiles
from pgcidl.training.recipes import TILES_OF_A_SLIDE, end_to_end_recipe
from pgcidl.training.run import TrainRun, needed_first


def announce_time(training: TrainRun, runtime: Runtime) -> float:
    """Estimate, announce and return the seconds that training end to end will take."""
    recipe, cohort = end_to_end_recipe(training.settings, runtime.fastest), training.cohort
    extractor, folds = training.space.extractor, training.splits.folds
    assert extractor, "training end to end has pixels, and so an encoder"
    slides = {slide.slide_id: slide.tileset for slide in cohort.usable if slide.tileset}
    encoder = copy.deepcopy(extractor.encoder)
    recipe.unfreeze(encoder)
    worker = runtime.worker
    view = recipe.view(0)

    def backward(some: Tiles) -> None:
        worker.backpropagate(encoder, some, view, encoder.mean.new_ones(len(some), encoder.width))

    pace = partial(_seconds_a_tile, worker, encoder, max(slides.values(), key=len).tiles)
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


def _seconds_a_tile(
    worker: Worker, encoder: Encoder, tiles: Tiles, job: Callable[[Tiles], object], batches: int
) -> float:
    job(tiles[: worker.processes])  # a first call loads kernels and fits the chunk
    trial, started = tiles[: batches * encoder.batch_size * worker.processes], time.perf_counter()
    job(trial)
    if encoder.device.type == "cuda":
        torch.cuda.synchronize(encoder.device)
    return (time.perf_counter() - started) / len(trial)
