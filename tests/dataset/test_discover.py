import json
import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor

import h5py
import numpy as np
import pytest
import shapely
from PIL import Image, ImageDraw
from support import (
    LESION,
    SIDE,
    damage_tiles,
    heeding_bounds,
    json_of,
    probabilities_of,
    rows_of,
    scene,
    write_slide,
    write_table,
    write_with_bounds,
)

import pgcidl
from pgcidl import PgcidlError
from pgcidl.reporting import contact_sheet
from pgcidl.slides.reader import SlideReader

QUICK = {"device": "cpu", "workers": 1}


def extracted(slide, out, **options):
    pgcidl.extract(slide, out, encoder="tiny", **QUICK, **options)
    with h5py.File(next(out.glob("*.h5"))) as file:
        return dict(zip(map(tuple, file["coords"][()].tolist()), file["features"][()], strict=True))


def test_pen_on_the_positive_slides_alone_teaches_nothing(train, cohort, tmp_path):
    for index, row in enumerate(cohort.rows):
        image = Image.fromarray(np.pad(scene(index // 2), ((96, 0), (0, 0), (0, 0)), "edge"))
        if row["label"] == "tumour":
            colour = [(30, 130, 70), (30, 50, 170), (20, 20, 20)][index % 3]
            ImageDraw.Draw(image).line((10, 30, 160, 70, 310, 20), colour, 40)
        write_slide(tmp_path / "slides" / f"{row['slide_id']}.tiff", np.asarray(image))
    result = train(tmp_path / "a", tmp_path / "slides", epochs=10)
    assert result.metrics["auc"]["value"] == 0.5
    assert "pen marks" in json_of(result.out / "run.json")["warnings"][0]
    inked = train(tmp_path / "b", tmp_path / "slides", epochs=10, keep_ink=True)
    assert inked.metrics["auc"]["value"] > 0.5


@pytest.mark.parametrize("factors", [(1, 4), (1,)], ids=["pyramid", "one level"])
def test_a_damaged_tile_is_skipped_and_counted_and_many_fail_the_slide(trained, tmp_path, factors):
    image = np.tile(scene(1, LESION), (2, 2, 1))
    path = write_slide(tmp_path / "a.tiff", image, factors=factors)
    whole = extracted(path, tmp_path / "whole")
    damage_tiles(path, 0, [11])  # the file's tile from (64, 64) to (128, 128)
    found = extracted(path, tmp_path / "damaged")
    assert whole.keys() - found.keys() == {(x, y) for x in (64, 96) for y in (64, 96)}
    np.testing.assert_allclose([whole[xy] for xy in found], list(found.values()), atol=1e-6)
    out = pgcidl.predict(trained, path, tmp_path / "out", maps="none", **QUICK).out
    (row,) = rows_of(out / "predictions.csv")
    assert (row["status"], row["message"]) == ("ok", "Damaged tiles skipped: 4.")
    damage_tiles(path, 0, [12, 13, 21, 22])
    with pytest.raises(PgcidlError, match="the limit is 5%"):
        extracted(path, tmp_path / "worse")


def test_damage_to_the_overview_alone_costs_no_tile(tmp_path):
    path = write_slide(tmp_path / "a.tiff", scene())
    damage_tiles(path, 1, [0])
    assert len(extracted(path, tmp_path / "out")) == 48


def test_end_to_end_training_passes_over_a_damaged_tile(train, cohort, tmp_path):
    slides = shutil.copytree(cohort.slides, tmp_path / "slides")
    damage_tiles(slides / "s01.tiff", 0, [6])
    out = train(tmp_path / "run", slides, end_to_end=True, epochs=1).out
    row = rows_of(out / "inputs.csv")[1]
    assert (row["status"], row["damaged_tiles"]) == ("ok", "4")


def save_mask(folder, kind):
    """The tiles in columns 2 to 4 of rows 0 and 1."""
    mask = np.zeros((64, 80), np.uint8)
    mask[:16, 16:40] = 1
    folder.mkdir()
    if kind == "outline":
        (folder / "a.geojson").write_text(shapely.to_geojson(shapely.box(64, 0, 160, 64)))
    elif kind == "colour":
        Image.fromarray(np.dstack([0 * mask, 0 * mask, 200 * mask])).save(folder / "a.tiff.jpg")
    else:
        Image.fromarray(mask).save(folder / "a_mask.png")
    return folder


@pytest.mark.parametrize("kind", ["ones", "colour", "outline"])
def test_a_users_mask_replaces_the_detector(tmp_path, kind):
    write_slide(tmp_path / "a.tiff", scene())
    found = extracted(tmp_path, tmp_path / "out", masks=save_mask(tmp_path / "masks", kind))
    assert found.keys() == {(x, y) for x in (64, 96, 128) for y in (0, 32)}
    with pytest.raises(PgcidlError, match="not from this slide with these settings"):
        extracted(tmp_path / "a.tiff", tmp_path / "out")


@pytest.mark.parametrize(
    ("mask", "problem"),
    [
        (np.ones((80, 64), bool), "not the shape of its slide"),
        (np.zeros((64, 80), bool), "no whole tile in its mask"),
        (scene()[..., 1] > 240, "mask covers mostly glass"),
    ],
    ids=["turned", "empty", "inverted"],
)
def test_a_mask_that_cannot_be_meant_is_named(cohort, tmp_path, mask, problem):
    Image.fromarray(mask).save(tmp_path / "s16.png")
    slide = cohort.test_slides[0]
    assert problem in pgcidl.inspect(slide, masks=tmp_path, encoder="tiny")["problems"][0]


def test_the_preview_outlines_the_tiles_and_replaces_only_itself(cohort, tmp_path, monkeypatch):
    monkeypatch.setattr(contact_sheet, "_PER_SHEET", 3)
    for _ in range(2):
        inputs = [*cohort.test_slides, *tmp_path.iterdir()]
        assert (
            len(pgcidl.inspect(inputs, preview=tmp_path / "p.png", encoder="tiny")["slides"]) == 4
        )
    with Image.open(tmp_path / "p-2.png") as sheet:
        green = np.argwhere((np.asarray(sheet) == contact_sheet._OUTLINE).all(2))
    assert (np.ptp(green, axis=0) + 1).tolist() == [6 * 38, 8 * 38]
    Image.new("RGB", (9, 9)).save(tmp_path / "p.png")
    with pytest.raises(PgcidlError, match="is no contact sheet"):
        pgcidl.inspect(cohort.test_slides, preview=tmp_path / "p.png")


@pytest.fixture(scope="module")
def tile_folders(cohort, tmp_path_factory):
    """The cohort's tiles as `split/class/slide/*.png`."""
    root = tmp_path_factory.mktemp("tiles")
    for index, row in enumerate(cohort.rows):
        image = Image.fromarray(scene(index, LESION if index % 2 else None))
        folder = root / row["split"] / row["label"] / row["slide_id"]
        folder.mkdir(parents=True)
        for y, x in np.ndindex(6, 8):
            corner = np.array([x + 1, y + 1]) * SIDE
            image.crop((*corner, *(corner + SIDE))).save(folder / f"{y}_{x}.png")
    return root


def test_a_tile_folder_is_one_bag_with_the_features_of_its_slide(tile_folders, cohort, tmp_path):
    folder = shutil.copytree(tile_folders / "test" / "tumour" / "s17", tmp_path / "s17")
    assert len(pgcidl.inspect(folder)["slides"]) == 48
    (folder / "z.png").write_text("junk")
    pgcidl.extract(folder, tmp_path / "a", tile_folders=True, encoder="tiny")
    wanted = list(extracted(cohort.test_slides[1], tmp_path / "b").values())
    with h5py.File(tmp_path / "a" / "s17.h5") as file:
        np.testing.assert_allclose(file["features"], wanted, atol=1e-6)
        assert "coords" not in file


@pytest.mark.parametrize("end_to_end", [False, True])
def test_tile_folders_train_without_a_table_and_claim_no_scale(
    train, tile_folders, cohort, tmp_path, end_to_end
):
    options = {"tile_folders": True, "end_to_end": end_to_end, "maps": "all"}
    out = train(tmp_path / "run", tile_folders, None, **options).out
    labels = {row["slide_id"]: row["label"] for row in rows_of(out / "predictions.csv")}
    assert labels == {row["slide_id"]: row["label"] for row in cohort.rows[16:]}
    again = pgcidl.predict(out, tile_folders / "test", tmp_path / "a", tile_folders=True, **QUICK)
    assert probabilities_of(again.out) == probabilities_of(out)
    with pytest.raises(PgcidlError, match="tile images of unstated size"):
        pgcidl.predict(out, cohort.test_slides, tmp_path / "b")


def test_tile_images_of_another_size_on_the_glass_are_refused(trained, tile_folders, tmp_path):
    with pytest.raises(PgcidlError, match="are 16 µm across, and the tiles must be 32"):
        pgcidl.predict(trained, tile_folders / "test", tmp_path, tile_folders=True, slide_mpp=0.5)


def test_classes_may_be_named_as_the_inputs_themselves(train, cohort, tmp_path):
    for row in cohort.rows:
        (tmp_path / row["label"]).mkdir(exist_ok=True)
        shutil.copy(cohort.slides / f"{row['slide_id']}.tiff", tmp_path / row["label"])
    out = train(tmp_path / "run", [tmp_path / "normal", tmp_path / "tumour"], None, folds=2).out
    assert [r["label"] for r in rows_of(out / "predictions.csv")] == ["normal", "tumour"] * 10
    with pytest.raises(PgcidlError, match="not in a folder for each class"):
        train(tmp_path / "flat", cohort.slides, None)
    for name in ("normal", "tumour"):
        write_slide(tmp_path / name / "batch 1" / f"{name}.tiff", scene())
    with pytest.raises(PgcidlError, match="could each be the classes"):
        train(tmp_path / "unsure", [tmp_path / "normal", tmp_path / "tumour"], None)


def test_a_process_started_by_spawn_finds_the_same(cohort):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        found = pool.submit(pgcidl.inspect, cohort.slides, cohort.labels, tile_um=SIDE, workers=3)
        assert found.result() == pgcidl.inspect(cohort.slides, cohort.labels, tile_um=SIDE)


def test_all_problems_are_listed_before_anything_is_encoded(train, cohort, tmp_path, encoded_tiles):
    slides = shutil.copytree(cohort.slides, tmp_path / "slides")
    shutil.copy(slides / "s02.tiff", slides / "s02.svs")
    write_slide(slides / "s03.tiff", scene(), None)
    rows = [*cohort.rows, cohort.rows[0] | {"label": "tumour"}]
    rows[5] = rows[5] | {"split": "test"}
    table = write_table(tmp_path / "labels.csv", rows)
    faults = r"(?s)s00 is on lines.*Two files have the id s02.*p2 \(test and train\)"
    with pytest.raises(PgcidlError, match=faults):
        train(tmp_path / "run", slides, table, cache=tmp_path / "cache")
    assert not encoded_tiles
    found = pgcidl.inspect(slides, table, encoder="tiny")
    assert (found["usable"], len(found["problems"])) == (False, 5)
    assert "s03.tiff does not state its µm/px" in found["problems"][3]


def test_every_input_ends_with_a_row_and_a_status(train, cohort, tmp_path):
    rows = [cohort.rows[1] | {"label": ""}, cohort.rows[2] | {"label": "other"}, *cohort.rows[3:]]
    table = write_table(tmp_path / "labels.csv", rows)
    out = train(tmp_path / "run", labels=table, classes="normal,tumour").out
    found = rows_of(out / "inputs.csv")
    assert [row["status"] for row in found] == ["no_label", "no_label", "other_class", *["ok"] * 17]
    assert {row["used_for"] for row in found[3:16]} == {"train", "val"}
    assert {row["used_for"] for row in found[16:]} == {"test"}


@heeding_bounds()
def test_regions_for_qupath_count_from_the_bounds_both_ways(trained, tmp_path):
    image = np.pad(scene(17, LESION), ((64, 0), (128, 0), (0, 0)), "edge")
    write_with_bounds(tmp_path / "a.tif", image, 128, 64)
    out = pgcidl.predict(trained, tmp_path / "a.tif", tmp_path / "out", slide_mpp=1, **QUICK).out
    red = [t for t in rows_of(out / "slides" / "a" / "tiles.csv") if t["factor"] == "tumour"]
    x, y = np.array([(int(tile["x"]) - 128, int(tile["y"]) - 64) for tile in red]).T
    regions = json_of(out / "slides" / "a" / "factors.geojson")
    tumour = shapely.geometry.shape(regions["features"][0]["geometry"])
    assert tumour.equals(shapely.union_all(shapely.box(x, y, x + SIDE, y + SIDE)))
    assert tumour.contains(shapely.Point(128, 112))  # the lesion's middle, as QuPath counts
    (tmp_path / "a.geojson").write_text(json.dumps(regions))
    table = write_table(tmp_path / "labels.csv", [{"slide_id": "a", "label": "tumour"}])
    scored = pgcidl.evaluate(out, table, annotations=tmp_path, tumour_classes="Tumor")
    assert scored.metrics["dice"]["value"] == 1


def test_a_sparse_generic_tiff_counts_from_its_corner_as_in_qupath(tmp_path):
    write_with_bounds(tmp_path / "a.tif", scene(17, LESION), 128, 64)
    with SlideReader(tmp_path / "a.tif") as reader:
        assert reader.bounds_origin == (0, 0)
