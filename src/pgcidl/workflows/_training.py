"""One model's run, from checked slides to its finished folder, for `train` and `compare`."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pgcidl._console import Warnings, log, progress
from pgcidl._errors import PgcidlError
from pgcidl.dataset.classes import count_by_class
from pgcidl.dataset.fingerprints import Fingerprints
from pgcidl.dataset.leaks import check_copies
from pgcidl.dataset.splits import check_assignments
from pgcidl.encoders.spec import is_users_own
from pgcidl.features.bags import precision_of
from pgcidl.features.cache import Cache
from pgcidl.models import registry
from pgcidl.models.contract import Recipe
from pgcidl.training.model_folder import MODEL_FOLDER, ModelCard, ModelFolder
from pgcidl.training.recipes import Tuning
from pgcidl.workflows import _tuning
from pgcidl.workflows._arguments import Maps, as_names
from pgcidl.workflows._cases import Case, are_features, usable
from pgcidl.workflows._encoding import feature_files
from pgcidl.workflows._finishing import finish_run
from pgcidl.workflows._fitting import Fitting
from pgcidl.workflows._prediction import Predictor
from pgcidl.workflows._result import Result
from pgcidl.workflows._run_folder import Run, inputs_digest, start_or_resume
from pgcidl.workflows._runtime import Runtime
from pgcidl.workflows._scoring import already_finished
from pgcidl.workflows._source import Source
from pgcidl.workflows._study import (
    DEFAULT_FOLDS,
    Design,
    Study,
    bags_of,
    check_sensitivity,
    check_size,
    participants,
    share_labels,
)


@dataclass(frozen=True)
class ModelChoice:
    """A model under its full name, with every default filled in. `tuning` means end to end."""

    model: str
    options: dict[str, Any]
    epochs: int
    tuning: Tuning | None

    @classmethod
    def of(
        cls,
        name: str,
        options: Mapping[str, object],
        end_to_end: bool,
        epochs: int | None,
        arguments: Mapping[str, Any],
    ) -> "ModelChoice":
        """`arguments` are a workflow's, of which those that steer end-to-end training count."""
        model = registry.full_name(name)
        kind, parsed = registry.MODELS[model], registry.model_options(model, options)
        names = (field.name for field in dataclasses.fields(Tuning) if field.name != "epochs")
        tuning = _tuning.choose_tuning(
            kind, end_to_end, epochs, **{name: arguments.get(name) for name in names}
        )
        epochs = tuning.epochs if tuning else epochs or kind.recipe().epochs
        return cls(model, dataclasses.asdict(parsed), epochs, tuning)


@dataclass(frozen=True)
class Protocol(Design):
    """The settings that the models of a comparison share."""

    slide_mpp: float | None = None
    maps: Maps = "all"
    class_weighting: bool = False
    error_rate: float = 0.1
    sensitivity: float | None = None
    precision: str = "auto"

    @classmethod
    def of(cls, arguments: Mapping[str, Any], end_to_end: bool) -> "Protocol":
        if arguments["folds"] and arguments["split_by"] == "leave-one-site-out":
            raise PgcidlError("Leaving one site out makes a fold for each site. Leave out --folds.")
        folds = arguments["folds"] or (1 if end_to_end else DEFAULT_FOLDS)
        filled = {"classes": as_names(arguments["classes"]), "folds": folds}
        return cls.among({**arguments, **filled, "precision": arguments["precision"] or "auto"})

    def participants(self, everything: list[Case], warnings: Warnings) -> list[Case]:
        share_labels(everything, self.level, warnings)
        return participants(everything, self.classes, warnings)

    def plan(self, cases: Sequence[Case], warnings: Warnings) -> Study:
        study = super().plan(cases, warnings)
        check_sensitivity(self.sensitivity, study.classes)
        return study

    def checked_plan(self, cases: Sequence[Case], cache: Cache, warnings: Warnings) -> Study:
        """Stops on any fault so far. Call it once the cases are surveyed."""
        with warnings.noting_fault():
            study = self.plan(cases, warnings)
        warnings.stop_on_faults()
        contents = {}
        with progress("Fingerprinting slides", len(usable(cases))) as advance:
            for case in usable(cases):
                contents[case.slide_id] = case.fingerprint(cache)
                advance(1)
        check_copies(contents, study.folds, warnings)
        _announce(study, cases, self)
        return study


@dataclass(frozen=True)
class Training:
    """`everything` is `cases` and the slides that are left out."""

    choice: ModelChoice
    protocol: Protocol
    source: Source
    cases: list[Case]
    everything: list[Case]
    out: Path

    @property
    def settings(self) -> dict[str, Any]:
        """All that can change the results."""
        choice = self.choice
        return {
            "model": choice.model,
            "model_options": choice.options,
            "encoder": self.source.identity.name,
            "end_to_end": choice.tuning is not None,
            **dataclasses.asdict(self.source.tiling),
            **dataclasses.asdict(self.protocol),
            "epochs": choice.epochs,
            **(dataclasses.asdict(choice.tuning) if choice.tuning else {}),
        }

    def recipe(self) -> Recipe:
        """For frozen features, which end to end is the warm start."""
        recipe = registry.MODELS[self.choice.model].recipe()
        epochs = recipe.epochs if self.choice.tuning else self.choice.epochs
        return dataclasses.replace(recipe, epochs=epochs, balanced=self.protocol.class_weighting)

    def checked_study(self, runtime: Runtime, warnings: Warnings) -> Study:
        for bag in bags_of(usable(self.cases), self.protocol.level):
            with warnings.noting_fault():
                check_size(bag, self.choice.model)
        return self.protocol.checked_plan(self.cases, runtime.cache, warnings)

    def run(self, runtime: Runtime, warnings: Warnings) -> Result:
        """Call it once the cases are surveyed."""
        cases, source, out = self.cases, self.source, self.out
        study = self.checked_study(runtime, warnings)
        digest = inputs_digest(cases, runtime.cache, source.identity.weights_sha256)
        new = Run("train", self.settings, digest, str(runtime))
        if (run := start_or_resume(out, new, runtime)).finished:
            return already_finished(out)

        encoder, tuning = source.encoder, self.choice.tuning
        if tuning and encoder:
            tuning = _tuning.on_device(tuning, runtime)
            run.precision = tuning.precision
            if not runtime.cluster:  # the trial would time this machine
                _tuning.announce_time(study, cases, encoder, tuning, runtime)
        first = _tuning.encoded_first(cases) if tuning else cases
        files = feature_files(first, source.extractor, runtime)
        study, kind = self.protocol.plan(cases, warnings), registry.MODELS[self.choice.model]
        run.classes, run.normal_class = study.classes, study.normal_class
        run.map_caveat, run.warnings = kind.map_caveat, warnings
        card = dataclasses.replace(
            self.card(study, runtime), precision=precision_of(files.values())
        )
        model = ModelFolder(out / MODEL_FOLDER, card, source.own_module)
        fitting = Fitting(study, model, run, self.recipe(), files, runtime.device)
        if tuning and encoder:
            _tuning.tune_folds(fitting, cases, encoder, tuning, runtime)
            _tuning.warn_of_outcome(run.history, warnings)
        else:
            if encoder and is_users_own(encoder.spec.name):
                model.save_encoder(None, encoder)
            fitting.fit_frozen_folds(runtime)

        by_id = {case.slide_id: case for case in cases}
        held_out = [[by_id[slide_id] for slide_id in fold.test] for fold in study.folds]
        predictor = Predictor(model, runtime, out, self.protocol.maps, warnings)
        answers = predictor.predict(held_out, files)
        run.feature_precision = predictor.precision
        return finish_run(out, run, cases, answers, self.everything)

    def card(self, study: Study, runtime: Runtime) -> ModelCard:
        learnt = {slide_id for fold in study.folds for slide_id in fold.train + fold.val}
        cases = [case for case in self.cases if case.slide_id in learnt]
        slides = (case.fingerprint(runtime.cache) for case in cases)
        return ModelCard(
            model=self.choice.model,
            options=self.choice.options,
            classes=study.classes,
            normal_class=study.normal_class,
            encoder=self.source.identity,
            tiling=self.source.tiling,
            end_to_end=self.choice.tuning is not None,
            members=len(study.folds),
            error_rate=self.protocol.error_rate,
            sensitivity=self.protocol.sensitivity,
            level=self.protocol.level,
            ordinal=self.protocol.ordinal,
            trained_on=Fingerprints.of(slides, (case.row.patient_id for case in cases)),
        )


def check_request(
    cases: list[Case], folds: int | None, end_to_end: bool, warnings: Warnings
) -> None:
    with warnings.noting_fault():
        check_assignments([case.row for case in cases])
    if end_to_end and are_features(cases):
        raise PgcidlError("--end-to-end needs pixels. Give the slides, not their feature files.")
    if folds and any(case.row.split or case.row.fold for case in cases):
        warnings.add("--folds is not used, because the table has its own split or fold column.")


def _announce(study: Study, cases: Sequence[Case], design: Design) -> None:
    labels = [bag[0].row.label for bag in bags_of(usable(cases), design.level)]
    kind = "Grades, from the lowest" if design.ordinal else "Classes"
    log.info(f"{kind}, with their {design.level}s: {count_by_class(labels, study.classes)}.")
    if study.normal_class:
        log.info(f"{study.normal_class!r} is taken to mean no lesion.")
    else:
        log.info("No class is taken to mean no lesion. If one does, name it with --normal-class.")
    first = study.folds[0]
    which = f"{len(study.folds)} folds; the first has" if len(study.folds) > 1 else "One split:"
    log.info(
        f"{which} {len(first.train)} training, {len(first.val)} validation and "
        f"{len(first.test)} test slides."
    )
