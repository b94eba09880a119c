"""The one path from a stored model and a slide to its output, for `train` and `predict`."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from pgcidl._console import Warnings, progress
from pgcidl._errors import PgcidlError
from pgcidl._names import some_of
from pgcidl.cohort.classes import as_class
from pgcidl.evaluation.predictions import Prediction, write_predictions
from pgcidl.features.file import read_bag, read_header, read_thumbnail
from pgcidl.models.ensemble import explain, logits_of_part
from pgcidl.models.faithfulness import removal_curves
from pgcidl.reporting.layout import slide_folder
from pgcidl.reporting.overview import write_overview
from pgcidl.reporting.slide_files import write_slide_json, write_thumbnail, write_tile_table
from pgcidl.reporting.slide_result import SlideResult
from pgcidl.training.feeds import as_bag
from pgcidl.training.model_folder import ModelFolder
from pgcidl.workflows._arguments import Maps
from pgcidl.workflows._cases import Case, failures, usable
from pgcidl.workflows._encoding import feature_files
from pgcidl.workflows._result import Result
from pgcidl.workflows._run_folder import Run
from pgcidl.workflows._runtime import Runtime
from pgcidl.workflows._scoring import result_of, score_and_report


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
        self, cases_by_member: Sequence[Sequence[Case]], frozen_files: Mapping[str, Path]
    ) -> dict[str, Prediction]:
        """Answers by slide id. A slide given to several members gets their joint answer."""
        cases = {case.slide_id: case for given in cases_by_member for case in given}
        files: dict[str, dict[int, Path]] = {slide_id: {} for slide_id in cases}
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
                    answers[case.slide_id] = self._predict_slide(case, files[case.slide_id])
                advance(1)
        seen = [name for name in answers if any(map(_encoder_saw, files[name].values()))]
        if seen:
            self._warnings.add(
                f"The encoder was trained or validated on {len(seen)} of the predicted slides: "
                f"{some_of(seen)}. Their predictions, and any metrics of them, are too good."
            )
        return answers

    def _predict_slide(self, case: Case, files: dict[int, Path]) -> Prediction:
        card, any_file = self._model.card, next(iter(files.values()))
        header = read_header(any_file)
        if not case.is_feature_file:  # a cached file may have been made from a copy elsewhere
            header = dataclasses.replace(header, source=str(case.path.absolute()))
        bags = {}
        for path in set(files.values()):
            features, coords = read_bag(path)
            tensor = torch.from_numpy(features).to(self._runtime.device)
            bags[path] = as_bag(tensor, coords, header.geometry.side_px)
        classifiers = [self._classifiers[member] for member in files]
        members_bags = [bags[path] for path in files.values()]
        calibration = self._calibration(tuple(files))
        for shortfall in calibration.shortfalls():
            self._warnings.add(shortfall)
        result = SlideResult(
            slide_id=case.slide_id,
            header=header,
            coords=coords,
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
        folder, label = (
            slide_folder(self._out, case.slide_id),
            as_class(case.row.label, card.classes),
        )
        write_slide_json(folder, result, curves)
        if self._maps == "all" or (self._maps == "errors" and label not in ("", result.prediction)):
            write_tile_table(folder, result)
            write_thumbnail(folder, read_thumbnail(any_file))
            write_overview(folder, label)
        return Prediction(
            case.slide_id,
            probabilities=tuple(result.probabilities.tolist()),
            class_set=result.class_set,
            threshold_call=result.threshold_call,
        )


def _encoder_saw(features: Path) -> bool:
    return read_header(features).encoder_saw_slide


def finish_run(
    out: Path, run: Run, cases: Sequence[Case], answers: Mapping[str, Prediction]
) -> Result:
    """Write a row for each predicted or failed slide, the metrics and the report."""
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
        )
        if case.error:
            row = dataclasses.replace(row, status=case.error.status, message=case.error.message)
        if case.error or row.probabilities:
            predictions.append(row)
    write_predictions(out, predictions, run.classes)
    score_and_report(out, run, predictions)
    if not usable(cases):
        raise PgcidlError(f"No slide could be predicted. {cases[0].error}")
    run.finished = True
    run.save(out)
    return result_of(out, failures(cases))
