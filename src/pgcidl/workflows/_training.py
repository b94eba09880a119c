"""One model's run, from checked slides to its finished folder, for `train` and `compare`."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pgcidl._console import Warnings, log
from pgcidl._errors import PgcidlError
from pgcidl.cohort.classes import count_by_class
from pgcidl.cohort.splits import check_assignments
from pgcidl.encoders.spec import is_users_own
from pgcidl.models import registry
from pgcidl.training.feeds import feed_from
from pgcidl.training.model_folder import MODEL_FOLDER, ModelCard, ModelFolder
from pgcidl.training.recipes import Tuning
from pgcidl.workflows import _tuning
from pgcidl.workflows._arguments import Maps
from pgcidl.workflows._cases import Case, are_features, usable
from pgcidl.workflows._encoding import feature_files
from pgcidl.workflows._fitting import Fitting
from pgcidl.workflows._prediction import Predictor, finish_run
from pgcidl.workflows._result import Result
from pgcidl.workflows._run_folder import Run, inputs_digest, start_or_resume
from pgcidl.workflows._runtime import Runtime
from pgcidl.workflows._scoring import already_finished
from pgcidl.workflows._source import Source
from pgcidl.workflows._study import Study, check_sensitivity, check_size, plan_study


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
class Protocol:
    """The settings that the models of a comparison share."""

    slide_mpp: float | None
    classes: list[str] | None
    normal_class: str | None
    folds: int
    seed: int
    maps: Maps
    error_rate: float = 0.1
    sensitivity: float | None = None

    def plan(self, cases: list[Case], warnings: Warnings) -> Study:
        study = plan_study(cases, self.classes, self.normal_class, self.folds, self.seed, warnings)
        check_sensitivity(self.sensitivity, study.classes)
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

    def run(self, runtime: Runtime, warnings: Warnings) -> Result:
        """Call it once the cases are surveyed."""
        cases, source, out = self.cases, self.source, self.out
        for case in usable(cases):
            with warnings.noting_fault():
                check_size(case, self.choice.model)
        warnings.stop_on_faults()
        digest = inputs_digest(cases, runtime.cache, source.identity.weights_sha256)
        new = Run("train", self.settings, digest, str(runtime.device))
        if (run := start_or_resume(out, new, runtime.held)).finished:
            return already_finished(out)

        encoder, tuning = source.encoder, self.choice.tuning
        if tuning and encoder:
            tuning = _tuning.on_device(tuning, runtime)
            run.precision = tuning.precision
            study = self.protocol.plan(cases, warnings)
            _tuning.announce_time(study, cases, encoder, tuning, runtime)
        files = feature_files(_tuning.encoded_first(cases) if tuning else cases, source.extractor)
        study, kind = self.protocol.plan(cases, warnings), registry.MODELS[self.choice.model]
        run.classes, run.normal_class = study.classes, study.normal_class
        run.map_caveat, run.warnings = kind.map_caveat, warnings
        model = ModelFolder(out / MODEL_FOLDER, self._card(study), source.own_module)
        recipe = kind.recipe()
        recipe = recipe if tuning else dataclasses.replace(recipe, epochs=self.choice.epochs)
        feed = feed_from(files, runtime.device)
        fitting = Fitting(study, model, run, recipe, feed, runtime.device)
        if tuning and encoder:
            _tuning.tune_folds(fitting, cases, files, encoder, tuning, runtime)
            _tuning.warn_of_outcome(run.history, warnings)
        else:
            if encoder and is_users_own(encoder.spec.name):
                model.save_encoder(None, encoder)
            fitting.fit_frozen_folds()

        by_id = {case.slide_id: case for case in cases}
        held_out = [[by_id[slide_id] for slide_id in fold.test] for fold in study.folds]
        predictor = Predictor(model, runtime, out, self.protocol.maps, warnings)
        return finish_run(out, run, cases, predictor.predict(held_out, files), self.everything)

    def _card(self, study: Study) -> ModelCard:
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


def announce(study: Study, cases: list[Case]) -> None:
    labels = [case.row.label for case in cases if not case.error]
    log.info(f"Classes: {count_by_class(labels, study.classes)}.")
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
