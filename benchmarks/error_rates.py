"""How often each printed statistic errs on simulated cohorts, and how often it finds a real effect.

The learner is a difference of means, or its like for a number. It is trained on another cohort of
the same design, or cross-validated in five folds of patients. A patient's slides share 64% of their
variance. An interval errs if it misses the learner's score on a large new cohort.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple
from unittest import mock

import numpy as np
from scipy.stats import false_discovery_control

from pgcidl.evaluation import comparing, subgroups, survival
from pgcidl.evaluation.calibration import Calibration, LabelledLogits
from pgcidl.evaluation.calibration_line import SLOPE, linear_line, logistic_line
from pgcidl.evaluation.chance import LEVEL, p_against_chance, reconcile
from pgcidl.evaluation.classification import ClassScores, macro_auc
from pgcidl.evaluation.intervals import estimate, exact_if_perfect, widen_near_perfect
from pgcidl.evaluation.regression import NumberScores
from pgcidl.evaluation.scores import Scores, site_alone

FOLDS = 5


@dataclass(frozen=True)
class Design:
    """A kind of cohort. With several `sites`, the site shifts both the labels and the features."""

    name: str
    score: str = "auc"
    patients: int = 100
    slides: tuple[int, int] = (1, 1)
    classes: int = 2
    positive_share: float = 0.5
    is_mixed: bool = False
    sites: int = 1
    width: int = 4
    cross_validated: bool = False
    effect: float = 1.0

    def __str__(self) -> str:
        if self.cross_validated:
            return f"{self.name}; 5 folds, {self.width} features"
        return f"{self.name}; external"

    @property
    def scores(self) -> Scores:
        classes = ClassScores(tuple(map(str, range(self.classes))))
        kinds = classes, NumberScores(), survival.SurvivalScores(horizon=1)
        return next(kind for kind in kinds if kind.main == self.score)

    def in_folds(self, width: int = 128) -> "Design":
        return replace(self, width=max(width, self.classes), cross_validated=True)


BALANCED = Design("50 v 50")
RARE = Design("6 v 94", positive_share=0.06, effect=2.5)
FEW = Design("8 v 8, 1 to 23 slides", patients=16, slides=(1, 23), effect=2.5)
FEW_UNEVEN = replace(FEW, name="4 v 12, 1 to 23 slides", positive_share=0.25)
MIXED = replace(FEW, name="16 patients, 1 to 23 slides, mixed labels", is_mixed=True)
THREE = Design("3 classes in 99", patients=99, classes=3)
TWENTY = Design("20 classes of 3", patients=60, classes=20, width=20, effect=5)
NUMBER = Design("100 numbers", "pearson_r", effect=0.7)
SURVIVAL = Design("100 times to an event", "c_index", effect=1.5)
THREE_SLIDES = Design("20 v 20, 3 slides", patients=40, slides=(3, 3), effect=1.3)
DESIGNS = BALANCED, RARE, FEW, FEW_UNEVEN, MIXED, THREE, TWENTY, NUMBER, SURVIVAL


class Cohort(NamedTuple):
    truth: np.ndarray
    residuals: np.ndarray
    features: np.ndarray
    patients: np.ndarray
    sites: np.ndarray


class Outcome(NamedTuple):
    """Whether a study claimed an effect, and whether its interval or set missed the truth."""

    found: float = np.nan
    missed: float = np.nan


def draw(design: Design, rng: np.random.Generator) -> Cohort:
    slides = rng.integers(*design.slides, design.patients, endpoint=True)
    patients = np.arange(design.patients).repeat(slides)
    sites = rng.integers(design.sites, size=design.patients)
    shifts = (sites - (design.sites - 1) / 2) * 3 / design.sites
    latent = shifts + rng.normal(size=design.patients)
    truth, residuals, signal = labels(design, latent, patients, rng)

    def noise(groups: np.ndarray) -> np.ndarray:
        return rng.standard_normal((groups.max() + 1, design.width), np.float32)[groups]

    shared = noise(patients)
    if design.is_mixed:  # a patient's slides of one class are more alike than the others
        shared = (shared + noise(2 * patients + truth)) / np.sqrt(2)
    features = 0.8 * shared + 0.6 * noise(np.arange(len(patients)))
    features[:, : signal.shape[1]] += design.effect * signal
    features[:, -1] += shifts[patients]
    return Cohort(truth, residuals, features, patients, sites[patients])


def labels(
    design: Design, latent: np.ndarray, patients: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each slide's truth and residuals, and the signal that its features carry."""
    if design.score == "pearson_r":
        return latent, latent[:, None] - latent.mean(), latent[:, None]
    if design.score == "c_index":
        event, censoring = rng.exponential(size=(2, len(latent)))
        event *= np.exp(-latent)
        truth = np.c_[np.minimum(event, 2 * censoring), event < 2 * censoring]
        residuals = truth[:, 1] - survival.cumulative_hazard(truth, truth[:, 0])
        return truth, residuals[:, None], latent[:, None]
    latent = latent[patients] + 0.7 * rng.normal(size=len(patients)) if design.is_mixed else latent
    quantiles = (latent.argsort().argsort() + 0.5) / len(latent)
    if design.classes == 2:
        truth = (quantiles < design.positive_share).astype(int)
    else:
        truth = (quantiles * design.classes).astype(int)
    truth = truth if design.is_mixed else truth[patients]
    has_class = np.eye(design.classes)[truth]
    shares = has_class.mean(0)
    return truth, (has_class - shares) / (shares * (1 - shares)), has_class - shares


def learn(cohort: Cohort, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
    residuals = cohort.residuals[rows]
    return cohort.features[rows].T @ (residuals - residuals.mean(0))


def predict(
    design: Design, cohort: Cohort, rng: np.random.Generator
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The held-out predictions, and the weights of the models that gave them."""
    if not design.cross_validated:
        weights = learn(draw(design, rng))
        return cohort.features @ weights, [weights]
    strata = cohort.truth if design.score == "auc" else cohort.residuals[:, 0] > 0
    strata = np.bincount(cohort.patients, strata) / np.bincount(cohort.patients)
    folds = np.lexsort((rng.random(len(strata)), strata)).argsort()[cohort.patients] % FOLDS
    models = [learn(cohort, folds != fold) for fold in range(FOLDS)]
    return (cohort.features @ np.array(models))[folds, np.arange(len(folds))], models


@functools.cache
def population(design: Design) -> Cohort:
    return draw(replace(design, patients=6000 // design.slides[1]), np.random.default_rng(1))


def chance_p(design: Design, cohort: Cohort, values: np.ndarray) -> float:
    return p_against_chance(cohort.residuals, values, cohort.patients, design.cross_validated)


def against_chance(design: Design, rng: np.random.Generator) -> Outcome:
    cohort = draw(design, rng)
    return Outcome(chance_p(design, cohort, predict(design, cohort, rng)[0]) < LEVEL)


def interval(
    design: Design, rng: np.random.Generator, name: str = "", is_within: bool = False
) -> Outcome:
    """A bootstrap interval. That of the main score is reconciled with its p."""

    def metric(cohort: Cohort) -> Callable:
        if is_within:
            return design.scores.within(cohort.sites)
        return design.scores.metrics[name or design.score].statistic

    cohort = draw(design, rng)
    values, models = predict(design, cohort, rng)
    score = estimate({"": metric(cohort)}, cohort.truth, values, cohort.patients)[""]
    if design.score == "auc":
        rarest = min(design.positive_share, 1 / design.classes) * design.patients
        score = exact_if_perfect(score, round(rarest))
    if design.score != "pearson_r":
        score = widen_near_perfect(score, design.patients)
    if not name and not is_within:
        score, _ = reconcile(score, chance_p(design, cohort, values), design.scores.chance)
    true = design.scores.chance
    if design.effect:
        new = population(design)
        once = np.ones((1, len(new.truth)))
        true = np.mean([metric(new)(once, new.truth, new.features @ model) for model in models])
    low, high = score["ci"]
    return Outcome(low > design.scores.chance, not low <= true <= high)


def between_models(design: Design, rng: np.random.Generator, share_of_effect: float = 0) -> Outcome:
    """Two models against a first, with Holm's correction. Each has features of its own."""
    cohort = draw(replace(design, effect=0), rng)
    signal = design.effect * (np.eye(2)[cohort.truth] - 0.5)
    values = []
    for share in (share_of_effect, share_of_effect, 1):
        features = rng.normal(size=cohort.features.shape)
        features[:, :2] += share * signal
        values.append(predict(design, cohort._replace(features=features), rng)[0])
    shared = cohort.patients, design.cross_validated
    with mock.patch.object(comparing, "PERMUTATIONS", 400):
        gaps = [
            comparing.paired_difference(macro_auc, cohort.truth, values[0], other, *shared)
            for other in values[1:]
        ]
    found = min(comparing.holm([gap.p for gap in gaps])) < LEVEL
    return Outcome(missed=found) if share_of_effect == 1 else Outcome(found)


def screen(design: Design, rng: np.random.Generator) -> Outcome:
    """Ten targets, of which three have the effect. It errs by its share of false discoveries."""
    is_real = (np.arange(10) < 3) & bool(design.effect)
    p_values = []
    for real in is_real:
        cohort = draw(design if real else replace(design, effect=0), rng)
        p_values.append(chance_p(design, cohort, predict(design, cohort, rng)[0]))
    found = false_discovery_control(p_values) < LEVEL
    return Outcome(found[:3].mean(), found[~is_real].sum() / max(1, found.sum()))


def log_rank(design: Design, rng: np.random.Generator) -> Outcome:
    cohort = draw(design, rng)
    is_high = predict(design, cohort, rng)[0][:, 0] > 0
    return Outcome(survival.log_rank(cohort.truth, is_high, design.cross_validated)["p"] < LEVEL)


def hazard_ratio(design: Design, rng: np.random.Generator, by_group: bool = True) -> Outcome:
    cohort = draw(design, rng)
    risks = predict(design, cohort, rng)[0][:, 0]
    predictor = risks > 0 if by_group else risks / risks.std()
    sites = cohort.sites if design.sites > 1 else None
    ratio = survival.hazard_ratio(cohort.truth, predictor, design.cross_validated, sites=sites)
    low, high = ratio["ci"] or (0, np.inf)
    return Outcome(not low <= 1 <= high)


def kaplan_meier(true: float, rng: np.random.Generator) -> Outcome:
    event, censoring = rng.exponential([[-1 / np.log(true)], [3]], (2, 25))
    outcomes = np.c_[np.minimum(event, censoring), event < censoring]
    ci = survival.kaplan_meier(outcomes).estimate(1)["ci"]
    return Outcome(missed=not ci[0] <= true <= ci[1]) if ci else Outcome()


def site_test(design: Design, rng: np.random.Generator) -> Outcome:
    cohort = draw(design, rng)
    sites = cohort.sites
    if not design.effect:
        sites = rng.integers(design.sites, size=design.patients)[cohort.patients]
    found = site_alone(design.scores, cohort.truth, sites, cohort.patients)
    return Outcome(bool(found and found.p < LEVEL))


def anova(design: Design, rng: np.random.Generator) -> Outcome:
    cohort = draw(design, rng)
    line = comparing.principal_plane(cohort.features)[:, 0]
    return Outcome(comparing.one_way_anova(line, cohort.truth, cohort.patients).p < LEVEL)


def between_groups(
    design: Design,
    rng: np.random.Generator,
    shares: tuple[float, ...] = (0.5, 0.5),
    by: str = "patient",
    is_unequal: bool = False,
) -> Outcome:
    """Groups that are drawn `by` patient or slide, or that follow the label or the site.

    If they are unequal, the first group's features are noise. Without a test there is no outcome.
    """
    cohort = draw(design, rng)
    groups = rng.choice(len(shares), len(cohort.truth), p=shares)
    if by == "label":  # a high label is three times as common in the second group
        groups = (rng.random(len(groups)) < 0.25 + 0.5 * (cohort.residuals[:, -1] > 0)).astype(int)
    if by != "slide":
        groups = cohort.sites if by == "site" else groups[cohort.patients]
    if is_unequal:
        noise = draw(replace(design, effect=0), rng).features
        cohort.features[groups == 0] = rng.permutation(noise)[: (groups == 0).sum()]
    values = predict(design, cohort, rng)[0].astype(float)
    samples = []
    for group in np.unique(groups):
        rows = groups == group
        sample = subgroups.Sample(cohort.truth[rows], values[rows], cohort.patients[rows])
        if not subgroups.why_too_small(sample, design.scores):
            samples.append(sample)
    test = subgroups.group_test(samples, design.scores)
    if test is None:
        return Outcome()
    return Outcome(found=test.p < LEVEL) if is_unequal else Outcome(missed=test.p < LEVEL)


def calibration_slope(design: Design, rng: np.random.Generator) -> Outcome:
    def slope(cohort: Cohort, values: np.ndarray) -> dict:
        shared = cohort.patients, design.cross_validated
        if design.score == "pearson_r":
            return linear_line(cohort.truth, values[:, 0], *shared)[SLOPE]
        logits = (values[:, 1] - values[:, 0]) / design.patients
        return logistic_line(cohort.truth == 1, logits, *shared)[SLOPE]

    cohort = draw(design, rng)
    values, models = predict(design, cohort, rng)
    ci = slope(cohort, values)["ci"]
    new = population(design)
    by_model = new.features @ np.array(models)
    rows = np.arange(len(new.truth))
    true = slope(new, by_model[rows % len(models), rows])["value"] if design.effect else 0
    return Outcome(ci[0] > 0, not ci[0] <= true <= ci[1]) if ci else Outcome()


def conformal_sets(design: Design, rng: np.random.Generator) -> Outcome:
    weights = learn(draw(design, rng)) / design.patients
    known = draw(design, rng)
    slides = list(map(LabelledLogits, (known.features @ weights).tolist(), known.truth))
    calibration = Calibration(slides, error_rate=0.1)
    new = draw(design, rng)
    sets = map(calibration.class_set, new.features @ weights)
    return Outcome(missed=np.mean([y not in held for y, held in zip(new.truth, sets, strict=True)]))


def rates(trial: Callable, design: object, studies: int) -> Outcome:
    """The mean outcome of some seeded studies."""
    rng = np.random.default_rng(0)
    outcomes = np.ma.masked_invalid([trial(design, rng) for _ in range(studies)])
    return Outcome(*outcomes.mean(0).filled(np.nan))


def error_on_noise(trial: Callable, design: Design, studies: int) -> float:
    found, missed = rates(trial, replace(design, effect=0), studies)
    return found if np.isnan(missed) else missed


def checks() -> Iterator[tuple[str, Callable, Design, int, int]]:
    """Each statistic's name, trial and design, and its studies on noise and with an effect."""
    for design in DESIGNS:
        for variant in (design, design.in_folds(4), design.in_folds()):
            yield "Test against chance", against_chance, variant, 1000, 100
    for design in (BALANCED, THREE_SLIDES, RARE, FEW, TWENTY, NUMBER, SURVIVAL):
        yield "Main score's interval", interval, design, 200, 200
    for design in (BALANCED, NUMBER):
        yield "Main score's interval", interval, design.in_folds(), 200, 200
    for design in (BALANCED, BALANCED.in_folds()):
        yield "Accuracy's interval", functools.partial(interval, name="accuracy"), design, 200, 200
    by_site = [
        replace(d, name=f"{d.name}, 10 sites", sites=10) for d in (BALANCED, NUMBER, SURVIVAL)
    ]
    for design in by_site:
        yield "Within-site interval", functools.partial(interval, is_within=True), design, 200, 200
    for design in (BALANCED, BALANCED.in_folds()):
        yield "Paired test, Holm", between_models, design, 200, 50
    equally_good = functools.partial(between_models, share_of_effect=1)
    yield "Paired test, equal models", equally_good, BALANCED.in_folds(), 0, 200
    yield "False discovery rate", screen, BALANCED.in_folds(), 200, 200
    for design in (SURVIVAL, SURVIVAL.in_folds(4), SURVIVAL.in_folds()):
        yield "Log-rank test", log_rank, design, 3000, 100
    for design in (SURVIVAL, SURVIVAL.in_folds(), by_site[2].in_folds()):
        yield "Hazard ratio of groups", hazard_ratio, design, 300, 50
    per_sd = functools.partial(hazard_ratio, by_group=False)
    yield "Hazard ratio per SD", per_sd, SURVIVAL.in_folds(), 300, 50
    for design in (*by_site, replace(FEW, name=f"{FEW.name}, 3 sites", sites=3)):
        yield "Site test", site_test, design, 1000, 50
    for design in (BALANCED, FEW, MIXED):
        yield "ANOVA", anova, design, 1000, 100
    yield from group_checks()
    for design in (BALANCED, THREE_SLIDES, RARE, NUMBER, BALANCED.in_folds(), NUMBER.in_folds()):
        yield "Calibration slope's interval", calibration_slope, design, 300, 300
    for design in (THREE, FEW):
        yield "90% conformal sets", conformal_sets, design, 100, 100


def group_checks() -> Iterator[tuple[str, Callable, Design, int, int]]:
    """With an effect, equal groups have the same true score, and it is above chance."""
    rare = replace(RARE, name="12 v 188", patients=200)
    uneven = replace(FEW, name="20 v 20, 1 to 23 slides", patients=40, effect=1.5)
    mixed = replace(uneven, name="40 patients, 1 to 23 slides, mixed labels", is_mixed=True)
    large = replace(BALANCED, name="300 v 300", patients=600)
    by_site = replace(BALANCED, name="100 v 100, 3 sites", patients=200, sites=3)
    folded = [design.in_folds() for design in (BALANCED, NUMBER, SURVIVAL)]
    variants = [
        ("2 groups", {}, (BALANCED, large, rare, uneven, THREE, NUMBER, SURVIVAL, *folded)),
        ("groups of 15% and 85%", {"shares": (0.15, 0.85)}, (BALANCED, rare, NUMBER, SURVIVAL)),
        ("6 groups", {"shares": (1 / 6,) * 6}, (BALANCED, large, NUMBER)),
        ("patients in both groups", {"by": "slide"}, (THREE_SLIDES, uneven, mixed)),
        ("unequal prevalence", {"by": "label"}, (BALANCED, BALANCED.in_folds())),
        ("sites", {"by": "site"}, (by_site.in_folds(),)),
    ]
    for name, options, designs in variants:
        for design in designs:
            trial = functools.partial(between_groups, **options)
            yield f"Group test, {name}", trial, design, 1000, 1000
    unequal = functools.partial(between_groups, is_unequal=True)
    for design in (BALANCED, THREE_SLIDES, NUMBER, SURVIVAL):
        for patients in (design.patients, 3 * design.patients):
            sized = replace(
                design, name=f"{design.name}, as {patients} patients", patients=patients
            )
            yield "Group test, one group at chance", unequal, sized, 0, 200


def row(*cells: object) -> None:
    texts = [f"{cell:.1%}" if isinstance(cell, float) else str(cell) for cell in cells]
    print("|", " | ".join(texts).replace("nan%", ""), "|", flush=True)


def main() -> None:
    row("Statistic", "Design", "Studies", "Errs on noise", "Errs with an effect", "Power")
    row(*itertools.repeat("---", 6))
    for name, trial, design, on_noise, with_effect in checks():
        error = error_on_noise(trial, design, on_noise) if on_noise else np.nan
        found, missed = rates(trial, design, with_effect)
        row(name, design, f"{on_noise}, {with_effect}", error, missed, found)
    for true in (0.97, 0.8, 0.5, 0.1):
        missed = rates(kaplan_meier, true, 1000).missed
        row("Kaplan-Meier interval", f"25 patients, survival {true}", "0, 1000", "", missed, "")


if __name__ == "__main__":
    main()
