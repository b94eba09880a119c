"""Predicting a cohort into a run's folder, for `train` and `predict` alike."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from functools import partial

from pgcidl._console import Advance, Warnings, progress
from pgcidl._errors import SlideError, out_of_memory
from pgcidl._names import some_of
from pgcidl.compute.devices import is_out_of_memory
from pgcidl.compute.runtime import Runtime
from pgcidl.dataset.check import encode
from pgcidl.dataset.cohort import Cohort, SlideInput
from pgcidl.features.bags import BagFile, precision_of
from pgcidl.features.extractor import Extractor
from pgcidl.features.file import read_cells
from pgcidl.features.space import FeatureSpace, StoredEncoder
from pgcidl.inference.covariates import predict_with_covariates
from pgcidl.inference.fine import wants_fine_maps, within_cell_limit
from pgcidl.inference.predictor import Predictor
from pgcidl.models.abilities import Spatial
from pgcidl.reporting.slide_files import pixels_of, write_slide
from pgcidl.runs.folder import Run
from pgcidl.runs.layout import SLIDE_FILE, slide_folder
from pgcidl.runs.origins import SlideOrigin, write_origins

Files = dict[int, BagFile]  # a slide's feature file for each fold that predicts it
PendingBag = Sequence[tuple[SlideInput, Files]]


def predict_cohort(
    run: Run,
    predictor: Predictor,
    encoder: StoredEncoder,
    frozen: Extractor | None,
    cohort: Cohort,
    slides_by_fold: Sequence[Collection[str]],
    runtime: Runtime,
    warnings: Warnings,
) -> Cohort:
    """Write the folder of each slide that some fold is given, and return the cohort with failures.

    A slide that is given to several folds gets their joint answer. `frozen` encodes the slides
    unless the encoder was trained.
    """
    wants_cells = wants_fine_maps(predictor.model.card, bool(run.settings.get("fine")))
    cohort, files = _feature_files(cohort, slides_by_fold, encoder, frozen, wants_cells, runtime)
    run.has_fine_maps = wants_cells and _have_cells(files, warnings)
    level, maps = predictor.model.card.level, run.settings["maps"]
    bags = cohort.only(files).bags(level)
    joined = dict.fromkeys(tuple(files[bag[0].slide_id]) for bag in bags)
    shortfalls = (predictor.calibration(folds).shortfalls() for folds in joined)
    for shortfall in max(shortfalls, key=len, default=[]):  # the other folds would repeat them
        warnings.add(shortfall)

    pending = [  # an interrupted run may already have written some
        [(slide, files[slide.slide_id]) for slide in bag]
        for bag in bags
        if not all((slide_folder(run.folder, s.slide_id) / SLIDE_FILE).is_file() for s in bag)
    ]
    failed: list[SlideInput] = []
    job, largest = partial(_predict_bag, predictor, run), cohort.only(files).largest_bag(level)
    processes = runtime.processes_for(len(bags), largest)
    with (
        progress("Predicting", len(pending)) as advance,
        closing(runtime.each(job, pending, advance, processes=processes)) as outcomes,
    ):
        for bag, outcome in zip(pending, outcomes, strict=True):
            if isinstance(outcome, SlideError):  # its worker on the cluster died
                outcome = {slide.slide_id: outcome for slide, _ in bag}
            failed += (cohort.by_id[name].failed(error) for name, error in outcome.items())
    done = (cohort := cohort.updated(failed)).only(files).usable

    _warn_of_doubts({slide.slide_id: files[slide.slide_id] for slide in done}, predictor, warnings)
    folds_of = {slide.slide_id: tuple(files[slide.slide_id]) for slide in done}
    predict_with_covariates(run, predictor, cohort.only(folds_of).bags(level), folds_of)
    card = predictor.model.card
    point = card.operating_point
    # A stored pgcidl-v2 holds its map, and not its answer, to the option of that name.
    false_alarms = point.false_alarms if point.moves_answer else card.options.get("false_alarms")
    run.map_caveat = predictor.classifiers[0].head.traits.map_caveat
    run.map_follows_answer = point.moves_answer and run.target.has_normal_label
    run.false_alarms = false_alarms if run.target.has_normal_label else None
    run.feature_precision = precision_of(f for s in done for f in files[s.slide_id].values())
    origins = {
        slide.slide_id: SlideOrigin.of(pixels_of(slide, runtime.cache, maps), files[slide.slide_id])
        for slide in done
    }
    write_origins(run.folder, predictor.model.path, origins)
    return cohort


def _feature_files(
    cohort: Cohort,
    slides_by_fold: Sequence[Collection[str]],
    encoder: StoredEncoder,
    frozen: Extractor | None,
    wants_cells: bool,
    runtime: Runtime,
) -> tuple[Cohort, dict[str, Files]]:
    """Encode what training has not. Return the cohort with failures, and each slide's files."""

    def encoded(slides: Cohort, extractor: Extractor | None) -> Cohort:
        if wants_cells:
            slides = within_cell_limit(slides, extractor)
        if encoder.trained or len(slides.features) < len(slides.usable):
            return encode(slides, extractor, runtime)
        return slides

    if not encoder.trained:
        predicted = {slide_id for slide_ids in slides_by_fold for slide_id in slide_ids}
        cohort = cohort.updated(encoded(cohort.only(predicted), frozen).slides)
    files: dict[str, Files] = {}
    for fold_index, slide_ids in enumerate(slides_by_fold):
        slides = cohort.only(slide_ids)
        if encoder.trained and slides.slides:
            spec = encoder.spec(fold_index)
            space = FeatureSpace.load(spec, encoder.space.tiling, runtime, wants_cells)
            slides = encoded(slides, space.extractor)
            cohort = cohort.updated(slides.slides)
        for slide_id, file in slides.features.items():
            files.setdefault(slide_id, {})[fold_index] = file
    return cohort, files


def _have_cells(files: Mapping[str, Files], warnings: Warnings) -> bool:
    """Whether all slides have cells. A run's maps are of one kind, so that its areas compare."""
    lacking = [
        slide_id
        for slide_id, by_fold in files.items()
        if not all(file.header.cells for file in by_fold.values())
    ]
    if 0 < len(lacking) < len(files):
        warnings.about(
            lacking,
            "All maps are of whole tiles, because some feature files have no cells",
            "For fine maps, make those again with `pgcidl extract --fine`.",
        )
    return bool(files) and not lacking


def _predict_bag(
    predictor: Predictor, run: Run, runtime: Runtime, bag: PendingBag, advance: Advance
) -> dict[str, SlideError]:
    """Write the folders of one bag's slides, and return the errors of those that failed."""
    failed = {}
    readable = []
    features = {}
    cells = {}
    for slide, files in bag:
        try:
            arrays = {file: file.read(runtime.memory) for file in set(files.values())}
            if run.has_fine_maps:
                codes = {file: read_cells(file.path) for file in arrays}
                cells[slide.slide_id] = {fold: codes[file] for fold, file in files.items()}
        except SlideError as error:
            failed[slide.slide_id] = error.without_traceback()
            continue
        header = slide.own_header(file := next(iter(files.values())))
        features[slide.slide_id] = header, {fold: arrays[own] for fold, own in files.items()}
        readable.append((slide, file))
    wanted = {"for_maps": run.settings["maps"] != "none", "by_fold": run.has_given_splits}
    try:
        results = (
            predictor.predict(features, runtime.device, **wanted, cells=cells) if features else []
        )
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        advance(1)
        return {slide.slide_id: out_of_memory(slide.path.name) for slide, _ in bag}
    for (slide, file), result in zip(readable, results, strict=True):
        try:
            write_slide(run, result, slide, file, runtime)
        except SlideError as error:
            failed[slide.slide_id] = error.without_traceback()
    advance(1)
    return failed


def _warn_of_doubts(files: Mapping[str, Files], predictor: Predictor, warnings: Warnings) -> None:
    seen, unplaced = [], []
    for slide_id, by_fold in files.items():
        if any(file.header.encoder_saw_slide for file in by_fold.values()):
            seen.append(slide_id)
        heads = (predictor.classifiers[fold].head for fold in by_fold)
        smooths = any(isinstance(head, Spatial) and head.uses_positions() for head in heads)
        if smooths and not all(file.header.geometry for file in by_fold.values()):
            unplaced.append(slide_id)
    if seen:
        warnings.add(
            f"The encoder was trained or validated on {len(seen)} of the predicted slides: "
            f"{some_of(seen)}. Their predictions, and any metrics of them, are too good."
        )
    if unplaced:
        warnings.add(
            "The model learnt to share evidence between neighbouring tiles, and some slides "
            f"have no positions: {some_of(unplaced)}. Their probabilities are unreliable."
        )
