import re

import numpy as np
import pandas as pd
import pytest
from agreement import console_of
from support import contents_of, json_of, rows_of, run_documented, write_bags, write_table

import pgcidl
from pgcidl import PgcidlError
from pgcidl.features import bags
from pgcidl.runs.resume import locked


def test_several_targets_share_folds_and_reading_and_get_a_summary(
    fit, outcomes, tmp_path, monkeypatch
):
    rows = [{k: v for k, v in row.items() if k != "fold"} | {"ALK": 0} for row in outcomes.rows]
    rows[0]["KRAS"], read, reads = "NA", bags.read_foreign, []
    monkeypatch.setattr(bags, "read_foreign", lambda path: reads.append(path) or read(path))
    options = {"label_column": ["BRAF", "KRAS", "ALK"], "folds": 2}
    run = fit(tmp_path / "run", rows, **options)
    assert len(reads) == len(rows)
    braf, kras, alk = rows_of(run.out / "targets.csv")
    assert [(r["target"], r["n"]) for r in (braf, kras, alk)] == [
        ("BRAF", "66"),
        ("KRAS", "54"),
        ("ALK", ""),
    ]
    assert list(run.failed) == ["ALK"] and "two classes" in alk["message"]
    assert float(braf["auc_low"]) > 0.8 and float(kras["fdr"]) > 0.05
    assert float(braf["fdr"]) == pytest.approx(2 * float(braf["p"]))
    first, second = (
        pd.read_csv(run.out / "targets" / name / "predictions.csv", index_col=0).fold
        for name in ("BRAF", "KRAS")
    )
    assert first[second.index].equals(second)
    assert (run.out / "figures/forest.pdf").is_file() and "1 of 2" in run.report.read_text()
    assert fit(tmp_path / "run", rows, **options).metrics == run.metrics

    new = pgcidl.predict(run.out, outcomes.bags, tmp_path / "new", maps="none", include_seen=True)
    assert [row["n"] for row in new.metrics["targets"]] == [0, 0]
    assert re.search(r"BRAF:\ns00a +[01] \(.*KRAS:\ns00a +[01] \(", console_of(new.out), re.S)
    scored = pgcidl.evaluate(new.out, outcomes.labels).metrics["targets"]
    assert [row["n"] for row in scored] == [66, 54] and scored[0]["auc"] > 0.9


def test_each_target_is_as_if_alone_also_side_by_side(fit, tmp_path):
    both = fit(tmp_path / "both", label_column=["size", "age"], regression=True, workers=2).out
    alone = fit(tmp_path / "alone", label_column="age", regression=True).out
    assert rows_of(both / "targets/age/predictions.csv") == rows_of(alone / "predictions.csv")


def clam_splits(folder, names, sides_of):
    """Three folds as CLAM writes them, with its two other files beside each."""
    folder.mkdir()
    for fold in (0, 1, 10):
        sides = {
            s: pd.Series([n for n in names if sides_of(fold, n) == s])
            for s in ("train", "val", "test")
        }
        pd.DataFrame(sides).to_csv(folder / f"splits_{fold}.csv")
        pd.DataFrame({s: pd.Series(names, names).isin(own) for s, own in sides.items()}).to_csv(
            folder / f"splits_{fold}_bool.csv"
        )
        (folder / f"splits_{fold}_descriptor.csv").write_text(",train,val,test\n0,4,1,1\n")
    return folder


def by_patient(fold, name):
    """Each fold's test patients overlap with the next one's."""
    return {0: "test", 1: "test", 2: "val"}.get((int(name[1:3]) + fold) % 6, "train")


def test_a_papers_folds_are_each_trained_and_scored_by_themselves(fit, outcomes, tmp_path):
    names = [row["slide_id"] for row in outcomes.rows][:-1]
    folder, size = (
        clam_splits(tmp_path / "splits", names, by_patient),
        {"label_column": "size", "regression": True},
    )
    run = fit(tmp_path / "run", **size, splits=folder)
    folds = json_of(run.out / "run.json")["splits"]
    assert [fold["name"] for fold in folds] == ["0", "1", "10"]
    for fold in folds:
        for side in ("train", "val", "test"):
            assert fold[side] == [n for n in names if by_patient(int(fold["name"]), n) == side]
    table = pd.read_csv(run.out / "fold_predictions.csv", dtype={"fold": str})
    scores = pd.Series(
        {name: own.label.corr(own.prediction) for name, own in table.groupby("fold")}
    )
    assert {k: v["pearson_r"]["value"] for k, v in run.metrics["folds"].items()} == pytest.approx(
        dict(scores)
    )
    assert run.metrics["across_folds"]["pearson_r"] == pytest.approx(
        {"mean": scores.mean(), "sd": scores.std(), "n": 3}
    )
    alone = fit(tmp_path / "alone", **size, splits=folder / "splits_0_bool.csv").out
    expected = pd.read_csv(alone / "predictions.csv").prediction
    assert list(table.query("fold == '0'").prediction) == pytest.approx(list(expected))
    assert rows_of(run.out / "inputs.csv")[-1]["status"] == "no_split"
    with pytest.raises(PgcidlError, match="other slides, labels"):
        fit(tmp_path / "run", **size, splits=folder / "splits_1.csv")


def test_splits_that_divide_a_patient_are_refused_or_else_owned_up_to(fit, outcomes, tmp_path):
    names = [row["slide_id"] for row in outcomes.rows]
    folder = clam_splits(
        tmp_path / "splits", names, lambda f, n: "train" if n == "s00b" else by_patient(f, n)
    )
    options = {"label_column": "BRAF", "splits": folder, "model": "mean"}
    with pytest.raises(
        PgcidlError, match=r"p00 \(test and train in fold 0\).*--allow-patient-overlap"
    ):
        fit(tmp_path / "run", **options)
    with pytest.raises(PgcidlError, match="one bag"):
        fit(tmp_path / "run", **options, allow_patient_overlap=True, level="patient")
    out = fit(tmp_path / "run", **options, allow_patient_overlap=True).out
    tables = "predictions.csv", "patients.csv", "warnings.csv"
    for name in ("report.html", "methods.txt", "metrics.json", "model/README.md", *tables):
        assert "The splits divide" in (out / name).read_text()
    assert "No patient was on two sides" not in (out / "methods.txt").read_text()
    assert json_of(out / "metrics.json")["n_divided_patients"] == 1
    assert json_of(out / "model/model.json")["divided_patients"] == 1


def test_transmils_files_bring_their_labels_and_any_column_can_be_the_split(
    outcomes, fit, tmp_path
):
    rows = [row | {"Set": by_patient(0, row["slide_id"]).title()} for row in outcomes.rows]
    columns = {}
    for side in ("train", "val", "test"):
        own = [row for row in rows if row["Set"] == side.title()]
        columns[side] = pd.Series([row["slide_id"] for row in own])
        columns[f"{side}_label"] = pd.Series([row["BRAF"] for row in own])
    pd.DataFrame(columns).to_csv(file := tmp_path / "fold0.csv")
    options = {"model": "mean", "epochs": 2, "maps": "none"}
    given = pgcidl.train(outcomes.bags, None, tmp_path / "a", splits=file, **options)
    plain = [{k: row[k] for k in ("slide_id", "BRAF", "Set")} for row in rows]
    named = fit(tmp_path / "b", plain, label_column="BRAF", split_column="Set", **options)
    assert rows_of(given.out / "predictions.csv") == rows_of(named.out / "predictions.csv")
    with pytest.raises(PgcidlError, match="not a split file"):
        fit(
            tmp_path / "c",
            label_column="BRAF",
            splits=write_table(tmp_path / "x.csv", outcomes.rows),
        )


def test_the_documented_commands_run(outcomes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "slides").symlink_to(outcomes.bags)
    write_table(tmp_path / "labels.csv", [row | {"label": row["BRAF"]} for row in outcomes.rows])
    clam_splits(tmp_path / "splits", list(outcomes.marked), by_patient)
    run_documented("targets.md", "train", "--maps=none", "--epochs=1")
    run_documented("tables.md", "--splits", "--maps=none", "--epochs=1")


@pytest.fixture
def screen(tmp_path):
    """Trains some of four columns into one folder. D labels patients whom A and B do not."""
    rng = np.random.default_rng(0)
    rows = [
        dict(zip("ABCD", rng.permutation([0, 0, 1, 1]).tolist(), strict=True)) for _ in range(28)
    ]
    for row in rows[:4]:
        row |= {"A": "", "B": ""}
    inputs, labels = write_bags(tmp_path, rows, rng.normal(size=(28, 16, 8)))

    def train(columns, inputs=inputs, labels=labels, **options):
        quick = {"folds": 2, "maps": "none", "workers": 1, "label_column": list(columns)}
        return pgcidl.train(inputs, labels, tmp_path / "screen", **quick | options)

    return train


@pytest.mark.parametrize(("later", "wanted"), [("ABC", "ABC"), ("CD", "ABCD")])
def test_an_added_target_joins_the_others_on_their_folds(screen, later, wanted):
    first = contents_of(screen("AB").out / "targets/A")
    result = screen(later)
    assert [(row["target"], row["status"]) for row in result.metrics["targets"]] == [
        (column, "ok") for column in wanted
    ]
    assert not result.failed and contents_of(result.out / "targets/A") == first
    folds = result.predictions.groupby("slide_id")["fold"].nunique()
    assert len(folds) == 28 and set(folds) == {1}


def test_a_folder_of_targets_has_the_guards_of_any_run(screen, tmp_path):
    out = screen("AB").out
    before = contents_of(out)
    rows = rows_of(tmp_path / "labels.csv")
    rows[9]["A"] = 1 - int(rows[9]["A"])
    some = sorted((tmp_path / "bags").iterdir())[:20]
    for change, message in [
        ({"seed": 1}, "seed was 0"),
        ({"inputs": some}, "other slides"),
        ({"labels": write_table(tmp_path / "other.csv", rows)}, "other slides, labels"),
    ]:
        with pytest.raises(PgcidlError, match=message) as refusal:
            screen("AC" if "labels" in change else "CD", **change)
        assert "delete" not in str(refusal.value)
    with pytest.raises(PgcidlError, match="output of `pgcidl train`"):
        pgcidl.predict(out, tmp_path / "bags", out)
    with locked(out), pytest.raises(PgcidlError, match="Another pgcidl command"):
        screen("CD")
    assert contents_of(out) == before

    predicted = tmp_path / "predicted"
    pgcidl.predict(out, some, predicted, label_column="A", maps="none")
    with pytest.raises(PgcidlError, match="other slides"):
        pgcidl.predict(out, some[:3], predicted, label_column="B", maps="none")
    result = pgcidl.predict(out, some, predicted, label_column="B", maps="none")
    assert [row["target"] for row in result.metrics["targets"]] == ["A", "B"]
