"""`evaluate --out`, `compare --runs`, the files for a journal, and the manual's revision."""

import shlex
import shutil
from xml.etree import ElementTree

import h5py
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, auc, roc_auc_score
from statsmodels.duration.survfunc import SurvfuncRight
from support import ROOT, contents_of, json_of, shared_file

import pgcidl
from pgcidl import PgcidlError
from pgcidl.cli.app import main


def write_bags(folder, ids, bags):
    folder.mkdir()
    for name, bag in zip(ids, bags, strict=True):
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file["features"] = bag


def synthetic_study(folder):
    """Seventy slides of sixty patients, with the columns of the manual's breast cohort."""
    rng = np.random.default_rng(0)
    patients = np.arange(70) % 60
    table = pd.DataFrame(
        {
            "slide_id": [f"s{number:02d}" for number in range(70)],
            "patient_id": [f"p{number}" for number in patients],
            "site": np.array([*"ABC"])[patients % 3],
            "subtype": np.array(["IDC", "ILC"])[patients % 2],
            "age": 30 + patients,
            "TP53": patients // 2 % 2,
            "months": (rng.exponential(20, 60) / (1 + 3 * (patients[:60] % 2)))[patients].round(),
            "died": (patients % 5 > 0).astype(int),
        }
    )
    bags = rng.normal(size=(70, 5, 8)) + 0.35 * (patients % 2)[:, None, None]
    write_bags(folder / "breast", table.slide_id, bags.astype(np.float32))
    table.to_csv(folder / "breast.csv", index=False)


def real_study(folder):
    shutil.copy(shared_file("tcga/breast.csv"), folder)
    with np.load(shared_file("tcga/breast.npz")) as stored:
        bags = np.split(stored["features"], np.cumsum(stored["sizes"])[:-1])
        write_bags(folder / "breast", stored["slide_ids"], bags)


@pytest.mark.parametrize("study", [synthetic_study, real_study])
def test_the_manual_answers_a_reviewer(study, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    study(tmp_path)
    section = (ROOT / "docs/study.md").read_text().partition("## 6. Answer a reviewer")[2]
    for line in section.splitlines():
        if line.startswith("pgcidl "):
            with pytest.raises(SystemExit, match=r"^0$"):
                main(shlex.split(line)[1:])
    assert len(pd.read_csv("first/repeats.csv")) == 5
    assert len(pd.read_csv("first/learning_curve.csv")) > 2
    assert list(json_of(tmp_path / "subgroups/metrics.json")["groups"]) == ["age", "TP53"]
    assert not json_of(tmp_path / "first/metrics.json")["groups"]
    first, second = (pd.read_csv(f"{name}/predictions.csv") for name in ("first", "second"))
    assert first.fold.equals(second.fold)
    gap = roc_auc_score(second.label, second.prob_ILC) - roc_auc_score(first.label, first.prob_ILC)
    assert pd.read_csv("paired/comparison.csv").auc_difference[1] == pytest.approx(gap)
    figures = {path.name for path in (tmp_path / "subgroups/figures").iterdir()}
    names = "roc calibration thresholds decision-curve learning-curve groups-1 groups-2 flow"
    assert figures == {f"{name}.{kind}" for name in names.split() for kind in ("svg", "csv")}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    synthetic_study(folder)
    return folder


def train(study, out, table=None, **options):
    labels = study / "breast.csv"
    if table is not None:
        labels = out.with_suffix(".csv")
        table.to_csv(labels, index=False)
    if "time_column" not in options:
        options.setdefault("label_column", "subtype")
    return pgcidl.train(study / "breast", labels, out, folds=2, maps="none", **options).out


@pytest.fixture(scope="module")
def run(study):
    return train(study, study / "run")


@pytest.fixture
def table(study):
    return pd.read_csv(study / "breast.csv")


def flipped(table, count):
    other = table.subtype.map({"IDC": "ILC", "ILC": "IDC"})
    return table.assign(subtype=other.where(table.index.isin(range(10, 10 + count)), table.subtype))


def test_evaluate_out_changes_no_byte_and_scores_as_in_place(run, table, tmp_path):
    flipped(table, 5).to_csv(labels := tmp_path / "later.csv", index=False)
    before = contents_of(run)
    result = pgcidl.evaluate(run, labels, by="age", out=tmp_path / "new" / "scored")
    assert contents_of(run) == before
    assert result.out == tmp_path / "new" / "scored"
    assert [path.name for path in result.out.parent.iterdir()] == ["scored"]
    assert not (result.out / "model").exists()
    assert "Training report: scored" in result.report.read_text()
    in_place = pgcidl.evaluate(shutil.copytree(run, tmp_path / "copy"), labels, by="age")
    assert result.metrics == in_place.metrics != json_of(run / "metrics.json")
    again = pgcidl.evaluate(run, labels, by="TP53", out=result.out)
    assert list(again.metrics["groups"]) == ["TP53"]
    assert contents_of(run) == before


def test_evaluate_out_overwrites_nothing_and_leaves_nothing_after_an_error(run, study, tmp_path):
    labels = study / "breast.csv"
    twin = shutil.copytree(run, tmp_path / "twin")
    for out, message in ((run, "outside it"), (run / "in", "outside it"), (twin, "other files")):
        with pytest.raises(PgcidlError, match=message):
            pgcidl.evaluate(run, labels, out=out)
    with pytest.raises(PgcidlError, match="weight"):
        pgcidl.evaluate(run, labels, by="weight", out=tmp_path / "out")
    assert list(tmp_path.iterdir()) == [twin]


def test_evaluate_out_takes_several_targets(study, tmp_path):
    run = train(study, tmp_path / "run", label_column=["subtype", "TP53"])
    before = contents_of(run)
    out = pgcidl.evaluate(run, study / "breast.csv", by="age", out=tmp_path / "out").out
    assert contents_of(run) == before
    assert list(json_of(out / "targets/TP53/metrics.json")["groups"]) == ["age"]


def test_runs_are_paired_on_the_slides_that_they_share_and_label_alike(run, study, table, tmp_path):
    other = train(study, tmp_path / "other", flipped(table, 2)[6:], seed=1)
    result = pgcidl.compare(runs=[run, other], out=tmp_path / "paired")
    rows = result.metrics["models"]
    shared = set(table.slide_id[6:]) - {"s10", "s11"}
    for row, folder in zip(rows, (run, other), strict=True):
        found = pd.read_csv(folder / "predictions.csv").query("slide_id in @shared")
        assert (row["label"], row["n"]) == (folder.name, len(shared))
        assert row["auc"] == pytest.approx(roc_auc_score(found.label, found.prob_ILC))
        assert row["accuracy"] == pytest.approx(accuracy_score(found.label, found.prediction))
    assert rows[1]["auc_difference"] == pytest.approx(rows[1]["auc"] - rows[0]["auc"])
    page = result.report.read_text()
    assert "labels differ" in page and "s10" in page and "not every run scored" in page
    by_patient = pgcidl.compare(runs=[run, other], out=result.out, level="patient")
    assert by_patient.metrics["models"][0]["n"] == 58


def test_external_validations_are_paired_without_the_slides_that_either_saw(study, table, tmp_path):
    folders = []
    for name, rows in (("a", table[10:30]), ("b", table[20:40])):
        model = train(study, tmp_path / name, rows)
        out = tmp_path / name.upper() / "test"
        options = {"labels": study / "breast.csv", "maps": "none"}
        folders.append(pgcidl.predict(model, study / "breast", out, **options).out)
    rows = pgcidl.compare(runs=folders, out=tmp_path / "paired").metrics["models"]
    assert [(row["label"], row["n"]) for row in rows] == [("A/test", 40), ("B/test", 40)]


def test_runs_that_cannot_be_paired_are_refused(run, study, table, tmp_path):
    out = tmp_path / "out"
    relabelled = train(study, tmp_path / "relabelled", flipped(table, 20))
    mutation = train(study, tmp_path / "mutation", label_column="TP53")
    for options, message in (
        ({"runs": [run]}, "two or more different runs"),
        ({"runs": [run, run]}, "two or more different runs"),
        ({"runs": [run, study]}, "no finished predictions"),
        ({"runs": [run, relabelled]}, "different labels for 20 of their 70"),
        ({"runs": [run, mutation]}, "predict different things"),
        ({"runs": [run, mutation], "models": "mean"}, "Leave out --models"),
        ({}, "or else --runs"),
    ):
        with pytest.raises(PgcidlError, match=message):
            pgcidl.compare(out=out, **options)
    assert not out.exists()
    with pytest.raises(PgcidlError, match="already holds other files"):
        pgcidl.compare(runs=[run, relabelled], out=mutation)


def test_the_figures_data_give_the_scores_and_the_flow_counts_patients(study, table, tmp_path):
    table.loc[[20, 21, 60], "subtype"] = None
    out = train(study, tmp_path / "run", table)
    roc = pd.read_csv(out / "figures/roc.csv").query("`class` == 'ILC'")
    wanted = json_of(out / "metrics.json")["auc"]["value"]
    assert auc(1 - roc.specificity, roc.sensitivity) == pytest.approx(wanted)
    assert pd.read_csv(out / "figures/calibration.csv").n.sum() == 67
    flow = " ".join(
        " ".join(ElementTree.parse(out / "figures/flow.svg").getroot().itertext()).split()
    )
    assert flow == (
        "Given 70 slides of 60 patients Excluded 3 slides: no label "
        "Analysed 67 slides of 58 patients Scored 67 slides of 58 patients"
    )
    items = [line.split(" | ") for line in (out / "checklist.md").read_text().splitlines()[7:]]
    numbers = [int(number) for cells in items for number in cells[0][2:].split(", ")]
    assert numbers == list(range(1, 28))
    assert {cells[2] for cells in items} == {"Answered", "Partly", "You add"}


def test_survival_runs_are_paired_and_their_curves_are_saved(study, tmp_path):
    outcome = {"time_column": "months", "event_column": "died"}
    runs = [train(study, tmp_path / str(seed), seed=seed, **outcome) for seed in (0, 1)]
    rows = pgcidl.compare(runs=runs, out=tmp_path / "paired").metrics["models"]
    for row, folder in zip(rows, runs, strict=True):
        assert row["c_index"] == pytest.approx(json_of(folder / "metrics.json")["c_index"]["value"])
    high = pd.read_csv(runs[0] / "patients.csv").query("risk_group == 'high'")
    wanted = SurvfuncRight(high.time, high.event)
    curve = pd.read_csv(runs[0] / "figures/survival.csv").query(
        "group == 'High risk' and events > 0"
    )
    assert curve.survival.tolist() == pytest.approx(wanted.surv_prob)
    assert curve.at_risk.tolist() == wanted.n_risk.tolist()
