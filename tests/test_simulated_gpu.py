"""Every path on a simulated GPU, which is the second of two. `test_gpu.py` needs a real one."""

import dataclasses

import numpy as np
import pytest
import torch
from glands import VALUES
from simulated_gpu import simulated_gpus
from support import probabilities_of, rows_of, write_table

import pgcidl
from pgcidl.features.file import read_bag, read_header
from pgcidl.models.bag import Bag
from pgcidl.models.classifier import Classifier
from pgcidl.models.contract import Task
from pgcidl.models.pgcidl.smoothing import _remembered_grid
from pgcidl.models.registry import MODELS, RETIRED, build_model

GPU = "cuda:1"


@pytest.fixture
def gpus(monkeypatch, tmp_path):
    monkeypatch.setenv("PGCIDL_CACHE", str(tmp_path / "cache"))
    with simulated_gpus() as simulated:
        yield simulated
    _remembered_grid.cache_clear()  # or a real GPU would get these tensors


@pytest.fixture
def gpu(gpus):
    yield GPU
    assert gpus.started == {1}


@pytest.fixture(autouse=True)
def _short(monkeypatch):
    """One epoch, and no time for pictures, which no device draws."""
    for model in MODELS.values():
        if model.recipe:
            monkeypatch.setattr(model, "recipe", dataclasses.replace(model.recipe, epochs=1))
    monkeypatch.setattr("pgcidl.reporting.slide_files.write_overview", lambda *_: None)


@pytest.fixture
def few(glands, tmp_path):
    """Eight slides to learn from, and two to test."""
    return write_table(tmp_path / "few.csv", glands.rows[:8] + glands.rows[-2:])


def test_a_tensor_that_is_left_on_the_cpu_fails(gpus, monkeypatch, fit, tmp_path):
    there = torch.nn.Linear(3, 3).to(GPU)(torch.ones(3, device=GPU))
    here = torch.ones(3)
    assert (there[here.long()] * here.sum()).device == torch.device(GPU)
    for mistake in (
        lambda: there + here,
        lambda: there + here.to("cuda:0"),
        lambda: here[there.long()],
        lambda: here.sum().add_(there.sum()),
        lambda: np.asarray(there.detach()),
        lambda: torch.rand(3, device=GPU, generator=torch.Generator()),
    ):
        with pytest.raises((RuntimeError, TypeError), match=r"device|GPU|cuda"):
            mistake()
    logits = Classifier.logits
    monkeypatch.setattr(Classifier, "logits", lambda *given: logits(*given) + torch.zeros(2))
    with pytest.raises(RuntimeError, match="same device"):
        fit(tmp_path / "run", label_column="BRAF", model="mean", device=GPU)


@pytest.mark.parametrize("fine", [False, True])
@pytest.mark.parametrize(("device", "used"), [(GPU, {1}), ("cuda", {0, 1})])
def test_encoding(gpus, glands, tmp_path, monkeypatch, fine, device, used):
    monkeypatch.setattr("pgcidl.encoders.encoder.Encoder.batch_size", 20)
    slide = glands.slides / "g01.tiff"
    for name, chosen in {"there": device, "here": "cpu"}.items():
        options = {"fine": fine, "device": chosen, "cache": tmp_path / f"cache-{name}"}
        pgcidl.extract(slide, tmp_path / name, encoder="tiny-tokens", workers=2, **options)
    there, here = tmp_path / "there" / "g01.h5", tmp_path / "here" / "g01.h5"
    np.testing.assert_allclose(read_bag(there)[0], read_bag(here)[0], atol=1e-5)
    assert bool(read_header(there).cells) == fine
    assert gpus.started == used


def test_the_trial_of_a_lower_precision(gpu, glands, tmp_path, monkeypatch):
    monkeypatch.setattr("pgcidl.compute.runtime.fastest_precision", lambda device: "bfloat16")
    pgcidl.extract(glands.slides / "g01.tiff", tmp_path / "out", encoder="tiny", device=gpu)
    assert read_header(tmp_path / "out" / "g01.h5").precision == "bfloat16"


@pytest.mark.parametrize("model", MODELS)
def test_each_model_trains_on_frozen_features_and_maps(gpu, fit, outcomes, tmp_path, model):
    by_label = [[row for row in outcomes.rows if row["BRAF"] == label][1:] for label in (0, 1)]
    chosen = [*by_label[0][:2], *by_label[1][:3]]
    splits = "train", "val", "train", "val", "test"
    rows = [
        {"slide_id": row["slide_id"], "label": row["BRAF"], "split": split}
        for row, split in zip(chosen, splits, strict=True)
    ]
    result = fit(tmp_path / "run", rows, model=model, device=gpu, maps="all")
    assert not result.failed
    assert rows_of(result.out / "slides" / rows[-1]["slide_id"] / "tiles.csv")


@pytest.mark.parametrize(
    "target",
    [
        {"label_column": "BRAF", "model_options": {"smoothing": "on"}, "memory_gb": 0},
        {"label_column": "stage", "ordinal": True, "classes": "I,II,III"},
        {"label_column": "size", "regression": True},
        {"time_column": "months", "event_column": "died", "covariates": "age"},
    ],
    ids=["classes", "grades", "number", "survival"],
)
def test_pgcidl_gives_what_it_does_on_the_cpu(gpu, fit, outcomes, tmp_path, target):
    rows = [
        row | {"stage": row["stage"] or "III", "split": "test" if number < 4 else "train"}
        for number, row in enumerate(outcomes.rows[2:42])
    ]
    for row in rows:
        row["hospital"] = row.pop("fold")
    target = target | {"site_column": "hospital"}
    there = fit(tmp_path / "there", rows, device=gpu, maps="all", **target).predictions
    here = fit(tmp_path / "here", rows, device="cpu", **target).predictions
    assert there.equals(here)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"outlines": True},
        {"model": "mean"},
        {"end_to_end": True, "outlines": True},
        {"end_to_end": True, "recipe": "paper"},
        {"end_to_end": True, "model": "pgcidl-paper", "fine": False},
        {"end_to_end": True, "model": "abmil", "fine": False},
    ],
    ids=str,
)
def test_training_from_slides_with_fine_maps_and_predicting(
    gpu, train_fine, glands, few, tmp_path, options
):
    if "outlines" in options:
        options = options | {"outlines": glands.masks, "mask_values": VALUES}
    run = train_fine(tmp_path / "run", labels=few, device=gpu, epochs=1, **options).out
    slide = glands.slides / "g21.tiff"
    out = pgcidl.predict(run, slide, tmp_path / "out", device=gpu).out
    wanted = probabilities_of(run)["g21"]
    assert probabilities_of(out)["g21"] == pytest.approx(wanted, abs=1e-5)
    answer = pgcidl.load(run, device=gpu)(slide)
    assert list(answer.probabilities.values()) == pytest.approx(wanted, abs=1e-5)


@pytest.mark.parametrize("name", RETIRED)
def test_retired_models_predict(gpu, name):
    model = Classifier(build_model(name, Task(8, 2, normal_class=0), {})).eval()
    features = torch.randn(48, 8)
    cells = torch.cartesian_prod(torch.arange(6), torch.arange(8))
    here = model(Bag(features, cells))
    there = model.to(gpu)(Bag(features.to(gpu), cells.to(gpu)))
    assert torch.equal(there.scores.cpu(), here.scores)


@pytest.mark.parametrize("options", [{}, {"model": "abmil"}, {"end_to_end": True}], ids=str)
def test_a_dry_run(gpu, train_fine, few, tmp_path, options):
    quick = {"labels": few, "fine": False, "dry_run": True}
    assert train_fine(tmp_path / "run", device=gpu, **quick | options).plan


def test_folds_predict_an_array_together(cross_validated, gpu):
    features = torch.rand(12, 12)
    coords = 32 * torch.cartesian_prod(torch.arange(3), torch.arange(4))
    there = pgcidl.load(cross_validated, device=gpu)(features.to(gpu), coords=coords.to(gpu))
    here = pgcidl.load(cross_validated, device="cpu")(features, coords=coords)
    assert there.probabilities == here.probabilities
