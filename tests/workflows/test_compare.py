import dataclasses
import shutil

import pytest
from sklearn.metrics import roc_auc_score
from support import contents_of, json_of, probabilities_of, rows_of, tiny_spec, write_table

import pgcidl
from pgcidl import PgcidlError
from pgcidl.cli.app import main
from pgcidl.encoders.registry import PRESETS
from pgcidl.models.registry import MODELS
from pgcidl.training.head import HeadTrainer

QUICK = {"encoder": "tiny", "epochs": 2, "maps": "none", "device": "cpu", "workers": 1}


@pytest.fixture
def compare(cohort, no_comparison_figures):
    def run(out, models, **options):
        return pgcidl.compare(cohort.slides, cohort.labels, out, models=models, **QUICK | options)

    return run


def test_the_tables_and_figures(cohort, tmp_path, capsys):
    label = {"normal": "normal", "tumour": "<b>$t$"}
    rows = [
        row | {"label": label[row["label"]], "split": "test" if number >= 14 else "train"}
        for number, row in enumerate(cohort.rows)
    ]
    table, out = write_table(tmp_path / "labels.csv", rows), tmp_path / "out"
    flags = "--encoder=tiny", "--epochs=2", "--models=pgcidl,abmil:hidden=8"
    with pytest.raises(SystemExit, match="0"):
        main(["compare", str(cohort.slides), f"--labels={table}", f"--out={out}", *flags])
    assert "within noise" in capsys.readouterr().out
    first, second = rows_of(out / "comparison.csv")
    assert list(first)[:4] == ["model", "accuracy", "weighted_f1", "auc"]
    for row in (first, second):
        predicted = rows_of(out / row["folder"] / "predictions.csv")
        truth = [p["label"] == "normal" for p in predicted]
        assert float(row["auc"]) == roc_auc_score(
            truth, [float(p["prob_normal"]) for p in predicted]
        )
        assert 0 <= float(row["eta_squared"]) <= 1 and float(row["seconds_per_epoch"]) > 0
    assert float(second["auc_difference"]) == float(second["auc"]) - float(first["auc"])
    assert (first["auc_verdict"], second["auc_verdict"]) == ("reference", "within noise")
    assert int(second["parameters"]) == 13 * 8 + 9 * 128 + 129 + 9 * 2
    names = "roc", "cost", "maps-1", "maps-2", "pca", "anova"
    wanted = {f"{name}.{suffix}" for name in names for suffix in ("png", "svg", "pdf")}
    assert {path.name for path in (out / "figures").iterdir()} == wanted
    assert "&lt;b&gt;$t$" in (out / "report.html").read_text()
    assert "| abmil:hidden=8 |" in (out / "comparison.md").read_text()
    assert (out / "comparison.tex").read_text().count("abmil:hidden=8 &") == 2


def test_each_run_is_that_of_train_and_each_encoder_sees_a_tile_once(
    compare, train, tmp_path, monkeypatch, encoded_tiles
):
    monkeypatch.setitem(PRESETS, "other", dataclasses.replace(tiny_spec(1), name="other"))
    cache = tmp_path / "cache"
    result = compare(tmp_path / "a", "mean,max@other", encoder=["tiny", "other"], cache=cache)
    assert sum(encoded_tiles) == 2 * 20 * 48
    runs = [result.out / row["folder"] for row in result.metrics["models"]]
    assert [run.name for run in runs] == ["mean@tiny", "mean@other", "max@other"]
    alone = train(tmp_path / "b", model="max", encoder="other").out
    assert probabilities_of(runs[2]) == probabilities_of(alone)
    assert all(
        json_of(r / "run.json")["splits"] == json_of(alone / "run.json")["splits"] for r in runs
    )


def test_a_failure_spares_the_rest_and_the_same_command_makes_up_for_it(
    compare, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(MODELS["max"], "read", lambda *_: 1 / 0)
        result = compare(tmp_path, "max,mean")
    assert list(result.failed) == ["max"]
    assert result.failed["max"].startswith("ZeroDivisionError: division by zero. For a bug report")
    assert str(tmp_path / "max.error.txt") in result.failed["max"]
    assert "in <lambda>" in (tmp_path / "max.error.txt").read_text()
    rows = rows_of(tmp_path / "comparison.csv")
    assert [(r["status"], r["auc_verdict"]) for r in rows] == [("failed", ""), ("ok", "reference")]
    mean = contents_of(tmp_path / "mean")
    assert not compare(tmp_path, "max,mean").failed
    assert contents_of(tmp_path / "mean") == mean

    finished = contents_of(tmp_path)
    monkeypatch.setattr(HeadTrainer, "fit", None)
    assert not compare(tmp_path, "max,mean").failed
    for change, message in [({"seed": 1}, "seed was 0"), ({"epochs": 3}, "epochs was 2")]:
        with pytest.raises(PgcidlError, match=message):
            compare(tmp_path, "max,mean", **change)
    assert contents_of(tmp_path) == finished
    shutil.rmtree(tmp_path / "max")
    assert list(compare(tmp_path, "max,mean").failed) == ["max"]


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ("mean,clam", "no model named 'clam'"),
        ("abmil:wide", "must be KEY=VALUE"),
        ("mean@uni", "needs that encoder in --encoder"),
        (" , ", "--models is empty"),
    ],
)
def test_a_mistake_in_models_is_refused_before_any_work(compare, tmp_path, models, message):
    with pytest.raises(PgcidlError, match=message):
        compare(tmp_path / "out", models)
    assert not (tmp_path / "out").exists()
