"""What each migration changes in the files that the releases really wrote."""

from dataclasses import asdict
from pathlib import Path

import pytest
from stored import extract
from support import json_of

from pgcidl import PgcidlError
from pgcidl._units import FIRST_FILTERS, NEWEST_FILTERS
from pgcidl.features.file import read_header
from pgcidl.runs.model import ModelFolder
from pgcidl.runs.resume import check_out_folder
from pgcidl.runs.run import Run
from pgcidl.settings import COMMANDS

HERE = Path(__file__).parent
FIRST_TILING = {
    "fine": False,
    "keep_blur": False,
    "keep_folds": False,
    "icc": False,
    "filters": FIRST_FILTERS,
}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return extract(HERE / "v1.tar.xz", tmp_path_factory.mktemp("first"))


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    return extract(HERE / "second.tar.xz", tmp_path_factory.mktemp("second"))


@pytest.mark.parametrize("name", ["baseline", "end-to-end", "predicted"])
def test_a_first_run_gains_the_default_of_each_later_option(first, name):
    stored = json_of(first / name / "run.json")["settings"]
    run = Run.read(first / name)
    declared = COMMANDS[run.command].declarations()
    later = {name for name, own in declared.items() if own.option.recorded} - stored.keys()
    assert later
    assert run.settings == {name: declared[name].default for name in later} | stored


def test_a_first_comparison_gains_the_later_options_that_its_models_share(first):
    stored = json_of(first / "comparison/run.json")["settings"]
    later = {"regression": False, "worst_slide": False, "horizon": None}
    assert Run.read(first / "comparison").settings == stored | later


@pytest.mark.parametrize("name", ["fine", "number", "end-to-end", "painted"])
def test_a_second_run_keeps_its_settings_and_says_whether_its_maps_are_fine(second, name):
    run = Run.read(second / name)
    added = {} if run.command == "predict" else {"steps": None}
    assert run.settings == json_of(second / name / "run.json")["settings"] | added
    assert run.has_fine_maps == (name in ("fine", "painted"))


def test_a_first_model_and_its_features_and_encoder_keep_the_first_filters(first):
    stored = json_of(first / "baseline/model/model.json")["tiling"]
    assert not stored.keys() & FIRST_TILING.keys()
    assert asdict(ModelFolder.open(first / "baseline").card.tiling) == stored | FIRST_TILING
    assert asdict(read_header(first / "features/s00.h5").tiling) == stored | FIRST_TILING
    encoder = ModelFolder.open(first / "end-to-end").encoder.spec(0)
    assert asdict(encoder.tiling) == stored | FIRST_TILING


def test_a_second_model_and_its_features_and_encoder_keep_their_tiling(second):
    stored = json_of(second / "fine/model/model.json")["tiling"]
    assert stored["fine"] and stored["filters"] == NEWEST_FILTERS
    assert asdict(ModelFolder.open(second / "fine").card.tiling) == stored
    cached = [asdict(read_header(path).tiling) for path in (second / "cache").rglob("*.h5")]
    assert stored in cached
    encoder = ModelFolder.open(second / "end-to-end").encoder.spec(0)
    assert asdict(encoder.tiling) == stored | {"fine": False}


def test_stored_models_and_slides_have_no_shared_scale(first, second):
    for folder, slide_id in ((first / "pgcidl-v1", "s15"), (second / "fine", "g21")):
        assert ModelFolder.open(folder).score_limit() is None
        slide = Run.read(folder).slide(slide_id)
        assert slide.score_limit is None and slide.score_threshold is None


def test_a_stored_fine_map_has_its_own_areas_in_place_of_whole_tiles(second):
    stored = json_of(second / "fine/slides/g21/slide.json")
    slide = Run.read(second / "fine").slide("g21")
    areas = [factor.area_mm2 for factor in slide.factors.values()]
    assert areas == stored["measurements"]["amounts"]
    assert areas[0] < stored["factors"]["tumour"]["area_mm2"]
    assert slide.geometry.has_partial_tiles


def test_a_first_slide_without_measurements_keeps_the_areas_of_its_tiles(first):
    stored = json_of(first / "pgcidl-v1/slides/s15/slide.json")["factors"]
    slide = Run.read(first / "pgcidl-v1").slide("s15")
    assert [f.area_mm2 for f in slide.factors.values()] == [f["area_mm2"] for f in stored.values()]
    assert not slide.geometry.has_partial_tiles


def test_an_option_that_a_first_run_lacks_cannot_be_changed(first):
    settings = Run.read(first / "baseline").settings
    check_out_folder(first / "baseline", "train", settings)
    with pytest.raises(PgcidlError, match="worst_slide was False, now True"):
        check_out_folder(first / "baseline", "train", settings | {"worst_slide": True})
