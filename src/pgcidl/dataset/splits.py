"""Splitting a cohort: its target, its bags and its folds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from pgcidl._console import Warnings, log, progress
from pgcidl._errors import PgcidlError
from pgcidl.compute.cache import Cache
from pgcidl.dataset.cohort import Cohort
from pgcidl.dataset.folds import Fold, make_folds
from pgcidl.dataset.leaks import check_copies
from pgcidl.dataset.sites import warn_if_site_predicts_label
from pgcidl.models.origin import Origin
from pgcidl.settings import SplitSettings
from pgcidl.targets.base import Target, Truth
from pgcidl.targets.registry import kind_of


@dataclass(frozen=True)
class Splits:
    """What to predict, and which slides train, validate and test each fold's model.

    `truths` has the parsed label of each slide outside the test split. `bag_of` names each slide's
    bag: its own id, or its patient's. `origins` are by those names.
    """

    target: Target
    folds: tuple[Fold, ...]
    truths: Mapping[str, Truth]
    bag_of: Mapping[str, str]
    origins: Mapping[str, Origin]

    @cached_property
    def slides_of(self) -> Mapping[str, Sequence[str]]:
        bags = defaultdict(list)
        for slide_id in sorted(self.bag_of):
            bags[self.bag_of[slide_id]].append(slide_id)
        return dict(bags)

    def truths_of(self, slide_ids: Sequence[str]) -> dict[str, Truth]:
        """The parsed labels of these slides' bags, by the bags' names."""
        return {self.bag_of[slide_id]: self.truths[slide_id] for slide_id in slide_ids}


def split(cohort: Cohort, settings: SplitSettings, warnings: Warnings) -> Splits:
    """Make the splits. Test slides' labels play no part, not even in the list of classes."""
    if not (rows := [slide.row for slide in cohort.usable]):
        raise PgcidlError(f"No slide can be used. {cohort.slides[0].error}")
    labels = {row.slide_id: row.label for row in rows if row.split != "test"}
    target = kind_of(vars(settings)).from_labels(list(labels.values()), settings, warnings)
    strata = {slide_id: target.stratum(label) for slide_id, label in labels.items()}
    rows = [replace(row, label=strata.get(row.slide_id, "")) for row in rows]
    warn_if_site_predicts_label([row for row in rows if row.split != "test"], warnings)
    by_patient = settings.level == "patient"
    bag_of = {row.slide_id: row.patient_id if by_patient else row.slide_id for row in rows}
    return Splits(
        target,
        make_folds(rows, settings.fold_count, settings.seed, warnings, settings.split_by),
        truths={slide_id: target.truth(label) for slide_id, label in labels.items()},
        bag_of=bag_of,
        origins={bag_of[row.slide_id]: Origin(row.patient, row.site) for row in rows},
    )


def checked_split(
    cohort: Cohort, settings: SplitSettings, cache: Cache, warnings: Warnings
) -> Splits:
    """Make and announce the splits. Stop on any fault so far, and on copies that would leak."""
    with warnings.noting_fault():
        splits = split(cohort, settings, warnings)
    warnings.stop_on_faults()
    fingerprints = {}
    with progress("Fingerprinting slides", len(cohort.usable)) as advance:
        for slide in cohort.usable:
            fingerprints[slide.slide_id] = slide.fingerprint(cache)
            advance(1)
    check_copies(fingerprints, splits.folds, warnings)
    labels = [bag[0].row.label for bag in cohort.bags(settings.level)]
    for line in splits.target.announce(labels, settings.level):
        log.info(line)
    first, count = splits.folds[0], len(splits.folds)
    log.info(
        f"{f'{count} folds; the first has' if count > 1 else 'One split:'} {len(first.train)} "
        f"training, {len(first.val)} validation and {len(first.test)} test slides."
    )
    return splits
