"""The one path from a stored model and a slide to its output, for `train` and `predict`."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

from PIL import Image

from pgcidl._console import Warnings, progress
from pgcidl._errors import PgcidlError
from pgcidl._names import some_of
from pgcidl.cohort.classes import as_class
from pgcidl.evaluation.predictions import OK, Prediction, write_predictions
from pgcidl.features.bags import BagFile
from pgcidl.features.file import read_thumbnail
from pgcidl.models.ensemble import explain, logits_of_part
from pgcidl.models.faithfulness import removal_curves
from pgcidl.reporting.layout import SLIDE_FILE, slide_folder
from pgcidl.reporting.overview import write_overview
from pgcidl.reporting.regions import write_factor_regions
from pgcidl.reporting.slide_files import (
    slide_record,
    write_slide_record,
    write_thumbnail,
    write_tile_table,
)
from pgcidl.reporting.slide_map import SlideMap, read_slide, read_slide_map, stored_slide
from pgcidl.reporting.slide_result import SlideResult
from pgcidl.reporting.tile_raster import silhouette
from pgcidl.slides.reader import THUMBNAIL_PX, SlideReader
from pgcidl.training.feeds import on_device
from pgcidl.training.model_folder import ModelFolder
from pgcidl.workflows._arguments import Maps
from pgcidl.workflows._cases import Case, failures, usable
from pgcidl.workflows._encoding import feature_files
from pgcidl.workflows._input_table import write_input_table
from pgcidl.workflows._result import Result
from pgcidl.workflows._run_folder import Run
from pgcidl.workflows._runtime import Runtime
from pgcidl.workflows._scoring import result_of, score_and_report
from pgcidl.workflows._survey import warn_of_damage


class Predictor:
    """Writes slides' own files under `out`."""

    def __init__(
        self, model: ModelFolder, runtime: Runtime, out: Path, maps: Maps, warnings: Warnings
    ) -> None:
        self._model, self._runtime, self._out, self._maps = model, runtime, out, maps
        self._warnings = warnings
        self._calibration = functools.cache(model.calibration)
        members = range(model.card.members)
        self._classifiers = [model.classifier(member).to(runtime.device) for member in members]

    def predict(
        self, cases_by_member: Sequence[Sequence[Case]], frozen_files: Mapping[str, BagFile]
    ) -> dict[str, Prediction]:
        """Answers by slide id. A slide given to several members gets their joint answer."""
        cases = {case.slide_id: case for given in cases_by_member for case in given}
        files: dict[str, dict[int, BagFile]] = {slide_id: {} for slide_id in cases}
        for member, given in enumerate(cases_by_member):
            found = frozen_files
            if self._model.card.end_to_end and given:
                encoder = self._model.trained_encoder(member)
                found = feature_files(given, self._runtime.extractor(encoder))
            for case in usable(given):
                files[case.slide_id][member] = found[case.slide_id]
        answers = {}
        pending = usable(list(cases.values()))
        with progress("Predicting", len(pending)) as advance:
            for case in pending:
                with case.keeping_failure():
                    answers[case.slide_id] = self._answer(case, files[case.slide_id])
                advance(1)
        self._warn_of_doubts({name: files[name] for name in answers})
        return answers

    def _warn_of_doubts(self, files: dict[str, dict[int, BagFile]]) -> None:
        seen, unplaced = [], []
        for name, by_member in files.items():
            if any(file.header.encoder_saw_slide for file in by_member.values()):
                seen.append(name)
            smooths = any(self._classifiers[member].head.uses_cells for member in by_member)
            if smooths and not all(file.header.geometry for file in by_member.values()):
                unplaced.append(name)
        if seen:
            self._warnings.add(
                f"The encoder was trained or validated on {len(seen)} of the predicted slides: "
                f"{some_of(seen)}. Their predictions, and any metrics of them, are too good."
            )
        if unplaced:
            self._warnings.add(
                "The model learnt to share evidence between neighbouring tiles, and some slides "
                f"have no positions: {some_of(unplaced)}. Their probabilities are unreliable."
            )

    def _answer(self, case: Case, files: dict[int, BagFile]) -> Prediction:
        """From the slide's stored record, which an interrupted run may already have written."""
        for shortfall in self._calibration(tuple(files)).shortfalls():
            self._warnings.add(shortfall)
        folder = slide_folder(self._out, case.slide_id)
        if not (folder / SLIDE_FILE).is_file():
            self._predict_slide(case, files, folder)
        slide = read_slide(folder)
        return Prediction(
            case.slide_id,
            probabilities=tuple(slide.probabilities[name] for name in self._model.card.classes),
            class_set=tuple(slide.conformal_set or ()),
            threshold_call=slide.threshold_call or "",
        )

    def _predict_slide(self, case: Case, files: dict[int, BagFile], folder: Path) -> None:
        card, any_file = self._model.card, next(iter(files.values()))
        header = any_file.header
        if not case.is_feature_file:  # a cached file may have been made from a copy elsewhere
            header = dataclasses.replace(header, source=str(case.path.absolute()))
        stored = {file: file.read() for file in set(files.values())}
        bags = {file: on_device(arrays, self._runtime.device) for file, arrays in stored.items()}
        classifiers = [self._classifiers[member] for member in files]
        members_bags = [bags[file] for file in files.values()]
        calibration = self._calibration(tuple(files))
        result = SlideResult(
            slide_id=case.slide_id,
            header=header,
            coords=stored[any_file].coords,
            explanation=explain(classifiers, members_bags),
            classes=card.classes,
            normal_class=card.normal_class,
            models=len(files),
            calibration=calibration,
        )
        shown = card.classes.index(result.score_class)
        curves = removal_curves(
            result.scores,
            lambda kept: float(
                calibration.probabilities(logits_of_part(classifiers, members_bags, kept))[shown]
            ),
        )
        record, label = slide_record(result, curves), as_class(case.row.label, card.classes)
        if self._maps == "all" or (self._maps == "errors" and label not in ("", result.prediction)):
            write_tile_table(folder, result)
            if header.geometry:
                tiles = read_slide_map(folder, stored_slide(record))
                write_thumbnail(folder, _thumbnail(case, any_file, tiles))
                write_overview(folder, tiles, label)
                write_factor_regions(folder, tiles)
        write_slide_record(folder, record)  # last, because it marks the slide as done


def _thumbnail(case: Case, file: BagFile, tiles: SlideMap) -> Image.Image:
    if file.is_own:
        return read_thumbnail(file.path)
    if case.slide is None:
        return silhouette(tiles.geometry, tiles.coords, THUMBNAIL_PX)
    with SlideReader(case.slide) as reader:
        return Image.fromarray(reader.thumbnail(THUMBNAIL_PX))


def finish_run(
    out: Path,
    run: Run,
    cases: Sequence[Case],
    answers: Mapping[str, Prediction],
    everything: Sequence[Case] = (),
) -> Result:
    """Write the tables, the metrics and the report. `everything` includes slides left out."""
    warn_of_damage(cases, damage := Warnings(shown=False))
    run.warnings += damage
    write_input_table(out, everything or cases, cases, run.splits)
    tested_by = [(slide_id, fold.name) for fold in run.splits for slide_id in fold.test]
    cross_validated = len(run.splits) > 1 and len(dict(tested_by)) == len(tested_by)
    folds = dict(tested_by) if cross_validated else {}
    predictions = []
    for case in cases:
        row = dataclasses.replace(
            answers.get(case.slide_id, Prediction(case.slide_id)),
            patient_id=case.row.patient_id,
            site=case.row.site,
            fold=folds.get(case.slide_id, ""),
            label=as_class(case.row.label, run.classes),
            status=case.error.status if case.error else OK,
            message=case.message,
        )
        if case.error or row.probabilities:
            predictions.append(row)
    write_predictions(out, predictions, run.classes)
    score_and_report(out, run, predictions)
    if not usable(cases):
        raise PgcidlError(f"No slide could be predicted. {cases[0].error}")
    run.finished = True
    run.save(out)
    return result_of(out, failures(cases))
