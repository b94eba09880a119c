import shutil

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import LESION, SIDE, json_of, probabilities_of, scene, tiny_spec

import pgcidl
from pgcidl import PgcidlError

QUICK = {"device": "cpu", "workers": 1}


@pytest.fixture(scope="module")
def tuned(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    return train(folder, end_to_end=True, recipe="paper", encoder_lr=1e-3).out


def leak_warnings(out):
    return [text for text in json_of(out / "run.json")["warnings"] if "encoder was trained" in text]


@pytest.mark.parametrize("part", ["", "model", "model/encoder-0.safetensors"])
def test_extract_gives_the_trained_networks_own_vectors(tuned, cohort, tmp_path, part):
    pgcidl.extract(cohort.test_slides[1], tmp_path, encoder=tuned / part, **QUICK)
    network = tiny_spec().build(SIDE).eval()
    network.load_state_dict(load_file(tuned / "model" / "encoder-0.safetensors"))
    tile = torch.tensor(scene(17, LESION)[SIDE : 2 * SIDE, SIDE : 2 * SIDE]).permute(2, 0, 1)
    with h5py.File(tmp_path / "s17.h5") as file, torch.no_grad():
        np.testing.assert_allclose(
            file["features"][0], network(tile[None] / 127.5 - 1)[0], atol=1e-5
        )
    assert pgcidl.inspect(cohort.test_slides, encoder=tuned / part)["slides"][0]["tiles"] == 48


def test_a_model_on_a_trained_encoder_takes_it_along(train, tuned, cohort, tmp_path):
    lent = shutil.copytree(tuned, tmp_path / "lent")
    run = train(tmp_path / "run", encoder=lent, model="abmil").out
    shutil.rmtree(lent)
    out = pgcidl.predict(run, cohort.test_slides, tmp_path / "out", maps="none", **QUICK).out
    assert probabilities_of(out) == probabilities_of(run)
    assert not leak_warnings(run)


def test_slides_that_trained_the_encoder_are_known_by_content(train, tuned, cohort, tmp_path):
    renamed = shutil.copy(cohort.slides / "s03.tiff", tmp_path / "new name.tiff")
    out = pgcidl.predict(tuned, [renamed, cohort.test_slides[0]], tmp_path / "a", maps="none").out
    assert "too good (1): new name." in leak_warnings(out)[0]

    features = pgcidl.extract(cohort.slides, tmp_path / "features", encoder=tuned, **QUICK).out
    run = train(tmp_path / "b", features, cohort.unsplit, encoder=None, folds=2).out
    assert "too good (16)" in leak_warnings(run)[0]
    with pytest.raises(PgcidlError, match="Give --encoder the run that trained it"):
        pgcidl.predict(run, renamed, tmp_path / "c")
    assert leak_warnings(pgcidl.predict(run, renamed, tmp_path / "c", encoder=tuned).out)


def test_training_further_remembers_the_earlier_slides(train, tuned, cohort, tmp_path):
    slides = sorted(cohort.slides.iterdir())
    run = train(tmp_path / "a", slides[4:], encoder=tuned, end_to_end=True, recipe="paper").out
    assert leak_warnings(pgcidl.predict(run, slides[0], tmp_path / "b", maps="none").out)
    with pytest.raises(PgcidlError, match="Leave out --encoder"):
        pgcidl.predict(run, slides[0], tmp_path / "c", encoder=tuned)


def test_what_is_not_a_trained_encoder_is_refused(trained, tuned, cohort, tmp_path):
    cut_off = tmp_path / "cut.safetensors"
    cut_off.write_bytes((tuned / "model" / "encoder-0.safetensors").read_bytes()[:-9])
    for path, message in {
        trained: "holds no trained encoder",
        trained / "model" / "head-0.safetensors": "not an encoder",
        cut_off: "damaged",
        tmp_path / "absent": "no such path",
    }.items():
        with pytest.raises(PgcidlError, match=message):
            pgcidl.inspect(cohort.test_slides, encoder=path)
