import dataclasses
import logging
import re
import shutil
import statistics

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import contents_of, json_of, probabilities_of, tiny_spec

import pgcidl
from pgcidl import PgcidlError
from pgcidl.compute.worker import Worker
from pgcidl.features.extractor import Extractor
from pgcidl.models.registry import MODELS
from pgcidl.runs.model import ModelFolder
from pgcidl.training import steps
from pgcidl.training.encoder_trainer import EncoderTrainer

PRETRAINED = tiny_spec().pretrained(32, None).state_dict()
THOROUGHLY_TESTED = "pgcidl-v3", "pgcidl-paper", "abmil", "mean"


def encoder_of(out):
    return load_file(out / "model" / "encoder-0.safetensors")


def tuned_epochs(out):
    return [epoch for epoch in json_of(out / "run.json")["history"]["0"] if epoch["end_to_end"]]


@pytest.fixture
def noted(monkeypatch):
    """`noted(owner, name)` gives a list that fills with the arguments of each call."""

    def note(owner, name):
        calls, original = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or original(*a, **k))
        return calls

    return note


@pytest.mark.parametrize("model", [name for name in MODELS if name not in THOROUGHLY_TESTED])
def test_every_models_steps_reach_the_encoder(train, cohort, tmp_path, monkeypatch, model):
    """As few slides as there can be, and none to predict, because some of these heads are large."""
    recipe = dataclasses.replace(MODELS[model].recipe, epochs=1)
    monkeypatch.setattr(MODELS[model], "recipe", recipe)
    slides = sorted(cohort.slides.iterdir())[:2]
    monkeypatch.setattr("pgcidl.training.fit.announce_time", lambda *arguments: None)
    out = train(tmp_path, slides, end_to_end=True, model=model, epochs=1).out
    assert not torch.equal(encoder_of(out)["0.weight"], PRETRAINED["0.weight"])


@pytest.mark.parametrize("model", THOROUGHLY_TESTED)
def test_a_model_trains_its_encoder_and_predicts_with_it(train, cohort, tmp_path, model):
    out = train(tmp_path / "run", end_to_end=True, model=model, encoder_lr=1e-3, seed=2).out
    after = encoder_of(out)
    changed = {name for name in PRETRAINED if not torch.equal(PRETRAINED[name], after[name])}
    assert changed == {"0.weight", "0.bias", "1.weight", "1.bias"}
    assert not (out / "checkpoints").exists()
    # The stored model gives the validation slides the loss of the epoch that was kept.
    names = json_of(out / "run.json")["splits"][0]["val"]
    slides = [cohort.slides / f"{name}.tiff" for name in names]
    again = pgcidl.predict(out, slides, tmp_path / "again", maps="none", device="cpu").out
    logits = [list(json_of(again / "slides" / n / "slide.json")["logits"].values()) for n in names]
    labels = torch.tensor([int(name[1:]) % 2 for name in names])
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits).double(), labels)
    (kept,) = [epoch["val_loss"] for epoch in tuned_epochs(out) if epoch["kept"]]
    assert kept == min(e["val_loss"] for e in tuned_epochs(out))
    assert float(loss) == pytest.approx(kept, abs=1e-6)


def test_the_maps_level_follows_normal_slides_that_did_not_train_the_encoder(
    train, cohort, tmp_path
):
    out = train(tmp_path / "run", end_to_end=True, recipe="paper", encoder_lr=1e-3).out
    assert any(epoch["kept"] for epoch in tuned_epochs(out))
    model, (split,) = pgcidl.load(out, device="cpu"), json_of(out / "run.json")["splits"]
    normal = [name for name in split["val"] if int(name[1:]) % 2 == 0]
    means = [model(cohort.slides / f"{name}.tiff").tiles["score"].mean() for name in normal]
    head = ModelFolder.open(out / "model").classifier(0).head
    assert head.normal.item() == pytest.approx(statistics.mean(means), abs=1e-5)


def test_if_training_does_clear_harm_the_result_is_the_frozen_run(train, tmp_path, monkeypatch):
    step = torch.optim.Adam.step

    def uphill(self):
        for group in self.param_groups:
            group["maximize"] = len(self.param_groups) == 2  # the head's and the encoder's
        step(self)

    monkeypatch.setattr(torch.optim.Adam, "step", uphill)
    out = train(tmp_path / "a", end_to_end=True, encoder_lr=0.01, seed=2).out
    assert not any(epoch["kept"] for epoch in tuned_epochs(out))
    torch.testing.assert_close(encoder_of(out), PRETRAINED, rtol=0, atol=0)
    assert probabilities_of(out) == probabilities_of(train(tmp_path / "b", epochs=None, seed=2).out)
    assert "was kept as it came" in (out / "report.html").read_text()


@pytest.mark.parametrize(("second_pass", "tiles"), [(None, 32), ("exact", 48)])
def test_the_second_pass_takes_a_sample_or_all(train, tmp_path, noted, second_pass, tiles):
    calls = noted(Worker, "backpropagate")
    train(tmp_path, end_to_end=True, model="pgcidl-paper", epochs=1, second_pass=second_pass)
    assert [len(call[2]) for call in calls[-12:]] == [tiles] * 12


def test_two_slides_a_step_and_none_of_them_from_validation(train, tmp_path, noted):
    calls = noted(steps, "checked_loss")
    out = train(tmp_path, end_to_end=True, model="pgcidl-paper", epochs=1, slides_per_step=2).out
    assert [len(call[1]) for call in calls] == [2] * 6
    seen = sorted(name for call in calls for name in call[1])
    assert seen == sorted(json_of(out / "run.json")["splits"][0]["train"])


def test_the_time_is_estimated_before_any_long_work(train, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("pgcidl"), "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO, "pgcidl"):
        train(tmp_path, end_to_end=True, epochs=None, steps=3)
    assert re.search(r"3 steps. Estimated time: \d+ .*Features in.*After 3", caplog.text, re.S)


def test_folds_each_train_their_own_encoder(train, cohort, tmp_path):
    out = train(tmp_path, labels=cohort.unsplit, end_to_end=True, folds=2, recipe="paper").out
    assert len(probabilities_of(out)) == 20
    first, second = (load_file(path) for path in (out / "model").glob("encoder-*"))
    assert not torch.equal(first["0.weight"], second["0.weight"])
    assert not any("encoder was trained" in w for w in json_of(out / "run.json")["warnings"])
    with pytest.raises(PgcidlError, match="holds 2 encoders"):
        pgcidl.inspect(cohort.test_slides, encoder=out)


@pytest.mark.parametrize("broken", ["encode", "backpropagate"])
def test_values_that_are_not_finite_name_the_slide_and_spare_the_checkpoint(
    train, tmp_path, monkeypatch, broken
):
    settings = {"end_to_end": True, "recipe": "paper", "model": "mean"}
    wanted = train(tmp_path / "a", **settings).out
    victim = json_of(wanted / "run.json")["splits"][0]["train"][-1]
    original = getattr(Worker, broken)

    def poisoned(self, encoder, tiles, *rest, **named):
        result = original(self, encoder, tiles, *rest, **named)
        if tiles.path.stem == victim:
            (encoder.trainable()[0].grad if result is None else result).fill_(torch.nan)
        return result

    with monkeypatch.context() as patch:
        patch.setattr(Worker, broken, poisoned)
        patch.setattr("pgcidl.training.encoder_trainer.Checkpoint.is_due", lambda self: True)
        with pytest.raises(PgcidlError, match=f"not finite on {victim}. The last good checkpoint"):
            train(tmp_path / "b", **settings)
    (checkpoint,) = (tmp_path / "b").rglob("checkpoint.safetensors")
    assert all(tensor.isfinite().all() for tensor in load_file(checkpoint).values())
    found = train(tmp_path / "b", **settings).out
    assert contents_of(found / "model") == contents_of(wanted / "model")


def test_a_run_stopped_in_validation_does_not_encode_those_slides_again(
    train, tmp_path, monkeypatch, noted
):
    settings = {"end_to_end": True, "epochs": 1, "encoder_lr": 1e-3}
    wanted = train(tmp_path / "a", **settings).out

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("pgcidl.training.encoder_trainer.Position.begin_next_epoch", interrupt)
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path / "b", **settings)
    encoded = noted(EncoderTrainer, "_encode")
    found = train(tmp_path / "b", **settings).out
    assert contents_of(found / "model") == contents_of(wanted / "model")
    assert not encoded


def test_the_colour_scale_is_the_validation_slides_and_does_not_encode_them_again(
    train, cohort, tmp_path, noted
):
    stored = noted(Extractor, "_store")
    options = {"end_to_end": True, "recipe": "paper", "epochs": 1, "cache": tmp_path / "cache"}
    out = train(tmp_path / "run", **options).out
    (split,) = json_of(out / "run.json")["splits"]
    names = [call[1].path.stem for call in stored]
    assert [names.count(name) for name in split["val"]] == [1] * len(split["val"])  # when frozen
    model = pgcidl.load(out, device="cpu")
    scores = [model(cohort.slides / f"{name}.tiff").tiles["score"] for name in split["val"]]
    wanted = max(np.percentile(np.abs(own), 99) for own in scores)
    assert ModelFolder.open(out / "model").score_limit() == pytest.approx(wanted, rel=0.05)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder_lr": 1e-4}, "--encoder-lr is for training the encoder"),
        ({"epochs": None, "steps": 5}, "--steps is for training the encoder"),
        ({"end_to_end": True, "steps": 5}, "--steps and --epochs both"),
        ({"end_to_end": True, "epochs": None, "steps": 5, "recipe": "paper"}, "counts --epochs"),
        ({"end_to_end": True, "encoder_stages": 2}, "tiny has 1"),
        ({"end_to_end": True, "second_pass": "half"}, "--second-pass cannot be 'half'"),
    ],
)
def test_settings_that_cannot_apply_are_refused(train, tmp_path, settings, message):
    with pytest.raises(PgcidlError, match=message):
        train(tmp_path, **settings)


@pytest.mark.parametrize("recipe", ["warm", "paper"])
def test_backward_passes_are_as_exact_as_forward_ones(train, tmp_path, monkeypatch, recipe):
    cudnn = torch.backends.cudnn
    backward = torch.Tensor.backward
    settings = set()

    def noting(*arguments):
        may_round = cudnn.conv.fp32_precision != "ieee" if hasattr(cudnn, "conv") else None
        settings.add((cudnn.allow_tf32 if may_round is None else may_round, cudnn.deterministic))
        backward(*arguments)

    monkeypatch.setattr(torch.Tensor, "backward", noting)
    train(tmp_path, end_to_end=True, model="abmil", recipe=recipe, epochs=1)
    assert settings == {(False, True)}
    assert not cudnn.deterministic


@pytest.mark.parametrize("kept_bytes", [None, 500])
def test_a_fold_without_its_whole_encoder_is_trained_again(train, tmp_path, kept_bytes):
    def run():
        return train(tmp_path, end_to_end=True, model="mean", epochs=1)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pgcidl.runs.card.ModelCard.write", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run()
    path = tmp_path / "model" / "encoder-0.safetensors"
    whole = path.read_bytes()
    path.unlink()
    if kept_bytes:
        path.write_bytes(whole[:kept_bytes])
    assert not run().failed
    assert path.read_bytes() == whole


def test_a_slide_that_is_replaced_during_training_stops_it(train, cohort, tmp_path, monkeypatch):
    slides = shutil.copytree(cohort.slides, tmp_path / "slides")
    update = EncoderTrainer._update

    def replacing(*arguments):
        shutil.copyfile(slides / "s17.tiff", slides / "s00.tiff")
        update(*arguments)

    monkeypatch.setattr(EncoderTrainer, "_update", replacing)
    with pytest.raises(PgcidlError, match=r"s00\.tiff was replaced"):
        train(tmp_path / "run", slides, end_to_end=True, model="mean", epochs=1)
    assert not (tmp_path / "run" / "model").exists()
