"""Columns whose cells are numbers, but which cannot be true as a whole."""

import pytest
from support import read_rows, shared_file

from pgcidl import PgcidlError
from pgcidl._notices import Notices
from pgcidl.dataset.tables.columns import ColumnSpec
from pgcidl.dataset.tables.numbers import NumberCheck

SURVIVAL = {"time_column": "t", "event_column": "e"}
AGES = list(range(40, 80, 2))
USES = {
    "covariate": {"covariates": "age"},
    "label": {"label_column": "age", "regression": True},
    "targets": {"label_column": ["e", "age"], "regression": True},
    "time": {"time_column": "age", "event_column": "e"},
}


@pytest.fixture
def train_on(study, file):
    def rows(header, cells, extra_slides=0, **options):
        lines = [f"s{n},{text}" for n, text in enumerate(cells)]
        path = file("a.csv", "\n".join([f"slide_id,{header}", *lines]))
        return study([f"s{n}" for n in range(len(cells) + extra_slides)], path, **options)

    return rows


def with_outcomes(values):
    return [f"{value},{n % 2},{n % 2}" for n, value in enumerate(values)]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ([6808333333, 7125000000], "no value between 78 and 6808333333.*decimal point"),
        ([405, 685], "no value between 78 and 405.*decimal point"),
        ([999], "999 for s20, which looks like a code"),
    ],
)
def test_numbers_that_cannot_belong_together_are_refused(train_on, use, wrong, cause):
    with pytest.raises(PgcidlError, match=f"age has {cause}"):
        train_on("age,label,e", with_outcomes(AGES + wrong), **USES[use])


@pytest.mark.parametrize("values", [[*AGES, -1], [*AGES, -99], [0, 1, 0, 1, 99]])
def test_a_code_for_no_value_is_refused(train_on, values):
    with pytest.raises(PgcidlError, match=f"has {values[-1]} for"):
        train_on("x,label,e", with_outcomes(values), covariates="x")


@pytest.mark.parametrize(
    "values",
    [[*AGES, 99], [-1, 0, 1], [0, 1e-9, 1e-5, 0.1, 0.5, 1], [2**n for n in range(30)], [0, 5e6]],
)
def test_true_numbers_pass_and_their_range_is_printed(train_on, values, caplog):
    caplog.set_level("INFO", "pgcidl")
    notices = Notices()
    train_on("x,label,e", with_outcomes([*values, ""]), covariates="x", notices=notices)
    assert not notices
    assert f"x runs from {min(values)} to {max(values):.0f}, and is empty for 1 of" in caplog.text


@pytest.mark.parametrize("name", ["breast", "glioma", "kidney", "lung"])
def test_real_cohorts_raise_no_doubt(name):
    notices = Notices()
    options = {"time_column": "months", "event_column": "event", "covariates": "age"}
    rows = read_rows(shared_file(f"tcga/{name}.csv"), notices=notices, **options)
    NumberCheck(ColumnSpec(covariates=("age",)), notices, is_strict=True).covariates(rows)
    assert len(rows) > 800 and not notices.faults
    assert "doubtful_numbers" not in [notice.code for notice in notices]


def test_a_covariate_that_is_empty_where_there_are_labels_is_refused(train_on):
    with pytest.raises(PgcidlError, match="covariate age is empty for all 2 labelled"):
        train_on("age,label", ["NA,x", ",y", "50,"], covariates="age")


@pytest.mark.parametrize("void", ["", "'--", "0", "999", "99999.0"])
@pytest.mark.parametrize(
    ("event", "who"), [(0, "censored patients"), (1, "patients with an event")]
)
def test_an_outcome_without_times_is_refused(train_on, void, event, who):
    cells = [f"{void},{event}"] * 6 + [f"{time},{1 - event}" for time in AGES]
    with pytest.raises(PgcidlError, match=f"for 6 of the 6 {who}, and for 0 of the 20"):
        train_on("t,e", cells, **SURVIVAL)


def test_censoring_at_the_studys_end_is_no_fault(train_on):
    cells = ["80,0"] * 20 + [f"{time},1" for time in AGES]
    assert len(train_on("t,e", cells, **SURVIVAL)) == 40


def test_only_the_dead_are_refused_if_others_were_left_out(train_on):
    dead = [f"{time},1" for time in AGES]
    train_on("t,e", dead, **SURVIVAL, notices=(notices := Notices()))
    assert "No patient is censored" in str(notices[0])
    for cells, without_row in ((dead + ["90,"] * 9, 0), (dead, 9)):
        with pytest.raises(PgcidlError, match="No patient is censored, and 9 slides"):
            train_on("t,e", cells, without_row, **SURVIVAL)
