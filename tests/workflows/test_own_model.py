import copy

import numpy as np
import pytest
import torch
from support import contents_of, json_of, write_bags
from torch import nn

import pgcidl
from pgcidl import PgcidlError

QUICK = {"device": "cpu", "workers": 1, "folds": 2, "epochs": 2}
FAST = {"model_options": {"learning_rate": 0.1}}


class Scoring(nn.Module):
    def __init__(self, width, outputs):
        super().__init__()
        self.linear = nn.Linear(width, outputs)
        self.tied = self.linear

    def forward(self, bag):
        scores = self.linear(bag)
        return scores.mean(0), scores


class Plain(Scoring):
    def forward(self, bag):
        return self.linear(bag.amax(0, keepdim=True))


class ShortScores(Scoring):
    def forward(self, bag):
        return self.linear(bag.mean(0)), bag[:3, 0]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    rng = np.random.default_rng(0)
    rows = [{"label": "ab"[n % 2], "number": n % 2 + n / 100} for n in range(20)]
    bags = [rng.normal(2 * (n % 2), 1, (8, 4)).astype(np.float32) for n in range(20)]
    return write_bags(tmp_path_factory.mktemp("own"), rows, bags)


@pytest.fixture(scope="module")
def run(study, tmp_path_factory):
    out = tmp_path_factory.mktemp("run") / "out"
    return pgcidl.train(*study, out, model=Scoring, repeats=2, **QUICK, **FAST)


def test_a_module_learns_and_its_scores_are_the_map(run, study):
    assert run.metrics["auc"]["value"] > 0.9
    assert "module:Scoring" in (run.out / "methods.txt").read_text()
    assert "model=module" in (run.out / "model/README.md").read_text()
    assert len(pgcidl.load(run.out, model=Scoring)(study[0] / "s000.h5").tiles) == 8


def test_only_the_same_module_predicts(run, study, tmp_path):
    found = pgcidl.predict(run.out, study[0], tmp_path / "a", model=Scoring(4, 2), maps="none")
    assert list(found.predictions.prediction[:2]) == ["a", "b"]
    with pytest.raises(PgcidlError, match="holds only the weights"):
        pgcidl.predict(run.out, study[0], tmp_path / "b")
    with pytest.raises(PgcidlError, match="gives other logits"):
        pgcidl.load(run.out, model=Plain)
    with pytest.raises(PgcidlError, match="does not fit the weights"):
        pgcidl.load(run.out, model=lambda *_: pgcidl.create_model("mean", 4, 2))


def test_it_resumes_but_not_with_other_code_of_the_same_name(run, study):
    before = contents_of(run.out)
    pgcidl.train(*study, run.out, model=Scoring, **QUICK, **FAST)
    with pytest.raises(PgcidlError, match="module was"):
        pgcidl.train(*study, run.out, model=type("Scoring", (Plain,), {}), **QUICK, **FAST)
    assert contents_of(run.out) == before


def test_an_instance_is_never_changed_and_without_scores_has_no_map(study, tmp_path):
    module = Plain(4, 1)
    before = copy.deepcopy(module.state_dict())
    number = {"label_column": "number", "regression": True}
    result = pgcidl.train(*study, tmp_path / "run", model=module, **number, **QUICK)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.training
    assert "gives no score for each tile" in result.report.read_text()
    assert not list(result.out.rglob("tiles.csv"))
    assert pgcidl.evaluate(result.out, study[1]).metrics["n"] == 20


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Linear, r"gave a tensor of shape \(101, 2\).*in shape \(2,\)"),
        (Scoring(4, 3), r"gave a tensor of shape \(3,\)"),
        (Scoring(5, 2), r"fails on a bag of shape \(101, 4\)"),
        (ShortScores, r"must have shape \(101,\) or \(101, 2\)"),
        (lambda: None, r"cannot be made from \(width, outputs\)"),
        (lambda *_: 1, r"must return a torch\.nn\.Module"),
        (Plain(4, 2).requires_grad_(False), "no trainable parameter"),
    ],
)
def test_a_faulty_module_is_refused_before_anything_is_written(study, tmp_path, model, message):
    with pytest.raises(PgcidlError, match=message):
        pgcidl.train(*study, tmp_path / "out", model=model, **QUICK)
    with pytest.raises(PgcidlError, match=message):
        pgcidl.compare(*study, tmp_path / "out", models=["pgcidl", model], **QUICK)
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("no_comparison_figures")
def test_modules_are_compared_on_the_same_splits(study, tmp_path):
    models = [{"ours": "pgcidl", "mine": Scoring}, Plain, Plain(4, 2)]
    rows = pgcidl.compare(*study, tmp_path, models=models, maps="none", **QUICK).metrics["models"]
    assert [row["model"] for row in rows] == ["ours", "mine", "Plain", "Plain-2"]
    first, *others = (json_of(tmp_path / row["folder"] / "run.json")["splits"] for row in rows)
    assert others == [first] * 3
    with pytest.raises(PgcidlError, match="Two models are named mean"):
        pgcidl.compare(*study, tmp_path, models=["mean", {"mean": Plain}], **QUICK)


def test_an_unfinished_run_trains_only_its_missing_fold(study, tmp_path, monkeypatch):
    def stop(*_, **__):
        raise KeyboardInterrupt

    options = {"model": Scoring, "maps": "none"} | QUICK
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("pgcidl.workflows.study.predict_and_finish", stop)
        pgcidl.train(*study, tmp_path, **options)
    kept, lost = (tmp_path / f"model/head-{fold}.safetensors" for fold in (0, 1))
    before = kept.stat().st_mtime_ns, lost.read_bytes()
    lost.unlink()
    assert pgcidl.train(*study, tmp_path, **options).metrics["n"] == 20
    assert (kept.stat().st_mtime_ns, lost.read_bytes()) == before


def test_a_module_trains_its_encoder_too(train, cohort, tmp_path):
    train(tmp_path / "run", model=Scoring, end_to_end=True, steps=2, epochs=None, maps="none")
    assert len(pgcidl.load(tmp_path / "run", model=Scoring)(cohort.test_slides[0]).tiles)
