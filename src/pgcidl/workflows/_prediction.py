"""The one path from a stored model and a slide to its output, for `train` and `predict`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pgcidl._console import Warnings, progress
from pgcidl._errors import SlideError
from pgcidl._names import some_of
from pgcidl.evaluation.predictions import Prediction
from pgcidl.features.bags import BagFile, precision_of
from pgcidl.reporting.layout import SLIDE_FILE, slide_folder
from pgcidl.reporting.slide_map import (
    read_slide,
)
from pgcidl.training.model_folder import ModelFolder
from pgcidl.workflows._arguments import Maps
from pgcidl.workflows._cases import Case, usable
from pgcidl.workflows._encoding import feature_files
from pgcidl.workflows._judge import Files, Judge
from pgcidl.workflows._origins import SlideOrigin, write_origins
from pgcidl.workflows._runtime import Runtime
from pgcidl.workflows._slide_output import slide_of
from pgcidl.workflows._study import bags_of


class Predictor:
    """Writes slides' own files under `out`. Afterwards, `precision` is that of their features."""

    def __init__(
        self, model: ModelFolder, runtime: Runtime, out: Path, maps: Maps, warnings: Warnings
    ) -> None:
        self._model, self._runtime, self._out, self._warnings = model, runtime, out, warnings
        self._judge, self._maps, self.precision = Judge(model, out, maps), maps, ""

    def predict(
        self, cases_by_member: Sequence[Sequence[Case]], frozen_files: Mapping[str, BagFile]
    ) -> dict[str, Prediction]:
        """Answers by slide id. A slide given to several members gets their joint answer."""
        runtime, cases = self._runtime, {c.slide_id: c for given in cases_by_member for c in given}
        files: dict[str, Files] = {slide_id: {} for slide_id in cases}
        for member, given in enumerate(cases_by_member):
            found = frozen_files
            if self._model.card.end_to_end and given:
                extractor = runtime.extractor(self._model.trained_encoder(member))
                found = feature_files(given, extractor, runtime)
            for case in usable(given):
                files[case.slide_id][member] = found[case.slide_id]
        bags = bags_of(usable(list(cases.values())), self._model.card.level)
        for members in dict.fromkeys(tuple(files[bag[0].slide_id]) for bag in bags):
            for shortfall in self._judge.calibration(members).shortfalls():
                self._warnings.add(shortfall)
        self._write_missing(bags, files)
        done = {case.slide_id: files[case.slide_id] for bag in bags for case in usable(bag)}
        self._warn_of_doubts(done)
        self.precision = precision_of(file for own in done.values() for file in own.values())
        origins = {
            s: SlideOrigin.of(slide_of(cases[s], runtime.cache, self._maps), done[s]) for s in done
        }
        write_origins(self._out, self._model.path, origins)
        return {slide_id: self._stored_answer(slide_id) for slide_id in done}

    def _write_missing(self, bags: list[list[Case]], files: Mapping[str, Files]) -> None:
        """An interrupted run may already have written some."""
        pending = [
            (bag, {case.slide_id: files[case.slide_id] for case in bag})
            for bag in bags
            if not all((slide_folder(self._out, c.slide_id) / SLIDE_FILE).is_file() for c in bag)
        ]
        with progress("Predicting", len(pending)) as advance:
            outcomes = self._runtime.each(self._judge, pending, advance)
            for (bag, _), errors in zip(pending, outcomes, strict=True):
                for number, case in enumerate(bag):
                    case.error = errors if isinstance(errors, SlideError) else errors[number]

    def _stored_answer(self, slide_id: str) -> Prediction:
        slide = read_slide(slide_folder(self._out, slide_id))
        return Prediction(
            slide_id,
            probabilities=tuple(slide.probabilities[name] for name in self._model.card.classes),
            class_set=tuple(slide.conformal_set or ()),
            threshold_call=slide.threshold_call or "",
            unlike=None if slide.unlikeness is None else slide.unlikeness > 1,
        )

    def _warn_of_doubts(self, files: dict[str, Files]) -> None:
        seen, unplaced = [], []
        for name, by_member in files.items():
            if any(file.header.encoder_saw_slide for file in by_member.values()):
                seen.append(name)
            smooths = any(self._judge.classifiers[member].head.uses_cells for member in by_member)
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
