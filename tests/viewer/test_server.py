import io
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import h5py
import numpy as np
import psutil
import pytest
import tifffile
from browsing import ask, request, slide_path, viewing
from PIL import Image
from safetensors.torch import load_file, save_file
from support import LESION, json_of, probabilities_of, rows_of, scene, write_slide, write_table

import pgcidl
from pgcidl.features.file import read_bag
from pgcidl.fine.map import TUMOUR, FineMap
from pgcidl.formats import MODEL


def picture(link, path):
    return np.asarray(Image.open(io.BytesIO(request(link, f"api/{path}").content)), float)


def what_if(link, slide_id, rows):
    return ask(link, f"{slide_path(link, slide_id)}/models/0/what-if", rows)


def tumour_rows(out, slide_id):
    tiles = rows_of(out / "slides" / slide_id / "tiles.csv")
    return [number for number, tile in enumerate(tiles) if tile["factor"] == "tumour"]


def stored_without_tumour(out, slide_id):
    without = json_of(out / "slides" / slide_id / "slide.json")["factors"]["tumour"]["without"]
    probabilities = pytest.approx(without["probabilities"], rel=1e-3)
    return {"probabilities": probabilities, "prediction": without["prediction"]}


def test_the_command_listens_on_loopback_alone_and_ends_cleanly(trained):
    command = [sys.executable, "-m", "pgcidl", "view", trained]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            link = process.stdout.readline().strip()
            assert re.fullmatch(r"http://127\.0\.0\.1:\d+/[\w-]{32}/", link)
            assert request(link).status == 200
            assert {c.laddr.ip for c in process.net_connections()} == {"127.0.0.1"}
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0


def test_only_the_right_token_and_host_get_only_this_runs_slides(trained):
    with viewing(trained) as link, viewing(trained) as other:
        root, token = f"http://{urlsplit(link).netloc}/", urlsplit(link).path[1:]
        for wrong in ("", urlsplit(other).path[1:], token[:-2] + "/", "%C3%A9/"):
            for path in ("", "main.js", "api/overview", "api/slides/0/tiles/0/0/0"):
                assert request(root + wrong, path).status == 403
        for host in ("example.org", "localhost.example.org", "localhost:1@example.org", ""):
            assert request(link, Host=host).status == 403
        assert request(link, Host="localhost:9000").status == 200
        for path in (
            *("run.json", "../run.json", "../../server.py", "%2e%2e/server.py"),
            *("api/slides/4", "api/slides/-1", "api/slides/0/models/1"),
            *("api/slides/0/tiles/0/1/0", "api/slides/0/tiles/999999999/0/0"),
            "api/slides/0/squares/0/0/99999999",
        ):
            assert request(link, path).status == 404, path
        for rows, status in (([48], 404), ([-1], 400), (["1"], 400), ({}, 400)):
            assert request(link, "api/slides/0/models/0/what-if", rows).status == status
        with pytest.raises(pgcidl.PgcidlError, match="another --port"):
            viewing(trained, port=urlsplit(link).port).__enter__()


def test_no_level_shows_the_label_or_the_macro_image(trained, tmp_path):
    image, green = scene(1, LESION), np.full((64, 80, 3), (0, 255, 0), np.uint8)
    with tifffile.TiffWriter(path := tmp_path / "named.svs") as tiff:
        tiff.write(image, tile=(64, 64), description="Aperio\n320x256|MPP = 1", metadata=None)
        for name in ("thumbnail", "label", "macro"):
            tiff.write(green, description=f"Aperio\n{name} 80x64", metadata=None, subfiletype=1)
    with viewing(pgcidl.predict(trained, path, tmp_path / "out").out) as link:
        assert np.abs(picture(link, "slides/0/tiles/0/0/0") - image).mean() < 1
        for halvings in range(6):
            pixels = picture(link, f"slides/0/tiles/{halvings}/0/0")
            assert (pixels[..., 1] - pixels[..., 0]).max() < 30


def test_a_drawn_region_gives_what_predict_gives_without_its_tiles(
    cross_validated, cohort, tmp_path
):
    pgcidl.extract(cohort.slides / "s17.tiff", tmp_path / "own", encoder="tiny")
    features, coords = read_bag(tmp_path / "own" / "s17.h5")
    gone = coords[:, 0] < 128
    out = pgcidl.predict(cross_validated, tmp_path / "own", tmp_path / "out").out
    with h5py.File(tmp_path / "own" / "s17.h5") as file:
        header = file.attrs["pgcidl"].replace('"tiles": 48', f'"tiles": {(~gone).sum()}')
    with h5py.File(tmp_path / "s17.h5", "w") as file:
        file.update(features=features[~gone], coords=coords[~gone])
        file.attrs["pgcidl"] = header
    fewer = pgcidl.predict(cross_validated, tmp_path / "s17.h5", tmp_path / "fewer", maps="none")
    with viewing(out) as link:
        answer = what_if(link, "s17", np.flatnonzero(gone).tolist())["probabilities"]
        assert "No tile is left" in what_if(link, "s17", list(range(48)))["problem"]
    assert list(answer.values()) == pytest.approx(probabilities_of(fewer.out)["s17"])
    assert list(answer.values()) != pytest.approx(probabilities_of(out)["s17"])


def test_a_patients_other_slides_stay_in_the_bag(trained, cohort, tmp_path):
    table = write_table(tmp_path / "t.csv", [r | {"label": "tumour"} for r in cohort.rows[16:18]])
    options = {"labels": table, "level": "patient"}
    out = pgcidl.predict(trained, cohort.test_slides[:2], tmp_path / "out", **options).out
    with viewing(out) as link:
        answer = what_if(link, "s17", list(range(48)))["probabilities"]
    assert list(answer.values()) == pytest.approx(probabilities_of(trained)["s16"])


def test_moved_slides_and_a_lost_cache_and_model_are_found_or_named(trained, tmp_path):
    shutil.copytree(trained / "model", tmp_path / "model")
    slide = write_slide(tmp_path / "old" / "s17.tiff", scene(17, LESION))
    out = pgcidl.predict(tmp_path / "model", slide, tmp_path / "out", cache=tmp_path / "cache").out
    shutil.rmtree(tmp_path / "cache")
    rows, elsewhere = tumour_rows(out, "s17"), {"cache": tmp_path / "empty"}
    for name in ("old", "model"):
        (tmp_path / name).rename(tmp_path / f"moved-{name}")
    with viewing(out, **elsewhere) as link:
        assert "--slides" in ask(link, "slides/0")["notice"]
        assert picture(link, "slides/0/tiles/0/0/0").shape == (256, 320, 3)
        assert "--run" in what_if(link, "s17", rows)["problem"]
    namesake = write_slide(tmp_path / "other" / "s17.tiff", scene(16))
    with viewing(out, slides=[namesake.parent], **elsewhere) as link:
        assert "not the file that was predicted" in ask(link, "slides/0")["notice"]
    with viewing(out, slides=[tmp_path], model=tmp_path / "moved-model", **elsewhere) as link:
        assert ask(link, "slides/0")["notice"] == ""
        assert np.abs(picture(link, "slides/0/tiles/0/0/0") - scene(17, LESION)).mean() < 1
        assert what_if(link, "s17", rows) == stored_without_tumour(out, "s17")


def test_a_model_with_other_logits_gives_no_answer(trained, train, tmp_path):
    other = train(tmp_path, model_options={"penalty": 10}).out
    with viewing(trained, model=other) as link:
        assert "no longer give the stored prediction" in what_if(link, "s17", [0])["problem"]


def test_a_prediction_accepts_no_other_model_however_close_its_logits(trained, cohort, tmp_path):
    out = pgcidl.predict(trained, cohort.slides / "s17.tiff", tmp_path / "out").out
    other = shutil.copytree(trained / "model", tmp_path / "model")
    head = load_file(other / "head-0.safetensors")
    nudged = {name: t * 1.001 if t.is_floating_point() else t for name, t in head.items()}
    save_file(nudged, other / "head-0.safetensors", {"pgcidl_format": str(MODEL.version)})
    with viewing(out, model=other) as link:
        assert "no longer give the stored prediction" in what_if(link, "s17", [0])["problem"]


def test_a_fine_maps_cells_are_served_and_no_others(fine_run, trained):
    fine = FineMap.read(fine_run / "slides/g17")
    row, column = np.argwhere(fine.factors == TUMOUR)[0]
    with viewing(fine_run) as link:
        cells = f"{slide_path(link, 'g17')}/models/0/cells"
        wanted = {"factor": 0, "score": fine.scores[row, column]}
        assert ask(link, f"{cells}/{column}/{row}") == wanted
        assert request(link, f"api/{cells}/0/{len(fine.factors)}").status == 404
    with viewing(trained) as link:
        assert request(link, "api/slides/0/models/0/cells/0/0").status == 404


def test_reviews_from_two_viewers_are_all_kept_and_export_as_text(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    with viewing(run) as first, viewing(run) as second, ThreadPoolExecutor(4) as pool:
        path = f"{slide_path(first, 's17')}/models/0/review"

        def save(reader, link=first, verdict="right", comment=""):
            return ask(link, path, {"reader": reader, "verdict": verdict, "comment": comment})

        list(pool.map(save, "abcdefgh", [first, second] * 4))
        save("a", verdict="wrong", comment='=1+1,\n"é"')
        save("b", verdict="")
        bad = {"reader": "", "verdict": "maybe", "comment": ""}
        assert request(first, f"api/{path}", bad).status == 400
    with viewing(run) as link:
        assert request(link, "reviews.csv").content == (run / "reviews.csv").read_bytes()
    rows = {row["reader"]: row for row in rows_of(run / "reviews.csv")}
    assert sorted(rows) == list("acdefgh")
    wanted = {"slide_id": "s17", "label": "tumour", "verdict": "wrong", "comment": '\'=1+1,\n"é"'}
    assert rows["a"].items() >= wanted.items()
    assert len(list((run / "reviews").iterdir())) == 10
