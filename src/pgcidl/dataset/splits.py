"""Splitting a cohort: its target, its bags and its folds."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pgcidl._console import log, progress
from pgcidl._errors import PgcidlError
from pgcidl._names import some_of
from pgcidl._notices import DIVIDED_PATIENTS, Notice, Notices
from pgcidl.compute.cache import Cache
from pgcidl.dataset.assignments import divided_patients
from pgcidl.dataset.cohort import Cohort
from pgcidl.dataset.folds import Fold, make_folds, title_of
from pgcidl.dataset.leaks import check_copies
from pgcidl.dataset.tables.rows import Row
from pgcidl.evaluation.chance import LEVEL
from pgcidl.evaluation.scores import numbered, site_alone
from pgcidl.models.training_set import Origin
from pgcidl.outlines.corrections import is_corrections
from pgcidl.results.answers import Truth
from pgcidl.settings import SplitSettings, StudySettings
from pgcidl.targets.base import Labels, Target
from pgcidl.targets.classes import Classes
from pgcidl.targets.registry import kind_of

_NOTABLE_SHARE = 0.2  # of the way from chance to a perfect score


@dataclass(frozen=True)
class Splits:
    """What to predict, and which slides train, validate and test each fold's model.

    `truths` has the parsed label of each slide outside the test split. `bag_of` names each slide's
    bag: its own id, or its patient's. `origins` are by those names. `divided` has the patients
    whom the given splits were allowed to divide. The `corrected` slides train every fold.
    """

    target: Target
    folds: tuple[Fold, ...]
    truths: Mapping[str, Truth]
    bag_of: Mapping[str, str]
    origins: Mapping[str, Origin]
    divided: tuple[str, ...] = ()
    corrected: tuple[str, ...] = ()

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
        truths = self.target.objective.for_loss([*self.truths.values()], training)
        return replace(self, truths=dict(zip(self.truths, truths, strict=True)))


def split(cohort: Cohort, settings: StudySettings, notices: Notices) -> Splits:
    """Make the splits. Test slides' labels play no part, not even in the list of classes."""
    rows = [slide.row for slide in cohort.usable]
    if not rows:
        raise PgcidlError(f"No slide can be used. {cohort.slides[0].error}")
    corrected = _corrected(cohort, notices)
    known = [row for row in rows if row.split != "test" or row.slide_id in corrected]
    labels = kind_of(settings).learn([row.label for row in known], settings.target, notices)
    if isinstance(labels, Classes):
        labels = replace(labels, is_outlined=any(slide.outline for slide in cohort.slides))
    target = labels.target()
    truths = {row.slide_id: labels.parse(row.label) for row in known}
    _note_confounding([row for row in known if row.site], target, settings.split, notices)
    rows = [row if row.slide_id in truths else replace(row, label="") for row in rows]
    by_patient = settings.split.level == "patient"
    bag_of = {row.slide_id: row.patient_id if by_patient else row.slide_id for row in rows}
    folds = _checked_folds(rows, labels, settings, notices)
    return Splits(
        target,
        tuple(_learning_from(corrected | _scarce_outlines(cohort, fold), fold) for fold in folds),
        truths=truths,
        bag_of=bag_of,
        origins={bag_of[row.slide_id]: Origin(row.patient, row.site) for row in rows},
        divided=_divided(rows, settings.split, notices),
        corrected=tuple(sorted(corrected)),
    )


def _note_confounding(
    rows: Sequence[Row], target: Target, settings: SplitSettings, notices: Notices
) -> None:
    """Say if the site alone predicts the labels of other patients, notably and beyond chance."""
    scores = target.scores
    truth = np.array([target.labels.parse(row.label) for row in rows])
    found = site_alone(scores, truth, numbered(rows, "site"), numbered(rows, "patient"))
    notable = scores.chance + _NOTABLE_SHARE * (1 - scores.chance)
    if not found or found.p >= LEVEL or found.value < notable:
        return
    strata = target.labels.strata([row.label for row in rows])
    pairs = {(row.site, stratum) for row, stratum in zip(rows, strata, strict=True)}
    remedies = []
    if len(pairs) > len({site for site, _ in pairs}):
        remedies.append("go by the score within sites")
    if min(Counter(stratum for _, stratum in pairs).values()) > 1:
        remedies.append("test on other sites with --split-by site")
    notice = Notice(
        "site_predicts_label",
        "The site alone predicts the labels of held-out patients: "
        f"{scores.main_title} {found.value:.2f}. A model can reach that from stain "
        "or scanner without looking at the tissue.",
        f"{', or '.join(remedies) or 'add sites that have more than one label'}.".capitalize(),
        "caution",
        about_model=True,
    )
    if settings.split_by != "patient":
        remedy = "Testing on other sites, as here, allows for that."
        notice = replace(notice, remedy=remedy, severity="note")
    notices.add(notice)


def _corrected(cohort: Cohort, notices: Notices) -> set[str]:
    """The slides whose map a reader has corrected in the viewer, with their patients' others."""
    patients = {s.row.patient for s in cohort.usable if s.outline and is_corrections(s.outline)}
    slides = [slide.row for slide in cohort.usable if slide.row.patient in patients]
    what = "Corrected slides, and their patients' others, train every fold and are not scored"
    notices.about("corrected", [row.slide_id for row in slides], what)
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
    val = tuple(name for name in fold.val if name not in slides)
    test = tuple(name for name in fold.test if name not in slides)
    train = tuple(sorted({*fold.train, *slides}))
    return Fold(fold.name, train, val, test, fold.val_is_borrowed and bool(val))


def _checked_folds(
    rows: Sequence[Row], labels: Labels, settings: StudySettings, notices: Notices
) -> tuple[Fold, ...]:
    def strata(some: Sequence[Row]) -> list[list[str]]:
        return [[name] for name in labels.strata([row.label for row in some])]

    wanted = settings.split
    folds = make_folds(
        rows,
        settings.fold_count,
        wanted.seed,
        notices,
        wanted.split_by,
        strata if labels.is_number else None,
        wanted.allow_patient_overlap,
    )
    label_of = {row.slide_id: row.label for row in rows}
    for fold in folds:
        training = [label_of[name] for name in fold.train]
        test = [label_of[name] for name in fold.test]
        # A test split's labels are not looked at, and a small site cannot help what it lacks.
        is_judged = test and all(test) and wanted.split_by == "patient"
        labels.check_fold(title_of(fold, folds), training, test if is_judged else None)
    return folds


def _divided(rows: Sequence[Row], settings: SplitSettings, notices: Notices) -> tuple[str, ...]:
    divided = tuple(divided_patients(rows))
    if divided and settings.level == "patient":
        raise PgcidlError(
            "With --level patient, and for survival, a patient's slides are one bag, which no "
            f"split can divide: {some_of(divided)}. Keep each patient's slides together."
        )
    if divided:
        notices.add(replace(DIVIDED_PATIENTS, slides=divided))
    return divided


def checked_split(
    cohort: Cohort, settings: StudySettings, cache: Cache, notices: Notices
) -> Splits:
    """Make and announce the splits. Stop on any fault so far, and on copies that would leak."""
    with notices.noting_fault():
        splits = split(cohort, settings, notices)
    notices.stop_on_faults()
    fingerprints = {}
    with progress("Fingerprinting slides", len(cohort.usable)) as advance:
        for slide in cohort.usable:
            fingerprints[slide.slide_id] = slide.fingerprint(cache)
            advance(1)
    check_copies(fingerprints, splits.folds, notices)
    level = settings.split.level
    labels = [bag[0].row.label for bag in cohort.bags(level)]
    for line in splits.target.labels.announce(labels, level):
        log.info(line)
    first, *others = splits.folds
    which = f"{len(splits.folds)} folds; the first has" if others else "One split:"
    sides = f"{len(first.train + first.val)} training"
    if first.val and not first.val_is_borrowed:
        sides = f"{len(first.train)} training, {len(first.val)} validation"
    log.info(f"{which} {sides} and {len(first.test)} test slides.")
    return splits
