"""`--repeats`, `--learning-curve`, and the model of mean features beside every run."""

import itertools
import statistics

import numpy as np
import pytest
from agreement import console_of, text_of
from sklearn.metrics import roc_auc_score
from support import contents_of, json_of, rows_of, write_table

import pgcidl
from pgcidl import PgcidlError
from pgcidl.compute.runtime import Runtime
from pgcidl.training.refits import RefitRunner

KRAS = {"label_column": "KRAS"}  # noise, so that every fit has another score
SURVIVAL = {"time_column": "months", "event_column": "died"}


@pytest.fixture
def rows(outcomes):
    """Forty patients in three folds and four sites. Some have two slides."""
    rng = np.random.default_rng(1)
    noise = rng.permutation(40) % 2
    found = []
    for row in outcomes.rows:
        number = int(row["patient_id"][1:])
        if number < 40:
            found.append(row | {"KRAS": noise[number], "grade": number // 3 % 3})
    return found


@pytest.fixture
def fitted(monkeypatch):
    """The name and the fold of each refit that is made."""
    found = []
    fit_head = RefitRunner.fit_head

    def recording(self, index, *arguments):
        found.append((self.name, self.training.splits.folds[index]))
        return fit_head(self, index, *arguments)

    monkeypatch.setattr(RefitRunner, "fit_head", recording)
    return found


def without_folds(rows):
    return [{name: cell for name, cell in row.items() if name != "fold"} for row in rows]


def with_test_split(rows):
    is_test = {row["patient_id"]: int(row["patient_id"][1:]) >= 28 for row in rows}
    return [
        row | {"split": "test", "fold": ""}
        if is_test[row["patient_id"]]
        else row | {"split": "train"}
        for row in rows
    ]


def with_sites(rows):
    return [row | {"site": f"h{int(row['patient_id'][1:]) % 4}"} for row in without_folds(rows)]


def auc_of(table, column, label_of):
    answers = rows_of(table)
    labels = [label_of[row["slide_id"]] for row in answers]
    return roc_auc_score(labels, [float(row[column]) for row in answers])


def assert_same_scores(row, metrics):
    assert int(row["n"]) == metrics["n"]
    scores = row.keys() - {"repeat", "seed", "n"}
    assert scores
    for name in scores:
        assert float(row[name]) == pytest.approx(metrics[name]["value"], abs=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        KRAS | {"sensitivity": 0.7, "class_weighting": True},
        KRAS | {"model": "abmil", "epochs": 2, "level": "patient"},
        {"label_column": "grade", "ordinal": True, "normal_class": "0"},
        {"label_column": "age", "regression": True},
        SURVIVAL,
    ],
    ids=["classes", "epochs", "grades", "number", "survival"],
)
def test_a_repeat_scores_as_a_separate_run_with_its_seed(fit, rows, tmp_path, options):
    result = fit(tmp_path / "run", rows, **options, seed=4, repeats=2)
    first, second = rows_of(result.out / "repeats.csv")
    assert [(row["repeat"], row["seed"]) for row in (first, second)] == [("1", "4"), ("2", "5")]
    assert_same_scores(first, result.metrics)
    alone = fit(tmp_path / "alone", without_folds(rows), **options, seed=5, folds=3)
    assert_same_scores(second, alone.metrics)
    repeats = result.metrics["repeats"]
    values = [float(row[repeats["metric"]]) for row in (first, second)]
    assert (repeats["mean"], repeats["sd"]) == (statistics.fmean(values), statistics.stdev(values))
    assert (repeats["range"], repeats["n_splits"]) == (sorted(values), 2)
    assert result.metrics["mean_features"]["n"] == result.metrics["n"]


def test_a_test_split_stays_out_of_training_and_its_folds_still_answer_together(
    fit, rows, tmp_path, fitted
):
    rows = with_test_split(rows)
    out = fit(tmp_path / "run", rows, **KRAS, repeats=2, learning_curve=True).out
    tested = {row["slide_id"] for row in rows if row["split"] == "test"}
    assert len({name for name, _ in fitted}) > 1
    for _, fold in fitted:
        assert set(fold.test) == tested
        assert tested.isdisjoint(fold.train + fold.val)
    alone = fit(tmp_path / "alone", rows, **KRAS, seed=1)
    assert_same_scores(rows_of(out / "repeats.csv")[1], alone.metrics)
    assert "shows only the seed's effect" in console_of(out)


@pytest.mark.parametrize(("split_by", "splits"), [("site", 2), ("leave-one-site-out", 1)])
def test_repeats_keep_sites_whole(fit, rows, tmp_path, fitted, split_by, splits):
    rows = with_sites(rows)
    site_of = {row["slide_id"]: row["site"] for row in rows}
    result = fit(tmp_path / "run", rows, **KRAS, split_by=split_by, folds=2, repeats=2)
    assert fitted
    for _, fold in fitted:
        assert {*map(site_of.get, fold.test)}.isdisjoint(map(site_of.get, fold.train + fold.val))
    run = {frozenset(fold["test"]) for fold in json_of(result.out / "run.json")["splits"]}
    is_new = {frozenset(fold.test) for _, fold in fitted} != run
    assert result.metrics["repeats"]["n_splits"] == 1 + is_new <= splits


def test_the_curve_has_nested_stratified_patients_and_ends_at_the_run(fit, rows, tmp_path, fitted):
    result = fit(tmp_path / "run", rows, **KRAS, learning_curve=True)
    *smaller, last = rows_of(result.out / "learning_curve.csv")
    auc = result.metrics["auc"]
    assert [float(last[n]) for n in ("auc", "auc_low", "auc_high")] == [auc["value"], *auc["ci"]]
    assert len(smaller) >= 2
    assert int(last["training_patients"]) == round(40 * 2 / 3)
    by_id = {row["slide_id"]: row for row in rows}
    for whole in json_of(result.out / "run.json")["splits"]:
        parts = [f.train + f.val for _, f in fitted if list(f.test) == whole["test"]]
        assert len(parts) == len(smaller)
        for part, larger in itertools.pairwise([*parts, whole["train"] + whole["val"]]):
            assert set(part) < set(larger)
            patients = {by_id[name]["patient_id"]: by_id[name]["KRAS"] for name in part}
            assert set(part) == {n for n, row in by_id.items() if row["patient_id"] in patients}
            assert abs(np.mean([*patients.values()]) - 0.5) < 0.2
    labels = {name: row["KRAS"] for name, row in by_id.items()}
    for point in smaller:
        table = result.out / "refits" / f"patients-{point['training_patients']}.csv"
        assert float(point["auc"]) == pytest.approx(auc_of(table, "prob_1", labels))
    gain = result.metrics["learning_curve"]["gain"]["value"]
    assert gain == pytest.approx(auc["value"] - float(smaller[-1]["auc"]))
    assert "cannot tell whether more patients would help" in console_of(result.out)


def test_they_are_added_to_a_finished_run_and_an_interruption_loses_nothing(
    fit, rows, tmp_path, fitted, monkeypatch
):
    both = KRAS | {"repeats": 3, "learning_curve": True}
    at_once = fit(tmp_path / "once", rows, **both).out
    count = len(fitted)
    out = fit(tmp_path / "run", rows, **KRAS).out
    before = contents_of(out)
    fit_one = RefitRunner.fit

    def interrupted(*arguments):
        if len(fitted) == count + 4:
            raise KeyboardInterrupt
        return fit_one(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RefitRunner, "fit", interrupted)
        fit(out, rows, **both)
    assert contents_of(out).items() >= before.items()
    fit(out, rows, **KRAS, repeats=2)  # which is done, and must keep the third's first fold
    fit(out, rows, **both)
    assert len(fitted) == 2 * count
    after = contents_of(out)
    changed = {name for name in before if after[name] != before[name]}
    pages = {"methods.txt", "report.html", "checklist.md", "model/README.md"}
    assert changed == {"metrics.json", *pages}
    for name in ("repeats.csv", "learning_curve.csv", "metrics.json"):
        assert after[name] == (at_once / name).read_bytes()
    for options in (both, KRAS | {"repeats": 2}, KRAS):
        fit(out, rows, **options)
        assert contents_of(out) == after
    assert len(fitted) == 2 * count


def test_evaluate_scores_them_all_by_its_own_table(fit, rows, tmp_path):
    out = fit(tmp_path / "run", rows, **KRAS, repeats=2).out
    rows_later = [row | {"KRAS": row["BRAF"]} for row in rows]
    labels = {row["slide_id"]: row["KRAS"] for row in rows_later}
    pgcidl.evaluate(out, write_table(tmp_path / "later.csv", rows_later))
    metrics = fit(out, rows, **KRAS, repeats=3).metrics
    assert metrics["table"] == "later.csv"
    first, *others = rows_of(out / "repeats.csv")
    assert_same_scores(first, metrics)
    for row in others:
        table = out / "refits" / f"repeat-{row['repeat']}.csv"
        assert float(row["auc"]) == pytest.approx(auc_of(table, "prob_1", labels))
    simpler = metrics["mean_features"]
    auc = auc_of(out / "mean_features.csv", "prob_1", labels)
    assert simpler["auc"]["value"] == pytest.approx(auc)
    assert simpler["difference"]["value"] == pytest.approx(metrics["auc"]["value"] - auc)

    (out / "mean_features.csv").unlink()  # as an earlier release left it
    metrics = pgcidl.evaluate(out, tmp_path / "run.csv", level="patient").metrics
    assert [row["n"] for row in metrics["repeats"]["rows"]] == [40] * 3
    assert metrics["mean_features"] is None
    assert "mean features" not in text_of((out / "report.html").read_text())


def test_no_test_label_reaches_the_model_of_mean_features(fit, rows, tmp_path):
    rows = with_test_split(rows)
    flipped = [row | {"BRAF": 1 - row["BRAF"]} if row["split"] == "test" else row for row in rows]
    first = fit(tmp_path / "first", rows, label_column="BRAF")
    second = fit(tmp_path / "second", flipped, label_column="BRAF")
    assert first.metrics["mean_features"]["auc"]["value"] > 0.9
    assert rows_of(first.out / "mean_features.csv") == rows_of(second.out / "mean_features.csv")


def test_several_targets_each_get_them_and_shared_passes_change_nothing(
    fit, rows, tmp_path, monkeypatch
):
    options = {"label_column": ["KRAS", "BRAF"], "folds": 2, "repeats": 2}
    apart = fit(tmp_path / "apart", without_folds(rows), **options).out
    monkeypatch.setattr(Runtime, "prefers_in_step", lambda *_: True)
    in_step = fit(tmp_path / "step", without_folds(rows), **options).out
    for column in options["label_column"]:
        assert f"{column}: Over 2 repeats" in console_of(apart)
        folder = apart / "targets" / column
        assert json_of(folder / "metrics.json")["repeats"]["n_splits"] == 2
        assert contents_of(folder / "refits") == contents_of(
            in_step / "targets" / column / "refits"
        )


def test_a_run_on_slides_gets_them_from_the_cache(train, tmp_path, encoded_tiles):
    out = train(tmp_path / "run", maps="none").out
    encoded_tiles.clear()
    metrics = train(out, maps="none", repeats=2, learning_curve=True).metrics
    assert not encoded_tiles
    assert metrics["repeats"]["n"] == 2
    assert metrics["learning_curve"]["points"][-1]["n"] == metrics["n"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repeats": 2, "end_to_end": True}, "--repeats would train the encoder again"),
        ({"learning_curve": True, "end_to_end": True}, "--learning-curve would train the encoder"),
        ({"repeats": 2, "folds": 1}, "Give --folds 2 or more"),
    ],
)
def test_what_cannot_be_repeated_is_refused_at_once(fit, rows, tmp_path, options, message):
    with pytest.raises(PgcidlError, match=message):
        fit(tmp_path / "run", without_folds(rows), **KRAS, **options)
    assert not (tmp_path / "run").exists()
