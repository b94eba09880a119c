"""Folds and targets that share their passes over bags which are too large to learn from whole."""

from collections import Counter

import h5py
import numpy as np
import pandas as pd
import pytest

import pgcidl
from pgcidl.features.bags import BagFile
from pgcidl.training.fit import FoldJob
from pgcidl.training.folds import FoldRunner

SLIDES = 24
TILES = 400
SMALL_BUDGET = {"memory_gb": 0.002}  # a quarter of it is less than the cohort


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    rng = np.random.default_rng(0)
    (folder / "bags").mkdir()
    for n in range(SLIDES):
        features = rng.normal(size=(TILES, 16)).astype(np.float32)
        features[:60, 0] += 2 * (n % 2)
        with h5py.File(folder / "bags" / f"s{n}.h5", "w") as file:
            file["coords"] = 32 * np.stack(np.divmod(np.arange(TILES), 20), 1)
            file.create_dataset("features", data=features, chunks=(1, 16) if n % 3 else None)
    numbers = np.arange(SLIDES)
    table = pd.DataFrame({"slide_id": [f"s{n}" for n in numbers], "fold": numbers // 2 % 3})
    table["label"] = np.where(numbers % 2, "tumour", "normal")
    table["gene"] = np.where(numbers // 6 % 2, "a", "b")
    table["rare"] = np.where(numbers, "a", "b")
    table["size"] = numbers % 2 + numbers / 50
    table.to_csv(folder / "labels.csv", index=False)
    return lambda out, **options: pgcidl.train(
        folder / "bags", folder / "labels.csv", out, maps="none", device="cpu", **options
    )


@pytest.fixture
def loads(monkeypatch):
    """How often each bag is loaded in this process, with its check."""
    counts = Counter({f"s{n}": 1 for n in range(SLIDES)})
    read = BagFile.read
    monkeypatch.setattr(BagFile, "read", lambda f, *a: counts.update([f.path.stem]) or read(f, *a))
    return counts


def predictions(out):
    return (out / "predictions.csv").read_text()


@pytest.mark.parametrize("target", [{}, {"label_column": "size", "regression": True}])
def test_all_folds_together_load_a_bag_at_most_eight_times(study, loads, tmp_path, target):
    study(tmp_path, workers=1, **SMALL_BUDGET, **target)
    assert 4 <= max(loads.values()) <= 8


@pytest.mark.parametrize("target", [{}, {"label_column": "size", "regression": True}])
def test_neither_the_budget_nor_the_workers_change_the_result(study, tmp_path, target):
    wanted = predictions(study(tmp_path / "forked", workers=2, **target).out)
    for budget in (0, 0.0007, 0.002):
        found = study(tmp_path / str(budget), workers=2, memory_gb=budget, **target)
        assert predictions(found.out) == wanted


def test_a_run_that_was_stopped_between_folds_resumes_to_the_same_result(
    study, tmp_path, monkeypatch
):
    wanted = predictions(study(tmp_path / "whole", **SMALL_BUDGET).out)
    record = FoldJob.record

    def stop_after_one(job, history):
        record(job, history)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(FoldJob, "record", stop_after_one)
        with pytest.raises(KeyboardInterrupt):
            study(tmp_path / "stopped", **SMALL_BUDGET)
    fits = []
    fit = FoldRunner.fit
    monkeypatch.setattr(FoldRunner, "fit", lambda *given: fits.append(given[2]) or fit(*given))
    assert predictions(study(tmp_path / "stopped", **SMALL_BUDGET).out) == wanted
    assert len(fits) == 2


def test_targets_share_the_passes_and_one_that_fails_spares_the_others(study, loads, tmp_path):
    columns = ["label", "rare", "gene"]
    found = study(tmp_path / "shared", label_column=columns, workers=1, **SMALL_BUDGET)
    assert max(loads.values()) <= 8 + 1  # each target predicts by itself
    assert list(found.failed) == ["rare"]
    apart = study(tmp_path / "apart", label_column=columns, workers=1)
    for column in ("label", "gene"):
        folder = f"targets/{column}"
        assert predictions(found.out / folder) == predictions(apart.out / folder)
