import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, logit, softmax
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.genmod.families import Binomial
from statsmodels.genmod.generalized_linear_model import GLM
from statsmodels.regression.linear_model import OLS
from support import answer_of

from pgcidl.evaluation.calibration_line import (
    IN_THE_LARGE,
    INTERCEPT,
    SLOPE,
    calibration_line,
    linear_line,
    logistic_line,
)
from pgcidl.evaluation.classification import ClassScores
from pgcidl.evaluation.scores import Scoring
from pgcidl.evaluation.survival import SurvivalScores
from pgcidl.results.answers import Prediction, RiskAnswer


def assert_as_statsmodels(found, model, patients):
    plain = model.fit()
    freedom = patients.max() + 1 - len(found)
    errors = plain.bse
    clustered = model.fit(
        cov_type="cluster", cov_kwds={"groups": patients, "use_correction": False}
    )
    errors = np.maximum(errors, clustered.bse * np.sqrt((patients.max() + 1) / freedom))
    for estimate, value, error in zip(found, plain.params, errors, strict=True):
        assert estimate["value"] == pytest.approx(value, rel=1e-6)
        assert estimate["ci"] == pytest.approx(stats.t.interval(0.95, freedom, value, error), 1e-4)


@pytest.mark.parametrize("slides", [1, 3])
def test_the_lines_are_those_of_statsmodels(slides):
    rng = np.random.default_rng(0)
    patients = np.arange(80).repeat(slides)
    latent = rng.normal(size=80)
    predicted = 3 * latent[patients] + rng.normal(size=len(patients)) + 2
    design = np.c_[np.ones(len(patients)), predicted]

    is_class = (rng.random(80) < expit(latent))[patients]
    line = logistic_line(is_class, predicted, patients, False)
    whole = GLM(is_class, design, Binomial())
    assert_as_statsmodels([line[INTERCEPT], line[SLOPE]], whole, patients)
    shifted = GLM(is_class, design[:, :1], Binomial(), offset=predicted)
    assert_as_statsmodels([line[IN_THE_LARGE]], shifted, patients)

    truth = (latent + rng.normal(size=80))[patients]
    line = linear_line(truth, predicted, patients, False)
    assert_as_statsmodels([line[INTERCEPT], line[SLOPE]], OLS(truth, design), patients)
    assert_as_statsmodels([line[IN_THE_LARGE]], OLS(truth - predicted, design[:, :1]), patients)
    in_folds = linear_line(truth, predicted, patients, True)[SLOPE]
    assert np.ptp(in_folds["ci"]) == pytest.approx(np.sqrt(2) * np.ptp(line[SLOPE]["ci"]))


@pytest.mark.parametrize(
    "logits", [[-2, -1, 1, 2], [-2, 0, 0, 2], [1, 1, 1, 1], [30, 30, -30, -30]]
)
def test_a_slope_without_a_bound_is_undefined(logits):
    line = logistic_line(np.arange(4) > 1, np.array(logits, float), np.arange(4), False)
    assert line[SLOPE] == line[INTERCEPT] == {"value": None, "ci": None}
    assert np.isfinite(line[IN_THE_LARGE]["ci"]).all()


def test_each_of_several_classes_is_taken_against_the_rest():
    rng = np.random.default_rng(0)
    chances = softmax(rng.normal(size=(90, 3)), axis=1)
    truth = np.array([rng.choice(3, p=row) for row in chances])
    rows = [
        Prediction(f"s{n}", truth=truth[n], answer=answer_of(a=a, b=b, c=c))
        for n, (a, b, c) in enumerate(chances)
    ]
    found = calibration_line(rows, Scoring(ClassScores(("a", "b", "c"))), None)
    fit = GLM(truth == 1, np.c_[np.ones(90), logit(chances[:, 1])], Binomial()).fit()
    assert found["calibration_slope_by_class"]["b"]["value"] == pytest.approx(fit.params[1])


def test_the_slope_of_survival_is_coxs_on_the_log_hazard_and_not_on_the_risk():
    rng = np.random.default_rng(0)
    log_hazards = rng.normal(0, 0.5, 120)
    times = rng.exponential(np.exp(-log_hazards))
    events = rng.random(120) < 0.7
    answers = [RiskAnswer.of(2 * value, np.exp(-0.3 * np.exp(value))) for value in log_hazards]
    rows = [Prediction(f"s{n}", truth=(times[n], events[n]), answer=answers[n]) for n in range(120)]
    slope = calibration_line(rows, Scoring(SurvivalScores(1)), None)[SLOPE]
    fit = PHReg(times, log_hazards[:, None], events, ties="efron").fit()
    assert [slope["value"], *slope["ci"]] == pytest.approx([*fit.params, *fit.conf_int()[0]])
