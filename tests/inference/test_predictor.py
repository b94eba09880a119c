from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import softmax
from support import probabilities_of, write_table

import pgcidl
from pgcidl.features.bags import BagFile
from pgcidl.inference.predictor import Predictor, SlideFeatures
from pgcidl.models.bag import Bag
from pgcidl.models.classifier import Classifier
from pgcidl.models.maps import FACTORS
from pgcidl.runs.model import ModelFolder
from pgcidl.runs.run import FinishedRun
from pgcidl.runs.slides import SlideRecords

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def slide(cohort, tmp_path_factory):
    """A test slide with a lesion: its feature file's header, and its arrays."""
    out = tmp_path_factory.mktemp("features")
    pgcidl.extract(cohort.slides / "s17.tiff", out, encoder="tiny", device="cpu", workers=1)
    file = BagFile.own(out / "s17.h5")
    return file.header, file.read()


def test_the_record_in_memory_is_the_one_that_training_stored(trained, slide):
    header, arrays = slide
    features = SlideFeatures("s17", header, {0: arrays})
    (result,) = Predictor(ModelFolder.open(trained)).predict([features], CPU)
    records = SlideRecords(FinishedRun.open(trained))
    assert result == records.read("s17")
    stored = records.with_map("s17")
    assert result.measures == {
        n: pytest.approx(own, rel=1e-6) for n, own in stored.measures.items()
    }
    assert result.tile_factors.tolist() == stored.tile_factors.tolist()
    assert (result.coords == arrays.coords).all()


def test_each_factor_has_its_tiles_count_and_area(trained):
    result = SlideRecords(FinishedRun.open(trained)).with_map("s17")
    for name in FACTORS:
        tiles = (result.table["factor"] == name).sum()
        assert result.factors[name].tiles == tiles
        assert result.factors[name].area_mm2 == pytest.approx(tiles * (result.tile_um / 1000) ** 2)


def test_a_part_of_a_bag_gets_the_networks_answer_for_that_part(train, slide, tmp_path):
    model, (_, arrays) = ModelFolder.open(train(tmp_path / "run", model="abmil").out), slide
    kept = np.arange(len(arrays.features)) % 3 == 0
    bag = Predictor(model).load([{0: arrays}], CPU)
    logits = model.classifier(0)(Bag(torch.tensor(arrays.features[kept]))).logits.detach().numpy()
    assert bag.logits_from(kept[None])[0] == pytest.approx(logits.tolist(), abs=1e-5)
    wanted = softmax(logits / bag.calibrator.calibration.temperature)
    assert bag.calibrator.values(bag.logits_from(kept[None]))[0] == pytest.approx(wanted, abs=1e-5)


def test_a_whole_bag_gets_the_same_answer_again_after_class_weighting(
    train, cohort, slide, tmp_path
):
    uneven = [row for n, row in enumerate(cohort.rows) if n not in (1, 3, 5, 7, 9)]
    table = write_table(tmp_path / "labels.csv", uneven)
    out = train(tmp_path / "run", labels=table, model="mean", class_weighting=True).out
    bag = Predictor(ModelFolder.open(out)).load([{0: slide[1]}], CPU)
    assert np.ptp(bag.calibrator.shift) > 0.01
    logits = bag.logits_from(np.ones((1, 48), bool))
    assert bag.calibrator.values(logits)[0] == pytest.approx(probabilities_of(out)["s17"])


def test_end_to_end_each_fold_sees_its_own_encoders_features(cross_validated, slide):
    model, (_, arrays) = ModelFolder.open(cross_validated), slide
    by_fold = {n: replace(arrays, features=arrays.features + n) for n in range(3)}
    bag = Predictor(replace(model, card=replace(model.card, end_to_end=True))).load([by_fold], CPU)
    for own, given in zip(bag.ensemble.bags, by_fold.values(), strict=True):
        np.testing.assert_array_equal(own.features, given.features)


@pytest.mark.parametrize(("model", "has_curves"), [("abmil", True), ("max", False)])
def test_without_maps_no_model_runs_twice(train, tmp_path, monkeypatch, model, has_curves):
    run, runs, forward = train(tmp_path / "run", model=model), [], Classifier.forward
    assert (run.metrics["faithfulness"]["value"] is not None) == has_curves
    assert "Is the heatmap the real reason?" not in run.report.read_text()
    monkeypatch.setattr(Classifier, "forward", lambda *a: runs.append(a) or forward(*a))
    source = SlideRecords(FinishedRun.open(run.out))["s17"].source
    pgcidl.predict(run.out, source, tmp_path / "out", maps="none", device="cpu")
    assert len(runs) == 1
