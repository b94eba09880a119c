"""`methods.txt` names what really ran."""

import shutil

import numpy as np
from glands import VALUES
from PIL import Image
from support import SIDE, scene

import pgcidl

FILTERS = "Tiles with pen marks were left out."


def methods_of(out):
    return (out / "methods.txt").read_text()


def test_train_and_predict_name_the_filters_and_the_test_against_chance(trained, cohort, tmp_path):
    assert FILTERS in methods_of(trained) and "tested against chance" in methods_of(trained)
    predicted = methods_of(pgcidl.predict(trained, cohort.test_slides, tmp_path, maps="none").out)
    assert FILTERS in predicted and "applied without any change" in predicted
    for words in ("mirroring", "tokens", "utlines", "mask", "Wald"):
        assert words not in predicted + methods_of(trained)


def test_a_given_mask_is_named_in_place_of_the_filters(trained, cohort, tmp_path):
    (tmp_path / "masks").mkdir()
    Image.fromarray(np.full((64, 80), 255, np.uint8)).save(tmp_path / "masks/s16.png")
    options = {"masks": tmp_path / "masks", "maps": "none"}
    out = pgcidl.predict(trained, cohort.test_slides[0], tmp_path / "out", **options).out
    assert "Masks chose or excluded the tissue of 1 slide" in methods_of(out)
    assert "were left out" not in methods_of(out)


def test_folders_of_tiles_have_no_filters(trained, tmp_path):
    (tmp_path / "tiles/new").mkdir(parents=True)
    for number in range(1, 4):
        tile = scene()[SIDE : 2 * SIDE, number * SIDE : (number + 1) * SIDE]
        Image.fromarray(tile).save(tmp_path / f"tiles/new/{number}.png")
    options = {"tile_folders": True, "maps": "none"}
    out = pgcidl.predict(trained, tmp_path / "tiles", tmp_path / "out", **options).out
    assert "3 tiles" in methods_of(out) and "were left out" not in methods_of(out)


def test_survival_names_its_ridge_and_the_intervals_that_are_not_from_a_bootstrap(survival_run):
    methods = methods_of(survival_run)
    fitting = methods.partition("It was cross-validated")[0]
    assert "proportional-hazards" in fitting and "ridge" in fitting
    for words in ("Wald intervals", "log-log", "A ridge model of age, stage"):
        assert words in methods


def test_fine_maps_and_outlines_are_named_where_they_were_used(
    fine_run, train_fine, glands, tmp_path
):
    assert "mirroring" in methods_of(fine_run) and "among its tokens" in methods_of(fine_run)
    assert "utlines" not in methods_of(fine_run)
    out = shutil.copytree(fine_run, tmp_path / "scored")
    pgcidl.evaluate(out, glands.labels, annotations=glands.masks, mask_values=VALUES)
    assert "Maps were compared with given outlines" in methods_of(out)
    taught = train_fine(tmp_path / "taught", outlines=glands.masks, mask_values=VALUES, maps="none")
    assert "Outlines of 16 slides joined the labels" in methods_of(taught.out)
