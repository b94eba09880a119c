"""Which slides calibrate a model, and what it records of them."""

import numpy as np
import pytest
from other_tools import write_h5
from support import json_of, write_table

import pgcidl
from pgcidl.runs.model import ModelFolder

WIDTH = 24
QUICK = {"maps": "none", "workers": 1}


def write_cohort(folder, sites, each):
    """Each site has one class and a look of its own, from which a model can tell the class."""
    rng = np.random.default_rng(0)
    rows = []
    for site in range(sites):
        look = rng.normal(size=WIDTH)
        for number in range(each):
            name = f"{site}-{number}"
            write_h5(folder / "bags" / f"{name}.h5", {"features": rng.normal(look, 1, (3, WIDTH))})
            rows.append({"slide_id": name, "label": site % 2, "site": f"site{site}"})
    return folder / "bags", write_table(folder / "labels.csv", rows)


@pytest.fixture(scope="module")
def confounded(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("confounded"), sites=20, each=6)


def sources(run):
    stored = json_of(run / "model" / "calibration-0.json")
    return [tuple(stored[f"{name}_source"].values()) for name in ("validation", "out_of_fold")]


@pytest.mark.parametrize("regression", [False, True])
def test_the_rate_holds_at_new_sites(confounded, tmp_path, regression):
    result = pgcidl.train(*confounded, tmp_path, split_by="site", regression=regression, **QUICK)
    assert result.metrics["conformal"]["coverage"]["value"] > 0.8
    assert sources(tmp_path) == [("inner folds", True), ("test slides", True)]


@pytest.mark.parametrize(
    ("options", "slides"),
    [({}, "inner folds"), ({"model": "mean", "epochs": 10, "seed": 1}, "validation slides")],
)
def test_test_slides_of_known_sites_do_not_calibrate_the_folds_together(
    confounded, tmp_path, options, slides
):
    result = pgcidl.train(*confounded, tmp_path, folds=3, **options, **QUICK)
    together = ModelFolder.open(tmp_path).calibration(range(3)).calibration.slides
    accuracy = np.mean([np.argmax(slide.logits) == slide.label for slide in together])
    assert accuracy < 0.7 < result.metrics["auc"]["value"]
    assert sources(tmp_path) == [(slides, True)] * 2
    if slides == "inner folds":
        assert len(together) == 120


@pytest.mark.parametrize(
    ("options", "slides"),
    [({}, "inner folds"), ({"model": "mean", "epochs": 1}, "validation slides")],
)
def test_with_two_sites_patients_calibrate_and_the_model_says_so(tmp_path, options, slides):
    cohort = write_cohort(tmp_path, sites=2, each=15)
    run = pgcidl.train(*cohort, tmp_path / "run", folds=2, **options, **QUICK).out
    assert sources(run) == [(slides, False), ("test slides", False)]


@pytest.mark.parametrize("class_weighting", [False, True])
def test_noise_in_many_tiny_classes_scores_at_chance(tmp_path, class_weighting):
    rng = np.random.default_rng(0)
    rows = [{"slide_id": number, "label": f"class{number % 20}"} for number in range(60)]
    for number in range(60):
        write_h5(tmp_path / "bags" / f"{number}.h5", {"features": rng.normal(size=(8, WIDTH))})
    table = write_table(tmp_path / "labels.csv", rows)
    options = {"class_weighting": class_weighting, **QUICK}
    metrics = pgcidl.train(tmp_path / "bags", table, tmp_path / "run", **options).metrics
    assert metrics["auc"]["value"] == pytest.approx(0.5, abs=0.1)


def test_borrowed_sites_do_not_hide_that_a_new_one_is_unlike_the_others(tmp_path):
    rng = np.random.default_rng(0)
    rows = [{"slide_id": n, "label": n % 2, "site": f"site{n // 20}"} for n in range(80)]
    for number in range(80):
        look = 10 * np.eye(WIDTH)[number // 20 :: 4].sum(0)
        write_h5(tmp_path / "bags" / f"{number}.h5", {"features": rng.normal(look, 1, (3, WIDTH))})
    table = write_table(tmp_path / "labels.csv", rows)
    result = pgcidl.train(tmp_path / "bags", table, tmp_path / "run", split_by="site", **QUICK)
    assert result.metrics["n_unlike"] == 80
