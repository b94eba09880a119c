"""One training run: a model with its settings, feature space, slides and splits."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import torch

from pgcidl._console import log
from pgcidl._launch import worker_count
from pgcidl._notices import Notices
from pgcidl._options import as_names
from pgcidl.compute.cache import Cache
from pgcidl.compute.executors import Workload
from pgcidl.compute.runtime import Runtime
from pgcidl.dataset.check import too_large
from pgcidl.dataset.cohort import Cohort
from pgcidl.dataset.folds import Fold, learnt_slides, used_slides
from pgcidl.dataset.given_splits import has_given_folds
from pgcidl.dataset.splits import Splits, checked_split
from pgcidl.dataset.tables.columns import columns_of
from pgcidl.features.bags import precision_of
from pgcidl.features.space import FeatureSpace
from pgcidl.models.abilities import Solves
from pgcidl.models.contract import Recipe
from pgcidl.models.own import OwnModel
from pgcidl.runs.card import Fingerprints, ModelCard, untrained_classifier
from pgcidl.runs.run import TrainingDone, Tuning
from pgcidl.settings import StudySettings, TrainSettings
from pgcidl.targets.base import Target
from pgcidl.training.recipes import end_to_end_recipe, model_class


@dataclass(frozen=True)
class TrainRun:
    """All that decides what is trained. `settings` must have their defaults filled in."""

    settings: TrainSettings
    space: FeatureSpace
    cohort: Cohort
    splits: Splits
    is_one_of_several: bool = False

    @property
    def recipe(self) -> Recipe | None:
        """The recipe on frozen features, if the model has one. End to end, it is the warm start."""
        settings = self.settings
        recipe = model_class(settings).recipe
        if recipe and isinstance(settings.model, OwnModel):
            options: Any = settings.model_options
            recipe = replace(recipe, learning_rate=options["learning_rate"])
        if recipe is None or settings.fit.end_to_end:
            return recipe
        if settings.fit.slides_per_step:
            size = settings.fit.slides_per_step
            recipe = replace(recipe, slides_per_step=size, joins_small_bags=False)
        return replace(recipe, epochs=settings.fit.epochs or recipe.epochs)

    @property
    def cross_validates(self) -> bool:
        return model_class(self.settings).traits.cross_validates

    @cached_property
    def fitting_bytes(self) -> int:
        """The memory that the largest fold's fit holds, or 0 if the model cannot share passes."""
        kind = model_class(self.settings)
        if self.settings.fit.end_to_end or not issubclass(kind, Solves):
            return 0
        largest = max((fold.train + fold.val for fold in self.splits.folds), key=len)
        bags = self.cohort.only(largest).bag_sizes(self.settings.split.level)
        return kind.fitting_bytes(
            self.splits.target.objective.task(self.space.identity.width), bags
        )

    @property
    def workload(self) -> Workload:
        """The work of training the folds."""
        return Workload(
            jobs=len(self.splits.folds),
            largest_bag=self.cohort.largest_bag(self.settings.split.level),
            job_bytes=self.fitting_bytes,
            is_heavy=self.settings.fit.end_to_end,
        )

    def keeping(self, folds: tuple[Fold, ...]) -> "TrainRun":
        """The run on stored folds, if they are of its slides. Releases deal slides differently."""
        if used_slides(folds) != used_slides(self.splits.folds):
            return self
        return replace(self, splits=replace(self.splits, folds=folds))

    def goes_in_step(self, runtime: Runtime) -> bool:
        """Whether the folds share their passes over the bags."""
        if not self.fitting_bytes:
            return False
        tile_bytes = 4 * self.space.identity.width
        sizes = self.cohort.bag_sizes(self.settings.split.level)
        return runtime.prefers_in_step(self.workload, [tiles * tile_bytes for tiles in sizes])

    @property
    def damped_sites(self) -> int:
        """The number of sites outside the test split, if the model may damp how they differ."""
        splits = self.splits
        sites = {splits.origins[splits.bag_of[slide]].site for slide in splits.truths} - {""}
        may_damp = (self.settings.model_options or {}).get("site_penalty", 0) != 0
        return len(sites) if len(sites) > 1 and may_damp else 0

    def done(self, outlined_bags: int, runtime: Runtime) -> TrainingDone:
        """The record of how it was trained."""
        settings = self.settings
        traits = model_class(settings).traits
        fitting = traits.fitting + ("" if self.space.identity.is_embedding else traits.map_fitting)
        if self.recipe:
            fitting = (
                f"On fixed features it was optimised by {self.recipe.optimiser_name}, at a "
                f"learning rate that started from {self.recipe.learning_rate:g}."
            )
        tuning = None
        if settings.fit.end_to_end:
            used = end_to_end_recipe(settings, runtime.fastest)
            tuning = Tuning(
                used.recipe, used.steps, used.epochs, used.slides_per_step, used.precision
            )
            fitting = fitting if used.starts_warm else ""
        has_given_val = any(fold.val and not fold.val_is_borrowed for fold in self.splits.folds)
        return TrainingDone(
            citation=traits.citation,
            fitting=fitting,
            seed=settings.split.seed,
            class_weighting=settings.target.class_weighting,
            outlined_bags=outlined_bags,
            damped_sites=self.damped_sites,
            split_by=settings.split.split_by,
            has_given_splits=has_given_folds(self.cohort),
            knows_patients=all(slide.row.patient_id for slide in self.cohort.usable),
            divided_patients=self.splits.divided,
            has_inner_folds=self.cross_validates and not (tuning or has_given_val),
            tuning=tuning,
        )

    def card(self, cache: Cache) -> ModelCard:
        settings = self.settings
        folds = self.splits.folds
        learnt = self.cohort.only(learnt_slides(folds)).slides
        slides = [slide.fingerprint(cache) for slide in learnt]
        patients = [slide.row.patient_id for slide in learnt]
        return ModelCard(
            model=settings.model_name,
            options=dict(settings.model_options or {}),
            target=self.splits.target,
            encoder=self.space.identity,
            tiling=self.space.tiling,
            end_to_end=settings.fit.end_to_end,
            members=len(folds),
            error_rate=settings.error_rate,
            sensitivity=settings.sensitivity,
            level=settings.split.level,
            precision=precision_of(self.cohort.features.values()),
            columns=columns_of(settings, is_one_of_several=self.is_one_of_several),
            divided_patients=len(self.splits.divided),
            trained_on=Fingerprints.of(slides, patients, worker_count(settings.compute.workers)),
        )


def plan_run(
    settings: TrainSettings, space: FeatureSpace, cohort: Cohort, cache: Cache, notices: Notices
) -> TrainRun:
    """Split a checked cohort, and stop on any fault that has been found."""
    for bag in cohort.bags(settings.split.level):
        if fault := too_large(bag, settings.model_name, model_class(settings).traits.max_tiles):
            notices.fault(fault.message)
    splits = checked_split(cohort, settings, cache, notices)
    splits.target.check_sensitivity(settings.sensitivity)
    check_own_model(settings, space, splits.target)
    training = TrainRun(settings, space, cohort, splits)
    if training.damped_sites:
        log.info(
            "Training will give less weight to features that differ between the "
            f"{training.damped_sites} hospitals, as far as that helps in ones that it leaves out."
        )
    if (settings.model_options or {}).get("false_alarms"):
        if not splits.target.normal_class:
            notices.note("option_unused", "false_alarms has no effect, because no class is normal.")
        elif settings.sensitivity:
            notices.note(
                "option_unused",
                "false_alarms has no effect, because --sensitivity sets the threshold.",
            )
    return training


def check_own_model(settings: TrainSettings, space: FeatureSpace, target: Target) -> None:
    """Build a user's module once, which tries it, so that a fault shows before any long work."""
    if isinstance(settings.model, OwnModel):
        with torch.random.fork_rng(devices=[]):
            untrained_classifier(settings.model, {}, target, space.identity, settings.split.level)


def recorded_settings(settings: StudySettings, space: FeatureSpace | None) -> dict[str, Any]:
    """The settings as `run.json` has them, with the values that were left open resolved."""
    model = settings.options().get("model")
    of_module = {}
    if space and isinstance(model, OwnModel):
        of_module["module"] = model.digest(space.identity.width)
    return settings.recorded(
        **of_module,
        classes=as_names(settings.target.classes),
        folds=settings.fold_count,
        precision=settings.compute.precision or "auto",
        **({"encoder": space.identity.name, **asdict(space.tiling)} if space else {}),
    )


def needed_first(cohort: Cohort, end_to_end: bool) -> Cohort:
    """The slides to encode before training. End to end, test slides wait for the new encoder."""
    later = "test" if end_to_end else None
    return cohort.only([slide.slide_id for slide in cohort.slides if slide.row.split != later])
