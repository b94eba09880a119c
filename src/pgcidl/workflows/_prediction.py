"""The one path from a stored model and a slide to its output, for `train` and `predict`."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pgcidl._console import Warnings, progress
from pgcidl._names import some_of
from pgcidl.evaluation.predictions import Prediction
from pgcidl.evaluation.profile import moments, sampled_rows
from pgcidl.features.bags import BagArrays, BagFile
from pgcidl.models.ensemble import explain, logits_of_part
from pgcidl.models.faithfulness import removal_curves
from pgcidl.reporting.layout import SLIDE_FILE, slide_folder
from pgcidl.reporting.slide_map import (
    read_slide,
)
from pgcidl.reporting.slide_result import SlideResult, score_class
from pgcidl.training.feeds import on_device
from pgcidl.training.model_folder import ModelFolder
from pgcidl.workflows._arguments import Maps
from pgcidl.workflows._cases import Case, usable
from pgcidl.workflows._encoding import feature_files
from pgcidl.workflows._origins import SlideOrigin, write_origins
from pgcidl.workflows._runtime import Runtime
from pgcidl.workflows._slide_output import slide_of, write_slide
from pgcidl.workflows._study import bags_of

_Files = dict[int, BagFile]  # one slide's features, by member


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
        self._profiles = [model.profile(member) for member in members]

    def predict(
        self, cases_by_member: Sequence[Sequence[Case]], frozen_files: Mapping[str, BagFile]
    ) -> dict[str, Prediction]:
        """Answers by slide id. A slide given to several members gets their joint answer."""
        cases = {case.slide_id: case for given in cases_by_member for case in given}
        files: dict[str, _Files] = {slide_id: {} for slide_id in cases}
        for member, given in enumerate(cases_by_member):
            found = frozen_files
            if self._model.card.end_to_end and given:
                encoder = self._model.trained_encoder(member)
                found = feature_files(given, self._runtime.extractor(encoder))
            for case in usable(given):
                files[case.slide_id][member] = found[case.slide_id]
        answers: dict[str, Prediction] = {}
        pending = usable(list(cases.values()))
        with progress("Predicting", len(pending)) as advance:
            for bag in bags_of(pending, self._model.card.level):
                answers |= self._answers(bag, files)
                advance(len(bag))
        self._warn_of_doubts({name: files[name] for name in answers})
        cache = self._runtime.cache
        origins = {
            name: SlideOrigin.of(slide_of(cases[name], cache), files[name]) for name in answers
        }
        write_origins(self._out, self._model.path, origins)
        return answers

    def _warn_of_doubts(self, files: dict[str, _Files]) -> None:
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

    def _answers(self, bag: list[Case], files: Mapping[str, _Files]) -> dict[str, Prediction]:
        """From the slides' stored records, which an interrupted run may already have written."""
        for shortfall in self._calibration(tuple(files[bag[0].slide_id])).shortfalls():
            self._warnings.add(shortfall)
        folders = {case.slide_id: slide_folder(self._out, case.slide_id) for case in bag}
        if not all((folder / SLIDE_FILE).is_file() for folder in folders.values()):
            stored: dict[BagFile, BagArrays] = {}
            for case in bag:
                with case.keeping_failure():
                    stored |= {file: file.read() for file in set(files[case.slide_id].values())}
            if usable(bag):
                self._predict_bag(usable(bag), files, stored)
        slides = (read_slide(folders[case.slide_id]) for case in usable(bag))
        return {
            slide.slide_id: Prediction(
                slide.slide_id,
                probabilities=tuple(slide.probabilities[name] for name in self._model.card.classes),
                class_set=tuple(slide.conformal_set or ()),
                threshold_call=slide.threshold_call or "",
                unlike=None if slide.unlikeness is None else slide.unlikeness > 1,
            )
            for slide in slides
        }

    def _predict_bag(
        self, bag: list[Case], files: Mapping[str, _Files], stored: Mapping[BagFile, BagArrays]
    ) -> None:
        card, members = self._model.card, tuple(files[bag[0].slide_id])
        wanted = [tuple(files[case.slide_id][member] for case in bag) for member in members]
        joined = {w: on_device([stored[f] for f in w], self._runtime.device) for w in set(wanted)}
        classifiers, bags = [self._classifiers[m] for m in members], [joined[w] for w in wanted]
        calibration = self._calibration(members)
        whole = explain(classifiers, bags).shifted(calibration.shift)
        shown = score_class(whole.logits, card.classes, card.normal_class)

        def probability(kept: NDArray[np.bool_]) -> float:
            logits = logits_of_part(classifiers, bags, kept) + calibration.shift
            return float(calibration.probabilities(logits)[shown])

        curves, start = removal_curves(whole.scores[:, shown], probability), 0
        for case, file in zip(bag, wanted[0], strict=True):
            header = file.header
            if not case.is_feature_file:  # a cached file may have been made from a copy elsewhere
                header = dataclasses.replace(header, source=str(case.path.absolute()))
            result = SlideResult(
                slide_id=case.slide_id,
                header=header,
                coords=stored[file].coords,
                explanation=whole.of_tiles(slice(start, start := start + header.tiles)),
                classes=card.classes,
                normal_class=card.normal_class,
                models=len(members),
                calibration=calibration,
                bag=[case.slide_id for case in bag],
                unlikeness=self._unlikeness(files[case.slide_id], stored),
            )
            with case.keeping_failure():
                write_slide(self._out, case, file, result, curves, self._maps, self._runtime)

    def _unlikeness(self, files: _Files, stored: Mapping[BagFile, BagArrays]) -> float | None:
        distances = [
            profile.unlikeness(moments(stored[file].features[sampled_rows(file.header.tiles)]))
            for member, file in files.items()
            if (profile := self._profiles[member])
        ]
        return float(np.mean(distances)) if distances else None
