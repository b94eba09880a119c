import re

import numpy as np
import pytest
import torch
from other_tools import save_tensor, trident, write_h5
from support import json_of, write_table

import pgcidl
from pgcidl import PgcidlError
from pgcidl.cli.app import main

QUICK = {"device": "cpu", "workers": 1, "folds": 2}
LEVELS = np.arange(48) // 2 % 3
VECTORS = (np.random.default_rng(0).normal(size=(48, 6)) + 3 * LEVELS[:, None]).astype(np.float32)
CORNERS = np.array([(32 * n, 0) for n in range(5)])
TILING = {"coords": {"patch_size": 512, "target_magnification": 20, "patch_size_level0": 32}}
WRITERS = {
    "vector": lambda p, v: write_h5(p.with_suffix(".h5"), {"features": v, "coords": CORNERS}),
    "row": lambda p, v: write_h5(p.with_suffix(".h5"), {"features": v[None]}),
    "placed": lambda p, v: write_h5(p.with_suffix(".h5"), {"feats": v[None], "coords": CORNERS}),
    "tensor": lambda p, v: save_tensor(p.with_suffix(".pt"), torch.tensor(v)),
    "tensor row": lambda p, v: save_tensor(p.with_suffix(".pt"), torch.tensor(v[None])),
}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root = tmp_path_factory.mktemp("embeddings")
    rows = []
    for n, (vector, level) in enumerate(zip(VECTORS, LEVELS, strict=True)):
        trident(root / "job", f"s{n}", vector + np.eye(5, 6, dtype=np.float32), CORNERS)
        path = root / f"job/slide_features_titan/s{n}.h5"
        write_h5(path, {"features": vector, "coords": CORNERS}, TILING)
        labels = {"label": "tumour" if level else "normal", "grade": level}
        outcome = {"months": 100 - 30 * level - n // 2, "event": 1}
        rows.append({"slide_id": f"s{n}", "patient_id": f"p{n // 2}"} | labels | outcome)
    return root / "job/slide_features_titan", write_table(root / "labels.csv", rows)


@pytest.fixture(scope="module")
def run(study, tmp_path_factory):
    return pgcidl.train(*study, tmp_path_factory.mktemp("run") / "out", **QUICK).out


@pytest.mark.parametrize("level", ["slide", "patient"])
@pytest.mark.parametrize(
    ("options", "score"),
    [
        ({}, "auc"),
        ({"label_column": "grade", "ordinal": True}, "auc"),
        ({"label_column": "grade", "regression": True}, "pearson_r"),
        ({"time_column": "months", "event_column": "event"}, "c_index"),
    ],
)
def test_every_target_is_learnt_and_nothing_speaks_of_tiles(study, tmp_path, options, score, level):
    result = pgcidl.train(*study, tmp_path / "run", level=level, **QUICK, **options)
    assert result.metrics[score]["value"] > 0.75
    assert not result.metrics["faithfulness"]["n"]
    assert not [*result.out.rglob("tiles.csv"), *result.out.glob("*measurements.csv")]
    for name in ("report.html", "methods.txt", "model/README.md", "checklist.md"):
        text = (result.out / name).read_text()
        text = re.sub(r"<(style|script).*?</\1>|<[^>]*>", "", text, flags=re.S)
        assert "There is no map" in text or name == "checklist.md"
        assert not re.findall(r"\b(?:tiles?|heatmaps?|(?<!no )maps?|faithful\w*|area of)\b", text)


@pytest.mark.parametrize("layout", WRITERS)
def test_each_layout_gives_the_same_answer(run, tmp_path, layout):
    model = pgcidl.load(run)
    answer = model(WRITERS[layout](tmp_path / "a", VECTORS[2]))
    assert answer.probabilities == pytest.approx(model(VECTORS[2]).probabilities)
    assert answer.prediction == "tumour"
    assert answer.tiles.empty
    with pytest.raises(PgcidlError, match="no map"):
        answer.plot()


def test_the_console_says_that_there_is_no_map(run, study, tmp_path, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["predict", str(run), str(study[0]), "--out", str(tmp_path / "out"), "--memory-gb=1"])
    assert "There is no map" in capsys.readouterr().out


@pytest.mark.parametrize("layout", ["vector", "tensor row"])
def test_a_mix_is_refused_by_name(study, tmp_path, layout):
    for n, vector in enumerate(VECTORS):
        if n < 8:
            WRITERS[layout](tmp_path / f"in/s{n}", vector)
        else:
            write_h5(tmp_path / f"in/s{n}.h5", {"features": np.tile(vector, (9, 1))})
    with pytest.raises(PgcidlError, match=r"mixes slide embeddings.*s0\..*tile features \(s10"):
        pgcidl.train(tmp_path / "in", study[1], tmp_path / "run", **QUICK)


def test_a_job_folder_gives_its_tiles_and_neither_model_takes_the_other_kind(run, study, tmp_path):
    job = study[0].parent
    tiles = pgcidl.train(job, study[1], tmp_path / "run", maps="none", **QUICK).out
    assert "slide_features_titan are left out" in json_of(tiles / "run.json")["warnings"][0]
    with pytest.raises(PgcidlError, match=r"s0\.h5 has one embedding for a slide, but"):
        pgcidl.predict(tiles, study[0] / "s0.h5", tmp_path / "a")
    with pytest.raises(PgcidlError, match=r"s0\.h5 has tile features, but"):
        pgcidl.predict(run, job / "features_uni_v1/s0.h5", tmp_path / "b")
    with pytest.raises(PgcidlError, match="one vector"):
        pgcidl.load(tiles)(VECTORS[0])
    with pytest.raises(PgcidlError, match="Give one such vector"):
        pgcidl.load(run)(VECTORS)


def test_a_plain_layer_is_a_model_of_embeddings(study, tmp_path):
    result = pgcidl.train(*study, tmp_path / "run", model=torch.nn.Linear, epochs=1, **QUICK)
    assert result.metrics["n"] == len(VECTORS)


def test_a_model_of_tiles_takes_rows_without_positions_as_single_tiles(study, tmp_path):
    for n, vector in enumerate(VECTORS):
        write_h5(tmp_path / f"bags/s{n}.h5", {"features": np.tile(vector, (9, 1))})
        write_h5(tmp_path / f"rows/s{n}.h5", {"features": vector[None]})
    run = pgcidl.train(tmp_path / "bags", study[1], tmp_path / "run", maps="none", **QUICK).out
    result = pgcidl.predict(run, tmp_path / "rows", tmp_path / "out", maps="none")
    assert len(result.predictions) == len(VECTORS) and not result.failed
    assert "taken for a single tile" in " ".join(json_of(result.out / "run.json")["warnings"])
