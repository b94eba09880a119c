import numpy as np
import pytest
import torch
from other_tools import MPP, WRITERS, clam, save_tensor, slideflow, stamp, trident
from PIL import Image
from support import LESION, SIDE, json_of, probabilities_of, rows_of, scene, write_slide

import pgcidl
from pgcidl import PgcidlError

CORNERS = np.array([(x, y) for x in range(1, 9) for y in range(1, 7)]) * SIDE


def features_of(index):
    """The colours of a drawn slide's tiles."""
    image = scene(index, LESION if index % 2 else None)
    return image[CORNERS[:, 1], CORNERS[:, 0]].astype(np.float32)


@pytest.fixture
def run_on(train, tmp_path):
    def run(write, *more_inputs, **options):
        for index in range(20):
            write(tmp_path / "bags", f"s{index:02d}", features_of(index), CORNERS)
        inputs = [tmp_path / "bags", *more_inputs]
        return train(tmp_path / "run", inputs, encoder=None, **options)

    return run


def statuses(out):
    return {row["slide_id"]: row["status"] for row in rows_of(out / "predictions.csv")}


@pytest.mark.parametrize("write", WRITERS)
def test_each_tools_folder_trains_and_its_maps_lie_on_the_slides(run_on, tmp_path, write):
    for index in range(20):
        write_slide(tmp_path / "slides" / f"s{index:02d}.tiff", scene(index, LESION), MPP)
    result = run_on(write, tmp_path / "slides", maps="all", epochs=20)
    assert (result.failed, result.metrics["auc"]["value"]) == ({}, 1)
    folder = result.out / "slides" / "s17"
    tiles = rows_of(folder / "tiles.csv")
    assert [[int(t["x"]), int(t["y"])] for t in tiles] == CORNERS.tolist()
    top = max(tiles, key=lambda tile: float(tile["score"]))
    with Image.open(folder / "thumbnail.jpg") as slide:
        colour = slide.getpixel((int(top["x"]) + 16, int(top["y"]) + 16))
    assert colour == pytest.approx(LESION, abs=20)
    assert (folder / "overview.png").is_file()


def test_without_positions_there_is_a_prediction_but_no_map(run_on, cohort):
    out = run_on(
        lambda root, name, values, _: save_tensor(root / f"{name}.pt", torch.tensor(values)),
        maps="all",
    ).out
    assert set(statuses(out).values()) == {"ok"}
    assert {path.name for path in (out / "slides" / "s17").iterdir()} == {"slide.json", "tiles.csv"}
    assert "a prediction but no map" in (out / "report.html").read_text()
    with pytest.raises(PgcidlError, match="positions in pixels are unknown"):
        pgcidl.evaluate(out, cohort.labels, annotations=out)


@pytest.mark.parametrize(("write", "mpp", "in_microns"), [(clam, None, False), (stamp, 1, True)])
def test_without_slides_the_map_claims_no_scale_that_it_lacks(run_on, write, mpp, in_microns):
    folder = run_on(write, maps="all").out / "slides" / "s17"
    slide = json_of(folder / "slide.json")
    assert (slide["mpp"], slide["in_microns"]) == (mpp, in_microns)
    assert (folder / "overview.png").is_file()
    assert (folder / "factors.geojson").is_file() != in_microns


def test_features_of_the_same_width_from_elsewhere_are_refused(run_on, cohort, tmp_path):
    run, new, bag = run_on(trident).out, tmp_path / "new", (features_of(1), CORNERS)
    trident(new, "same", *bag)
    trident(new, "encoder", *bag, encoder="phikon_v2")
    trident(new, "scale", *bag, zoom=20)
    slideflow(new, "tool", *bag)
    clam(new, "unnamed", *bag)
    clam(new, "narrow", bag[0][:, :2], CORNERS)
    out = pgcidl.predict(run, new, tmp_path / "out", maps="none").out
    refused = dict.fromkeys(("encoder", "scale", "tool", "narrow"), "other_features")
    assert statuses(out) == refused | {"same": "ok", "unnamed": "ok"}
    assert "cannot be checked" in " ".join(json_of(out / "run.json")["warnings"])
    with pytest.raises(PgcidlError, match="trained on another tool's features"):
        pgcidl.predict(run, cohort.test_slides, tmp_path / "other")


@pytest.mark.parametrize("trained_on", ["h5_files", "pt_files"])
def test_positions_at_only_one_of_training_and_prediction(train, tmp_path, trained_on):
    for index in range(20):
        clam(tmp_path, f"s{index:02d}", features_of(index), CORNERS)
    options = {"encoder": None, "model_options": {"smoothing": "on"}}
    run = train(tmp_path / "run", tmp_path / trained_on, **options).out
    placed, bare = (
        pgcidl.predict(run, tmp_path / name, tmp_path / name[:2], maps="none").out
        for name in ("h5_files/s17.h5", "pt_files/s17.pt")
    )
    warned = "probabilities are unreliable" in (bare / "report.html").read_text()
    assert warned == (trained_on == "h5_files")
    assert warned or probabilities_of(placed) == probabilities_of(bare)


def test_inspect_names_the_odd_bags_and_slides_that_do_not_fit(tmp_path):
    for name in ("a", "b", "small"):
        clam(tmp_path, name, features_of(0), CORNERS)
    clam(tmp_path, "wide", np.ones((48, 9), np.float32), CORNERS)
    clam(tmp_path, "nan", features_of(0) * np.nan, CORNERS)
    write_slide(tmp_path / "small.tiff", scene()[:128, :128])
    write_slide(tmp_path / "alone.tiff", scene())
    assert {s["slide_id"]: s["status"] for s in pgcidl.inspect(tmp_path)["slides"]} == {
        **{"a": "ok", "b": "ok", "wide": "other_features", "nan": "bad_features"},
        **{"small": "other_features", "alone": "no_features"},
    }


def test_a_changed_index_is_not_mixed_into_a_finished_run(run_on, train, tmp_path):
    out = run_on(slideflow).out
    np.savez(tmp_path / "bags" / "s00.index.npz", CORNERS[::-1] + 16)
    with pytest.raises(PgcidlError, match="other slides, labels or weights"):
        train(out, tmp_path / "bags", encoder=None)


@pytest.mark.parametrize("write", WRITERS)
def test_a_tile_just_outside_its_slide_is_named(tmp_path, write):
    for name, last in {"overhangs": (310, 0), "outside": (0, 256), "far": (0, 400)}.items():
        write(tmp_path / "bags", name, features_of(0), np.vstack([CORNERS[:-1], last]))
        write_slide(tmp_path / "slides" / f"{name}.tiff", scene(), MPP)
    found = pgcidl.inspect([tmp_path / "bags", tmp_path / "slides"])
    assert [s["slide_id"] for s in found["slides"] if s["status"] != "ok"] == ["far"]
    (warning,) = [problem for problem in found["problems"] if "outside their slide" in problem]
    assert "(1): outside" in warning


def test_a_tile_outside_the_size_that_its_file_states_is_named(tmp_path):
    trident(tmp_path, "a", features_of(0), CORNERS[:, ::-1])
    assert "outside their slide (1): a" in " ".join(pgcidl.inspect(tmp_path)["problems"])
