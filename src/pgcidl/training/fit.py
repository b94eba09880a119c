"""From a split cohort to a stored model."""

import shutil
from dataclasses import replace

from pgcidl._console import Warnings
from pgcidl._options import as_list
from pgcidl.compute.runtime import Runtime
from pgcidl.dataset.check import encode
from pgcidl.dataset.cohort import Cohort
from pgcidl.dataset.splits import split
from pgcidl.encoders.spec import is_users_own
from pgcidl.runs.folder import Run
from pgcidl.runs.layout import MODEL_FOLDER
from pgcidl.runs.model import ModelFolder
from pgcidl.training.end_to_end_folds import CHECKPOINTS, EndToEndFoldRunner, warn_of_outcome
from pgcidl.training.estimate import announce_time
from pgcidl.training.folds import FoldRunner
from pgcidl.training.outlines import read_marked_tiles, read_outlines
from pgcidl.training.recipes import end_to_end_recipe
from pgcidl.training.run import TrainRun, needed_first
from pgcidl.training.schedule import fit_folds


def fit(
    training: TrainRun, run: Run, runtime: Runtime, warnings: Warnings
) -> tuple[ModelFolder, Cohort]:
    """Encode the slides and train every fold. Return the stored model and the encoded cohort."""
    runner = prepare(training, run, runtime, warnings)
    fit_folds(runner, run, runtime)
    if training.settings.end_to_end:
        shutil.rmtree(run.folder / CHECKPOINTS, ignore_errors=True)
        warn_of_outcome(run.history, warnings)
    return runner.model, runner.training.cohort


def prepare(training: TrainRun, run: Run, runtime: Runtime, warnings: Warnings) -> FoldRunner:
    """Encode the slides, and note in the run what is about to be trained."""
    settings, extractor = training.settings, training.space.extractor
    if settings.end_to_end and not runtime.cluster:  # the trial would time only this machine
        announce_time(training, runtime)
    encoded = encode(needed_first(training.cohort, settings.end_to_end), extractor, runtime)
    cohort = training.cohort.updated(encoded.slides)
    # Split again, without any slide that failed in encoding.
    training = replace(training, cohort=cohort, splits=split(cohort, settings, warnings))
    run.target, run.warnings = training.splits.target, warnings
    run.ignored_sites, run.columns = training.ignored_sites, training.columns
    run.has_given_splits, run.divided_patients = bool(settings.splits), training.splits.divided
    run.label_column = ", ".join(as_list(settings.time_column or settings.label_column))
    run.cross_validates = training.cross_validates and not settings.end_to_end
    run.optimiser = _optimiser_text(training)
    model = ModelFolder(run.folder / MODEL_FOLDER, training.card(runtime.cache))
    outlines = read_outlines(training, runtime) if settings.outlines else {}
    run.outlined_slides = len(outlines)
    if settings.end_to_end and extractor:
        recipe = end_to_end_recipe(settings, runtime.fastest)
        run.precision = recipe.precision
        return EndToEndFoldRunner(
            training,
            model,
            outlines,
            pretrained=extractor.encoder,
            recipe=recipe,
            marked=read_marked_tiles(training, extractor.encoder) if outlines else {},
        )
    if extractor and is_users_own(extractor.identity.name):
        model.save_encoder(None, extractor.encoder)
    space = replace(training.space, extractor=None)  # a cluster need not be sent the encoder
    return FoldRunner(replace(training, space=space), model, outlines)


def _optimiser_text(training: TrainRun) -> str:
    recipe = training.recipe
    if recipe is None:
        return "L-BFGS"
    return f"{recipe.optimiser_name}, at a learning rate that started from {recipe.learning_rate:g}"
