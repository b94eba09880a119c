"""From a model and checked inputs to each slide's result: `predict` writes, and `load` returns."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from pgcidl._console import Advance, progress
from pgcidl._errors import SlideError, out_of_memory
from pgcidl._notices import Notices
from pgcidl.compute.devices import is_out_of_memory
from pgcidl.compute.executors import Workload
from pgcidl.compute.runtime import Runtime
from pgcidl.dataset.check import encode, too_large
from pgcidl.dataset.cohort import Cohort, SlideInput
from pgcidl.evaluation.intervals import Values
from pgcidl.features.bags import BagFile
from pgcidl.features.extractor import Extractor
from pgcidl.features.space import FeatureSpace, StoredEncoder
from pgcidl.inference.fine import within_cell_limit
from pgcidl.inference.predictor import Predictor, SlideFeatures
from pgcidl.reporting.slide_files import write_slide
from pgcidl.results.slide import SlideResult
from pgcidl.runs.layout import SLIDE_FILE, slide_folder
from pgcidl.runs.model import ModelFolder
from pgcidl.runs.run import Run
from pgcidl.settings import MapChoice

Files = dict[int, BagFile]  # a slide's feature file for each fold that predicts it
EncodedBag = Sequence[tuple[SlideInput, Files]]
ExtractorOf = Callable[[int], Extractor | None]  # by the fold


@dataclass(frozen=True)
class EncodedCohort:
    """A cohort, with the `files` of the slides that are to be predicted."""

    cohort: Cohort
    files: Mapping[str, Files]
    has_fine_maps: bool

    @property
    def predicted(self) -> Cohort:
        """The slides that have not failed, and that some fold predicts."""
        return Cohort(self.cohort.only(self.files).usable)

    def bags(self, model: ModelFolder) -> list[EncodedBag]:
        bags = self.predicted.bags(model.card.level)
        return [[(slide, self.files[slide.slide_id]) for slide in bag] for bag in bags]


def extractors(
    encoder: StoredEncoder, frozen: Extractor | None, wants_cells: bool, runtime: Runtime
) -> ExtractorOf:
    """A fold's trained encoder is loaded when it is asked for. Otherwise all share `frozen`."""
    if not encoder.trained:
        return lambda fold: frozen
    tiling = encoder.space.tiling
    return lambda fold: (
        FeatureSpace.load(encoder.spec(fold), tiling, runtime, wants_cells).extractor
    )


def within_tile_limit(cohort: Cohort, model: ModelFolder) -> Cohort:
    """Fail the slides of each bag that has more tiles than the model takes."""
    faults: dict[str, SlideError | None] = {}
    for bag in cohort.bags(model.card.level):
        fault = too_large(bag, model.card.model, model.kind.traits.max_tiles)
        faults |= {slide.slide_id: fault for slide in bag}
    return cohort.failing(lambda slide: faults[slide.slide_id])


def encode_for(
    model: ModelFolder,
    extractor_of: ExtractorOf,
    cohort: Cohort,
    slides_by_fold: Sequence[Collection[str]],
    wants_cells: bool,
    runtime: Runtime,
    notices: Notices,
) -> EncodedCohort:
    """Encode what training has not. Folds that are given the same slide answer together."""

    def encoded(slide_ids: Collection[str], fold: int) -> Cohort:
        slides = cohort.only(slide_ids)
        extractor = extractor_of(fold) if slides.slides else None
        if wants_cells:
            slides = within_cell_limit(slides, extractor)
        if model.card.end_to_end or len(slides.features) < len(slides.usable):
            slides = encode(slides, extractor, runtime)
        return cohort.updated(slides.slides)

    if not model.card.end_to_end:
        cohort = encoded({name for slide_ids in slides_by_fold for name in slide_ids}, 0)
    files: dict[str, Files] = {}
    for fold, slide_ids in enumerate(slides_by_fold):
        if model.card.end_to_end:
            cohort = encoded(slide_ids, fold)
        for slide_id, file in cohort.only(slide_ids).features.items():
            files.setdefault(slide_id, {})[fold] = file
    return EncodedCohort(cohort, files, wants_cells and _have_cells(files, notices))


def _have_cells(files: Mapping[str, Files], notices: Notices) -> bool:
    """Whether all slides have cells. A run's maps are of one kind, so that its areas compare."""
    lacking = [
        slide_id
        for slide_id, by_fold in files.items()
        if not all(file.header.cells for file in by_fold.values())
    ]
    if 0 < len(lacking) < len(files):
        notices.about(
            "no_cells",
            lacking,
            "All maps are of whole tiles, because some feature files have no cells",
            "For fine maps, make those again with `pgcidl extract --fine`.",
        )
    return bool(files) and not lacking


def results(
    predictor: Predictor,
    bag: EncodedBag,
    runtime: Runtime,
    *,
    is_fine: bool,
    for_maps: bool = True,
    by_fold: bool = False,
) -> Iterator[tuple[str, SlideResult | SlideError]]:
    """Each slide's result or error, by its id. The keywords are as in `Predictor.predict`."""
    readable = []
    for slide, files in bag:
        try:
            readable.append(_read(slide, files, is_fine, runtime))
        except SlideError as error:
            yield slide.slide_id, error.without_traceback()
    if not readable:
        return
    try:
        found = [*predictor.predict(readable, runtime.device, for_maps=for_maps, by_fold=by_fold)]
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        yield from ((slide.slide_id, out_of_memory(slide.path.name)) for slide, _ in bag)
    else:
        yield from ((result.slide_id, result) for result in found)


def _read(slide: SlideInput, files: Files, is_fine: bool, runtime: Runtime) -> SlideFeatures:
    """Folds with a frozen encoder share one file, which is read once."""
    arrays = {file: file.read(runtime.memory) for file in set(files.values())}
    codes = {file: file.read_cells() for file in arrays if is_fine}
    return SlideFeatures(
        slide.slide_id,
        slide.own_header(next(iter(files.values()))),
        {fold: arrays[file] for fold, file in files.items()},
        {fold: codes[file] for fold, file in files.items()} if is_fine else None,
    )


@dataclass(frozen=True)
class ResultWriter:
    """Writes the slides' folders of a run. With `by_fold`, each fold's own answer is kept too."""

    predictor: Predictor
    run: Run
    maps: MapChoice
    by_fold: bool = False

    def write(self, encoded: EncodedCohort, runtime: Runtime) -> EncodedCohort:
        """Predict what an interrupted run has not, and return the cohort with its failures."""
        model = self.predictor.model
        bags = encoded.bags(model)
        pending = [bag for bag in bags if not all(self._is_done(slide) for slide, _ in bag)]
        for bag in bags:  # before any fork, so that each is fitted once
            self.predictor.calibrator(tuple(bag[0][1])).shortfalls()
        largest = encoded.predicted.largest_bag(model.card.level)
        executor = runtime.executor(Workload(len(bags), largest))
        job = partial(self._write_bag, encoded.has_fine_maps)
        failed = []
        with (
            progress("Predicting", len(pending)) as advance,
            closing(executor.map(job, pending, advance)) as outcomes,
        ):
            for bag, errors in zip(pending, outcomes, strict=True):
                if isinstance(errors, SlideError):  # its worker on the cluster died
                    errors = {slide.slide_id: errors for slide, _ in bag}
                failed += [encoded.cohort.by_id[name].failed(e) for name, e in errors.items()]
        return EncodedCohort(encoded.cohort.updated(failed), encoded.files, encoded.has_fine_maps)

    def _is_done(self, slide: SlideInput) -> bool:
        return (slide_folder(self.run.folder, slide.slide_id) / SLIDE_FILE).is_file()

    def _write_bag(
        self, is_fine: bool, runtime: Runtime, bag: EncodedBag, advance: Advance
    ) -> dict[str, SlideError]:
        inputs = {slide.slide_id: (slide, next(iter(files.values()))) for slide, files in bag}
        wanted = {"is_fine": is_fine, "for_maps": self.maps != "none", "by_fold": self.by_fold}
        errors = {}
        for slide_id, result in results(self.predictor, bag, runtime, **wanted):
            if isinstance(result, SlideError):
                errors[slide_id] = result
                continue
            try:
                write_slide(self.run, self.maps, result, *inputs[slide_id], runtime)
            except SlideError as error:
                errors[slide_id] = error.without_traceback()
        advance(1)
        return errors


def from_covariates(
    predictor: Predictor, encoded: EncodedCohort, records: Mapping[str, SlideResult]
) -> dict[str, Values]:
    """Each slide's values (2, outputs): from the model's covariates alone, and with the slides."""
    columns = predictor.model.card.columns["covariates"]
    model_of = cache(predictor.model.covariates)
    found: dict[str, Values] = {}
    for bag in encoded.bags(predictor.model):
        first, files = bag[0]
        calibrator = predictor.calibrator(tuple(files))
        cells = [[[slide.row.cell(name) for name in columns] for slide, _ in bag]]
        shifted = np.array([list(records[first.slide_id].answer.logits.values())])
        logits = (shifted - calibrator.shift) / calibrator.gain
        by_fold = [(m.alone(cells)[0], m.together(cells, logits)[0]) for m in map(model_of, files)]
        values = calibrator.uncalibrated_values(np.mean(by_fold, axis=0))
        found |= {slide.slide_id: values for slide, _ in bag}
    return found
