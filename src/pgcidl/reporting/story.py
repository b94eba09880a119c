"""What is said of a finished run: the one source of the console, the pages and the model card."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from pgcidl._names import counted, listed
from pgcidl._notices import LEAKS, Notice, gravest_first
from pgcidl.evaluation.intervals import Estimate
from pgcidl.evaluation.maps import TITLES
from pgcidl.evaluation.scores import Scoring
from pgcidl.formats import Record, as_record
from pgcidl.results.answers import Answer, ClassAnswer, Prediction
from pgcidl.runs.card import Tested
from pgcidl.runs.layout import OVERVIEW_FILE, SLIDES_FOLDER
from pgcidl.runs.run import FinishedRun
from pgcidl.runs.slides import SlideRecords
from pgcidl.runs.tables import read_predictions

FEWEST_FOR_INTERVAL = 10  # patients; resampling fewer gives an interval that is too narrow
_FEW_PATIENTS = 50
_MOST_CLASSES_LISTED = 4
_MOST_ANSWERS = 20
_CONFIDENT = 0.85
_SPLIT_BY = {
    "patient": "folds",
    "site": "folds that kept each site whole",
    "leave-one-site-out": "folds that each left one site out",
}


@dataclass(frozen=True)
class Story:
    """A run's record, and the content of its `metrics.json`."""

    run: FinishedRun
    metrics: Record

    @classmethod
    def open(cls, folder: Path) -> Self:
        run = FinishedRun.open(folder)
        return cls(run, run.metrics())

    @property
    def scoring(self) -> Scoring:
        """What the metrics count."""
        metrics = self.metrics
        return replace(
            self.run.scoring, level=metrics["level"], include_seen=metrics["include_seen"]
        )

    def scored_rows(self) -> list[Prediction]:
        return self.scoring.scored(read_predictions(self.run))

    def first_answers(self) -> tuple[list[list[str]], int]:
        """The first slides' ids, answers and lines on trust, and the count of the others."""
        names = [row.slide_id for row in read_predictions(self.run) if row.answer]
        slides = map(SlideRecords(self.run).read, names[:_MOST_ANSWERS])
        rows = [[s.slide_id, s.answer.describe(), slide_trust(s.answer, s.notices)] for s in slides]
        return rows, len(names) - len(rows)

    @property
    def has_only_answers(self) -> bool:
        """Whether it predicted slides, and had no labels to score them by."""
        return not self.run.training and not self.metrics["n"]

    @property
    def has_maps(self) -> bool:
        return any((self.run.folder / SLIDES_FOLDER).glob(f"*/{OVERVIEW_FILE}"))

    @property
    def warning(self) -> str:
        return grave_warning(self.notices)

    @cached_property
    def notices(self) -> list[Notice]:
        """All notices, the gravest first. A test on new slides outranks the model's earlier one."""
        found = [as_record(notice, Notice) for notice in self.metrics["notices"]]
        score = self.metrics[self.run.target.scores.main]["value"]
        is_tested_anew = not self.run.training and score is not None
        for notice in self.run.notices:
            if is_tested_anew and notice.about_model and notice.is_grave:
                notice = replace(notice, severity="caution")
            found.append(notice)
        return gravest_first(found)

    @cached_property
    def tested(self) -> Tested | None:
        """The main score, if there is one, with the caveats that go wherever the model does."""
        metrics = self.metrics
        scores = self.run.target.scores
        main = metrics[scores.main]
        if main["value"] is None:
            return None
        caveats = [n for n in self.notices if n.about_model and n.severity != "note"]
        return Tested(
            name=scores.main_title,
            value=main["value"],
            ci=main["ci"],
            count=metrics["n"],
            patients=metrics["n_patients"],
            level=metrics["level"],
            caveats=tuple(replace(notice, slides=()) for notice in caveats),
            has_later_table=bool(metrics["table"]),
        )

    @property
    def headline(self) -> tuple[str, str]:
        """The result and how far to trust it. If it cannot be relied on, that comes first."""
        if self.warning:
            earlier = "" if self.run.training else tested_sentence(self.run.model.tested)
            return self.warning, f"{self._result()} {earlier}".strip()
        return self._result(), self._trust()

    @property
    def estimates(self) -> dict[str, Estimate]:
        """The scores that a reader sees first, by their titles."""
        metrics = self.metrics
        scores = self.run.target.scores
        found = {title: metrics[name] for name, title in scores.headlines.items()}
        if metrics["within_sites"]:
            title = scores.main_title
            found[f"{title} within sites"] = metrics["within_sites"][scores.main]
        return found

    @property
    def further_estimates(self) -> dict[str, Estimate]:
        """Those that follow in the console: of the maps, the risk groups and the covariates."""
        titles = TITLES | {"hazard_ratio": "Hazard ratio"}
        found = {title: self.metrics[n] for n, title in titles.items() if n in self.metrics}
        if covariates := self.metrics["covariates"]:
            found["Covariates alone"] = covariates["covariates_alone"]
            found["With the slides"] = covariates["together"]
            found["The slides add"] = covariates["added"]
        return found

    @property
    def design(self) -> str:
        """How a training run's model was tested."""
        run = self.run
        folds = run.splits
        assert run.training
        if run.training.has_given_splits and len(folds) > 1:
            return (
                f"It was trained and tested on each of {len(folds)} given splits. A slide that "
                "several of them tested got their joint prediction."
            )
        if run.scoring.cross_validated:
            kind = _SPLIT_BY[run.training.split_by]
            return (
                f"It was cross-validated in {len(folds)} {kind}, and the predictions were pooled."
            )
        fold, *others = folds
        if others:
            return f"{len(folds)} folds' models together predicted {len(fold.test)} test slides."
        if run.training.has_inner_folds:
            learnt = len(fold.train + fold.val)
            return f"{learnt} slides trained the model and {len(fold.test)} tested it."
        return (
            f"{len(fold.train)} slides trained the model, {len(fold.val)} validated it and "
            f"{len(fold.test)} tested it."
        )

    def _result(self) -> str:
        metrics = self.metrics
        if self.tested is None:
            answered = sum(bool(row.answer) for row in read_predictions(self.run))
            sentences = [f"The model answered for {counted(answered, 'slide')}."]
        else:
            sentences = [self._score_sentence(self.tested), self._within_sites()]
        if metrics["n_failed"]:
            sentences.append(f"{counted(metrics['n_failed'], 'slide')} failed.")
        if metrics["table"]:
            sentences.append(f"The labels are from {metrics['table']}, given to evaluate.")
        return " ".join(filter(None, sentences))

    def _score_sentence(self, score: Tested) -> str:
        """For classes, each is counted by itself, so that a common one cannot flatter."""
        confusion = self.metrics.get("confusion")
        if not confusion:
            return f"{score_text(score)}."
        if len(confusion) > _MOST_CLASSES_LISTED:
            share = self.metrics["balanced_accuracy"]["value"]
            return (
                f"The model was right on {share:.0%} of a class's {score.level}s, on average: "
                f"{score_text(score)}."
            )
        counts = []
        for index, name in enumerate(self.run.target.outputs):
            total = sum(confusion[index])
            among = f"{total:,}" if index else counted(total, score.level)
            counts.append(f"{confusion[index][index]:,} of {among} labelled {name}")
        value = _value_text(score.value, score.ci, score.patients)
        return f"The model was right on {listed(counts)}: {score.name} {value}."

    def _within_sites(self) -> str:
        within = self.metrics["within_sites"]
        if not within:
            return ""
        found = within[self.run.target.scores.main]
        if found["value"] is None:
            return "Within sites it is undefined, as no site has labels that differ."
        patients = self.metrics["n_patients"]
        value = _value_text(found["value"], found["ci"], patients, "")
        if not has_interval(found["ci"], patients):
            return f"Within sites it is {value}, perhaps from very few comparisons."
        return f"Within sites it is {value}."

    def _trust(self) -> str:
        run = self.run
        patients = self.metrics["n_patients"]
        if self.tested is None:
            return "" if run.training else tested_sentence(run.model.tested)
        for notice in self.notices:
            if notice.code in LEAKS:
                return f"Take care. {notice.sentence}"
        if patients < _FEW_PATIENTS:
            return f"Take it as a first hint: it rests on only {counted(patients, 'patient')}."
        if not run.training:
            return f"This is a test on new slides. {tested_sentence(run.model.tested)}"
        if run.training.split_by != "patient":
            return "The model had not seen these hospitals, so this is a fair guide to a new one."
        return (
            "The model had not seen these patients. Expect it to do less well in another hospital."
        )


def grave_warning(notices: Iterable[Notice]) -> str:
    """The sentences that say why a result cannot be relied on, or "" if nothing does."""
    causes = dict.fromkeys(notice.sentence for notice in notices if notice.is_grave)
    return " ".join(["Do not rely on it.", *causes]) if causes else ""


def shared_warning(stories: Iterable[Story]) -> str:
    """The grave warning that holds for each of several runs, though for slides of its own."""
    first, *others = stories
    shared = first.notices
    for story in others:
        causes = {notice.text for notice in story.notices if notice.is_grave}
        shared = [notice for notice in shared if notice.text in causes]
    return grave_warning(shared)


def shared_notices(
    stories: Mapping[str, Story], earlier: Iterable[Notice]
) -> tuple[list[Notice], dict[str, list[Notice]]]:
    """The notices that several runs all have, with the `earlier` ones, and each run's others."""
    first, *others = stories.values()
    common = [notice for notice in first.notices if all(notice in s.notices for s in others)]
    shared = gravest_first([*earlier, *common])
    return shared, {name: [n for n in s.notices if n not in shared] for name, s in stories.items()}


def has_interval(ci: Sequence[float] | None, patients: int) -> bool:
    """Whether an interval is shown, in any table, figure or sentence."""
    return ci is not None and ci[0] < ci[1] and patients >= FEWEST_FOR_INTERVAL


def interval_text(ci: Sequence[float] | None, patients: int) -> str:
    """The interval, or why there is none."""
    if not ci:
        return ""
    if has_interval(ci, patients):
        return f"{ci[0]:.3f} to {ci[1]:.3f}"
    return "too few for an interval" if patients < FEWEST_FOR_INTERVAL else "no spread, no interval"


def _value_text(
    value: float, ci: Sequence[float] | None, patients: int, title: str = "95% interval "
) -> str:
    if ci and has_interval(ci, patients):
        return f"{value:.2f} ({title}{ci[0]:.2f} to {ci[1]:.2f})"
    return f"{value:.2f}"


def score_text(score: Tested) -> str:
    value = _value_text(score.value, score.ci, score.patients)
    return f"{score.name} {value} on {counted(score.count, score.level)}"


def tested_sentence(score: Tested | None) -> str:
    if score is None:
        return "The model does not record how well it did when it was tested."
    table = ", by a table that was given after training" if score.has_later_table else ""
    return f"When it was tested, the model had {score_text(score)}{table}."


def slide_trust(answer: Answer, notices: Iterable[Notice]) -> str:
    """How far to trust one slide's answer."""
    if warning := grave_warning(notices):
        return warning
    if len(answer.could_be) > 1:
        return f"Uncertain: it could be {' or '.join(answer.could_be)}."
    if answer.could_be and answer.confidence >= _CONFIDENT:
        return "The model is confident, though it can be wrong."
    if answer.could_be:
        return f"Likely, but about {10 * (1 - answer.confidence):.0f} in 10 such answers are wrong."
    if isinstance(answer, ClassAnswer):
        return "Too few slides trained the model to say how sure this is."
    return "One slide's estimate is rough."
