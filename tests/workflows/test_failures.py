"""One bad input among good ones, and going on once it is mended."""

import json
import shutil

import h5py
import numpy as np
import pytest
import torch
from support import contents_of, json_of, probabilities_of

import pgcidl
from pgcidl import PgcidlError
from pgcidl._errors import SlideError
from pgcidl._names import safe_name
from pgcidl.cli.app import main
from pgcidl.compute.cache import Cache
from pgcidl.compute.devices import devices_named
from pgcidl.features.bags import BagFile
from pgcidl.inference.predictor import Predictor


def write_bag(path, scale=1, **others):
    with h5py.File(path, "w") as file:
        file.update({"features": scale * np.arange(12.0).reshape(4, 3), **others})
    return path


def test_predict_fails_until_the_slide_is_mended_and_then_takes_it_in(trained, cohort, tmp_path):
    (slides := tmp_path / "slides").mkdir()
    shutil.copy(cohort.test_slides[0], slides)
    (slides / "s17.tiff").write_bytes(b"cut off")
    for _ in range(2):
        assert list(pgcidl.predict(trained, slides, tmp_path / "out").failed) == ["s17"]
    shutil.copy(cohort.test_slides[1], slides)
    assert not pgcidl.predict(trained, slides, tmp_path / "out").failed
    wanted = {name: probabilities_of(trained)[name] for name in ("s16", "s17")}
    assert probabilities_of(tmp_path / "out") == wanted


def test_train_starts_again_with_a_mended_slide_and_keeps_the_earlier_results(
    train, cohort, tmp_path
):
    slides, out = shutil.copytree(cohort.slides, tmp_path / "slides"), tmp_path / "run"
    (slides / "s03.tiff").write_bytes(b"cut off")
    assert list(train(out, slides).failed) == list(train(out, slides).failed) == ["s03"]
    before = contents_of(out / "model")
    shutil.copy(cohort.slides / "s03.tiff", slides)
    assert not train(out, slides).failed
    assert contents_of(out / "before-retry-1" / "model") == before
    assert probabilities_of(out) == probabilities_of(train(tmp_path / "clean").out)


def test_a_failure_does_not_open_a_run_to_other_inputs(trained, cohort, tmp_path):
    (tmp_path / "bad.tiff").write_bytes(b"cut off")
    pgcidl.predict(trained, [cohort.test_slides[0], tmp_path / "bad.tiff"], tmp_path / "out")
    with pytest.raises(PgcidlError, match="other slides"):
        pgcidl.predict(trained, [cohort.test_slides[1], tmp_path / "bad.tiff"], tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "scale", "status"), [("x", 1e30, "bad_features"), ("%" * 90, 1, "long_id")]
)
def test_a_huge_value_or_a_long_id_fails_that_slide_alone(tmp_path, name, scale, status):
    write_bag(tmp_path / "good.h5")
    write_bag(tmp_path / f"{name}.h5", scale)
    found = {slide["slide_id"]: slide["status"] for slide in pgcidl.inspect(tmp_path)["slides"]}
    assert found == {"good": "ok", name: status}


def test_a_bag_that_exhausts_the_memory_fails_alone(trained, cohort, tmp_path, monkeypatch):
    predict = Predictor.predict

    def greedy(self, slides, *others, **options):
        if slides[0].slide_id == "s17":
            torch.empty(2**60, dtype=torch.uint8)
        return predict(self, slides, *others, **options)

    monkeypatch.setattr(Predictor, "predict", greedy)
    result = pgcidl.predict(trained, cohort.test_slides, tmp_path / "out", workers=1, maps="none")
    assert list(result.failed) == ["s17"] and len(probabilities_of(result.out)) == 3


def test_a_replaced_feature_file_is_noticed_and_a_touched_one_is_not(tmp_path):
    file = BagFile.checked(write_bag(tmp_path / "a.h5"), None)
    write_bag(tmp_path / "b.h5").replace(file.path)
    assert file.read().features[3, 2] == 11
    write_bag(tmp_path / "b.h5", 2).replace(file.path)
    with pytest.raises(SlideError, match=r"a\.h5 was replaced"):
        file.read()


def test_negative_positions_are_moved_onto_the_map(tmp_path):
    coords = np.array([[-500, 0], [-400, 0], [-300, 0], [-300, 100]])
    file = BagFile.checked(write_bag(tmp_path / "a.h5", coords=coords), 1.0)
    assert (file.read().coords == coords + np.array([500, 0])).all()
    assert "negative positions" in pgcidl.inspect(tmp_path)["problems"][0]


def test_stamp_1_states_its_tile_size_beside_the_files(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(feats=np.ones((3, 2)), coords=[(0, 0), (224, 0), (448, 0)])
    (tmp_path / "info.json").write_text('{"microns": 512}')
    assert pgcidl.inspect(tmp_path, slide_mpp=2)["slides"][0]["width"] == 3 * 256


def test_a_truncated_head_in_an_unfinished_run_is_trained_again(
    train, cross_validated, cohort, tmp_path
):
    out = shutil.copytree(cross_validated, tmp_path / "run")
    (out / "run.json").write_text(json.dumps(json_of(out / "run.json") | {"finished": False}))
    (out / "model" / "head-1.safetensors").write_bytes(b"")
    train(out, labels=cohort.unsplit, folds=3)
    assert contents_of(out / "model") == contents_of(cross_validated / "model")


def test_an_emptied_hash_is_made_again(tmp_path):
    (slide := tmp_path / "a.svs").write_bytes(bytes(2**20))
    digest = Cache(tmp_path).content_hash(slide)
    (note,) = tmp_path.glob("v1/hashes/*")
    note.write_text(digest[:5])
    assert Cache(tmp_path).content_hash(slide) == digest


def test_feature_files_need_no_cache(fit, tmp_path):
    (tmp_path / "file").touch()
    assert fit(
        tmp_path / "run", label_column="age", regression=True, cache=tmp_path / "file" / "cache"
    ).metrics


def test_one_settings_file_serves_every_command(cohort, tmp_path):
    text = (
        f'labels = "{cohort.labels}"\nencoder = "tiny"\nmodel = "mean"\nepochs = 1\nmaps = "none"\n'
    )
    (config := tmp_path / "study.toml").write_text(text)
    for command, *flags in (["inspect"], ["extract", "--out", str(tmp_path / "features")]):
        with pytest.raises(SystemExit, match=r"^0$"):
            main([command, str(cohort.slides), "--config", str(config), "--workers=1", *flags])


@pytest.mark.parametrize(
    ("works", "capability", "cause"), [(False, (8, 0), "driver"), (True, (7, 0), "sm_70")]
)
def test_an_unusable_gpu_gets_a_remedy_or_the_cpu(monkeypatch, works, capability, cause):
    facts = {"device_count": 1, "is_available": works, "get_device_capability": capability}
    for name, value in (facts | {"get_arch_list": ["sm_75", "sm_90a", "compute_120"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    assert devices_named("auto") == [torch.device("cpu")]
    with pytest.raises(PgcidlError, match=cause):
        devices_named("cuda:0")


def test_the_names_that_windows_reserves_are_encoded_there(monkeypatch):
    monkeypatch.setattr("sys.platform", "win32")
    assert [*map(safe_name, ("CON", "nul.1", "control"))] == ["%43ON", "%6Eul.1", "control"]
