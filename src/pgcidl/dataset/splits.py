"""Splitting a cohort: its target, its bags and its folds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from pgcidl._console import Warnings, log, progress
from pgcidl._errors import PgcidlError
from pgcidl._names import some_of
from pgcidl.compute.cache import Cache
from pgcidl.dataset.cohort import Cohort
from pgcidl.dataset.folds import Fold, divided_patients, make_folds, title_of
from pgcidl.dataset.leaks import check_copies
from pgcidl.dataset.sites import warn_if_site_predicts_label
from pgcidl.dataset.tables.rows import Row
from pgcidl.models.summary import Origin
from pgcidl.outlines.corrections import is_corrections
from pgcidl.settings import SplitSettings
from pgcidl.targets.base import Target, Truth
from pgcidl.targets.classes import Classes
from pgcidl.targets.registry import kind_of


@dataclass(frozen=True)
class Splits:
    """What to predict, and which slides train, validate and test each fold's model.

    `truths` has the parsed label of each slide outside the test split. `bag_of` names each slide's
    bag: its own id, or its patient's. `origins` are by those names. `divided` has the patients
    whom the given splits were allowed to divide.
    """

    target: Target
    folds: tuple[Fold, ...]
    truths: Mapping[str, Truth]
    bag_of: Mapping[str, str]
    origins: Mapping[str, Origin]
    divided: tuple[str, ...] = ()

    @cached_property
    def slides_of(self) -> Mapping[str, Sequence[str]]:
        bags = defaultdict(list)
        for slide_id in sorted(self.bag_of):
            bags[self.bag_of[slide_id]].append(slide_id)
        return dict(bags)

    def truths_of(self, slide_ids: Sequence[str]) -> dict[str, Truth]:
        """The parsed labels of these slides' bags, by the bags' names."""
        return {self.bag_of[slide_id]: self.truths[slide_id] for slide_id in slide_ids}

    def for_loss(self, fold: Fold) -> "Splits":
        """The splits with `truths` as this fold's loss takes them, by its own slides' labels."""
        training = [*self.truths_of(fold.train + fold.val).values()]
        truths = self.target.for_loss([*self.truths.values()], training)
        return replace(self, truths=dict(zip(self.truths, truths, strict=True)))


def split(cohort: Cohort, settings: SplitSettings, warnings: Warnings) -> Splits:
    """Make the splits. Test slides' labels play no part, not even in the list of classes."""
    if not (rows := [slide.row for slide in cohort.usable]):
        raise PgcidlError(f"No slide can be used. {cohort.slides[0].error}")
    corrected = _corrected(cohort, warnings)
    labels = {r.slide_id: r.label for r in rows if r.split != "test" or r.slide_id in corrected}
    target = kind_of(settings).from_labels(list(labels.values()), settings, warnings)
    if isinstance(target, Classes):
        target = replace(target, is_outlined=any(slide.outline for slide in cohort.slides))
    rows = [replace(row, label=labels.get(row.slide_id, "")) for row in rows]
    known = [row for row in rows if row.slide_id in labels]
    strata = zip(known, target.strata(list(labels.values())), strict=True)
    warn_if_site_predicts_label(
        [replace(row, label=name) for row, name in strata], warnings, settings.split_by != "patient"
    )
    by_patient = settings.level == "patient"
    bag_of = {row.slide_id: row.patient_id if by_patient else row.slide_id for row in rows}
    return Splits(
        target,
        tuple(
            _learning_from(corrected | _scarce_outlines(cohort, fold), fold)
            for fold in _checked_folds(rows, target, settings, warnings)
        ),
        truths={slide_id: target.truth(label) for slide_id, label in labels.items()},
        bag_of=bag_of,
        origins={bag_of[row.slide_id]: Origin(row.patient, row.site) for row in rows},
        divided=_divided(rows, settings, warnings),
    )


def _corrected(cohort: Cohort, warnings: Warnings) -> set[str]:
    """The slides whose map a reader has corrected in the viewer, with their patients' others."""
    patients = {s.row.patient for s in cohort.usable if s.outline and is_corrections(s.outline)}
    slides = [slide.row for slide in cohort.usable if slide.row.patient in patients]
    what = "Corrected slides, and their patients' others, train every fold and are not scored"
    warnings.about([row.slide_id for row in slides], what)
    if unlabelled := [row.slide_id for row in slides if not row.label]:
        raise PgcidlError(f"A corrected slide needs a label to train on: {some_of(unlabelled)}.")
    return {row.slide_id for row in slides}


def _scarce_outlines(cohort: Cohort, fold: Fold) -> set[str]:
    """The outlined patients' slides among borrowed validation slides, if others can stand in.

    Validation slides never train an encoder, and a few outlines are too dear to spend on them.
    """
    val = cohort.only(fold.val if fold.val_is_borrowed else ()).slides
    patients = {slide.row.patient for slide in val if slide.outline}
    others = [slide for slide in val if slide.row.patient not in patients]
    has_all_labels = {slide.row.label for slide in others} == {slide.row.label for slide in val}
    if not has_all_labels or 2 * len(others) < len(val):
        return set()
    return {slide.slide_id for slide in val if slide.row.patient in patients}


def _learning_from(slides: set[str], fold: Fold) -> Fold:
    val, test = (tuple(n for n in side if n not in slides) for side in (fold.val, fold.test))
    train = tuple(sorted({*fold.train, *slides}))
    return Fold(fold.name, train, val, test, fold.val_is_borrowed and bool(val))


def _checked_folds(
    rows: Sequence[Row], target: Target, settings: SplitSettings, warnings: Warnings
) -> tuple[Fold, ...]:
    def strata(own: Sequence[Row]) -> list[list[str]]:
        return [[name] for name in target.strata([row.label for row in own])]

    count, seed, split_by = settings.fold_count, settings.seed, settings.split_by
    own, allowed = strata if target.is_number else None, settings.allow_patient_overlap
    folds = make_folds(rows, count, seed, warnings, split_by, own, allowed)
    labels = {row.slide_id: row.label for row in rows}
    for fold in folds:
        training, test = ([labels[name] for name in side] for side in (fold.train, fold.test))
        # A test split's labels are not looked at, and a small site cannot help what it lacks.
        is_judged = test and all(test) and split_by == "patient"
        target.check_fold(title_of(fold, folds), training, test if is_judged else None)
    return folds


def _divided(rows: Sequence[Row], settings: SplitSettings, warnings: Warnings) -> tuple[str, ...]:
    if (divided := list(divided_patients(rows))) and settings.level == "patient":
        raise PgcidlError(
            "With --level patient, and for survival, a patient's slides are one bag, which no "
            f"split can divide: {some_of(divided)}. Keep each patient's slides together."
        )
    what = "The given splits divide some patients, so the metrics are too good"
    warnings.about(divided, what, "This was allowed by --allow-patient-overlap.")
    return tuple(divided)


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
    which = f"{count} rounds of training (folds); the first has" if count > 1 else "One split:"
    log.info(
        f"{which} {len(first.train)} training, {len(first.val)} validation and "
        f"{len(first.test)} test slides."
    )
    return splits
