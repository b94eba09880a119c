"""One training run: a model with its settings, feature space, slides and splits."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from pgcidl._console import Warnings, log
from pgcidl._launch import worker_count
from pgcidl._options import as_names
from pgcidl.compute.cache import Cache
from pgcidl.compute.runtime import Runtime
from pgcidl.compute.scratch import WORTH_MAPPING_BYTES
from pgcidl.dataset.check import too_large
from pgcidl.dataset.cohort import Cohort
from pgcidl.dataset.splits import Splits, checked_split
from pgcidl.dataset.tables.wanted import columns_of
from pgcidl.features.bags import precision_of
from pgcidl.features.space import FeatureSpace
from pgcidl.models.abilities import Solves
from pgcidl.models.contract import Recipe
from pgcidl.runs.fingerprints import Fingerprints
from pgcidl.runs.model import ModelCard
from pgcidl.settings import StudySettings, TrainSettings
from pgcidl.training.recipes import model_class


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
        if recipe is None or settings.end_to_end:
            return recipe
        if settings.slides_per_step:
            size = settings.slides_per_step
            recipe = replace(recipe, slides_per_step=size, joins_small_bags=False)
        return replace(recipe, epochs=settings.epochs or recipe.epochs)

    @property
    def cross_validates(self) -> bool:
        return model_class(self.settings).traits.cross_validates

    @cached_property
    def fitting_bytes(self) -> int:
        """The memory that the largest fold's fit holds, or 0 if the model cannot share passes."""
        kind = model_class(self.settings)
        if self.settings.end_to_end or not issubclass(kind, Solves):
            return 0
        largest = max((fold.train + fold.val for fold in self.splits.folds), key=len)
        bags = self.cohort.only(largest).bag_sizes(self.settings.level)
        return kind.fitting_bytes(self.splits.target.task(self.space.identity.width), bags)

    def goes_in_step(self, runtime: Runtime) -> bool:
        """Whether folds share their passes. Small bags in memory are Python's work, and need forks.

        Either way a fold has one thread, so the choice cannot change its result.
        """
        if runtime.cluster or not self.fitting_bytes:
            return False
        bags = self.cohort.bag_sizes(self.settings.level)
        size = 4 * self.space.identity.width * sum(bags)
        is_small = size <= min(len(bags) * WORTH_MAPPING_BYTES, runtime.memory.bytes_for_bags)
        return not (is_small and runtime.processes_for(len(self.splits.folds), max(bags)))

    @property
    def ignored_sites(self) -> int:
        """The number of sites outside the test split, if the model may damp how they differ."""
        splits = self.splits
        sites = {splits.origins[splits.bag_of[slide]].site for slide in splits.truths} - {""}
        may_damp = (self.settings.model_options or {}).get("site_penalty", 0) != 0
        return len(sites) if len(sites) > 1 and may_damp else 0

    @property
    def columns(self) -> dict[str, Any]:
        """The table's columns that `predict` and `evaluate` look for again.

        A lone target of classes is left to the usual names, as it always was.
        """
        columns = columns_of(self.settings)
        if not (self.splits.target.is_number or self.is_one_of_several):
            columns.pop("label_column", None)
        return columns

    def card(self, cache: Cache) -> ModelCard:
        settings, folds = self.settings, self.splits.folds
        learnt = self.cohort.only({name for fold in folds for name in fold.train + fold.val}).slides
        slides = [slide.fingerprint(cache) for slide in learnt]
        patients = [slide.row.patient_id for slide in learnt]
        return ModelCard(
            model=settings.model,
            options=dict(settings.model_options or {}),
            target=self.splits.target,
            encoder=self.space.identity,
            tiling=self.space.tiling,
            end_to_end=settings.end_to_end,
            members=len(folds),
            error_rate=settings.error_rate,
            sensitivity=settings.sensitivity,
            level=settings.level,
            precision=precision_of(self.cohort.features.values()),
            columns=self.columns,
            divided_patients=len(self.splits.divided),
            trained_on=Fingerprints.of(slides, patients, worker_count(settings.workers)),
        )


def plan_run(
    settings: TrainSettings, space: FeatureSpace, cohort: Cohort, cache: Cache, warnings: Warnings
) -> TrainRun:
    """Split a checked cohort, and stop on any fault that has been found."""
    for bag in cohort.bags(settings.level):
        if fault := too_large(bag, settings.model, model_class(settings).traits.max_tiles):
            warnings.fault(fault.message)
    splits = checked_split(cohort, settings, cache, warnings)
    splits.target.check_sensitivity(settings.sensitivity)
    training = TrainRun(settings, space, cohort, splits)
    if training.ignored_sites:
        log.info(
            "Training will give less weight to features that differ between the "
            f"{training.ignored_sites} hospitals, as far as that helps in ones that it leaves out."
        )
    if (settings.model_options or {}).get("false_alarms"):
        if not splits.target.has_normal_label:
            warnings.add("false_alarms has no effect, because no class is normal.")
        elif settings.sensitivity:
            warnings.add("false_alarms has no effect, because --sensitivity sets the threshold.")
    return training


def recorded_settings(settings: StudySettings, space: FeatureSpace | None) -> dict[str, Any]:
    """The settings as `run.json` has them, with the values that were left open resolved."""
    return settings.recorded(
        classes=as_names(settings.classes),
        folds=settings.fold_count,
        precision=settings.precision or "auto",
        **({"encoder": space.identity.name, **asdict(space.tiling)} if space else {}),
    )


def needed_first(cohort: Cohort, end_to_end: bool) -> Cohort:
    """The slides to encode before training. End to end, test slides wait for the new encoder."""
    later = "test" if end_to_end else None
    return cohort.only([slide.slide_id for slide in cohort.slides if slide.row.split != later])
