"""What each migration makes of the files that the releases really wrote."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from unittest.mock import ANY

import pytest
from stored import extract
from support import json_of

from pgcidl import PgcidlError, formats
from pgcidl._notices import Notice
from pgcidl.features.file import read_header
from pgcidl.runs import card
from pgcidl.runs.model import HeldOutLogits, ModelFolder
from pgcidl.runs.resume import check_out_folder
from pgcidl.runs.run import Digests, FeaturesUsed, FinishedRun, ModelUsed, Run, TrainingDone, Tuning
from pgcidl.runs.slides import SlideRecords
from pgcidl.settings import COMMANDS
from pgcidl.targets.classes import Classes, Grades

HERE = Path(__file__).parent
FIRST_TILING = {
    **{"tile_um": 32.0, "tile_px": 32, "keep_ink": False, "stain": None},
    **{"fine": False, "keep_blur": False, "keep_folds": False, "icc": False, "filters": 1},
}
SECOND_TILING = FIRST_TILING | {"filters": 2}
AT_CHANCE = Notice(
    "at_chance", "The predictions are not clearly better than chance.", "", "grave", (), True
)
REACHES_CHANCE = replace(
    AT_CHANCE, text="The test score, or its 95% interval, reaches down to chance."
)
FIRST_FEATURES = FeaturesUsed(
    encoder="stored-tiny",
    tile_um=32.0,
    tile_px=32,
    stain=None,
    precision="float32",
    slides=0,
    filters={},
    masked=0,
    has_edge_tiles=False,
)
FIRST_MODEL = ModelUsed(
    name="pgcidl-v1",
    level="slide",
    end_to_end=False,
    error_rate=0.1,
    sensitivity=None,
    false_alarms=None,
    calibration=None,
    map_caveat=ANY,
    map_follows_answer=False,
    has_fine_maps=False,
    columns={},
)
FIRST_TRAINING = TrainingDone(
    citation="",
    fitting="",
    seed=0,
    class_weighting=False,
    outlined_bags=0,
    damped_sites=0,
    split_by="patient",
    has_given_splits=False,
    knows_patients=True,
    divided_patients=(),
    has_inner_folds=False,
    tuning=None,
)
SECOND_TRAINING = replace(
    FIRST_TRAINING, fitting="It was optimised by Adam, at a learning rate that started from 0.02."
)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return extract(HERE / "v1.tar.xz", tmp_path_factory.mktemp("first"))


@pytest.fixture(scope="module")
def second(tmp_path_factory):
    return extract(HERE / "second.tar.xz", tmp_path_factory.mktemp("second"))


def changed(path, folder, **changes):
    """A copy of a stored file in `folder`, with values that no run of the archives has."""
    (folder / path.name).write_text(json.dumps(json_of(path) | changes))
    return folder


def test_a_first_training_run(first):
    run = FinishedRun.open(first / "pgcidl-v1")
    inputs = "31686649f80238f008be6e32b188653f00ddfa556542db6be570adc6a0c499f0"
    assert run.digests == Digests(inputs, "", "", hashes_feature_files=True)
    assert run.target.labels == Classes(("normal", "tumour"), "normal")
    assert (run.features, run.model, run.training) == (FIRST_FEATURES, FIRST_MODEL, FIRST_TRAINING)
    assert run.model.map_caveat.startswith("“Tumour” is tissue that scores beyond")
    text = (
        "Sets of classes at an error rate of 0.1 need 9 calibration slides, and there are 4. "
        "No set is given, and no slide is marked certain."
    )
    assert run.notices == (Notice("stored", text),)


def test_the_first_runs_options_enter_their_records(first):
    baseline = FinishedRun.open(first / "baseline")
    assert baseline.model == replace(FIRST_MODEL, name="abmil", sensitivity=0.5)
    assert baseline.training == replace(FIRST_TRAINING, class_weighting=True)
    paper = FinishedRun.open(first / "pgcidl-paper")
    assert paper.features == replace(FIRST_FEATURES, stain="reinhard")
    grades = FinishedRun.open(first / "grades")
    assert grades.target.labels == Grades(("grade 0", "grade 1", "grade 2"))
    assert grades.model == replace(FIRST_MODEL, level="patient")
    tuned = FinishedRun.open(first / "end-to-end")
    assert tuned.model == replace(FIRST_MODEL, end_to_end=True)
    assert tuned.training.tuning == Tuning("", None, 2, 1, "float32")


def test_a_second_training_run(second):
    run = FinishedRun.open(second / "fine")
    assert run.digests == Digests(
        "ec5aea950b6c45fb50977997081cc94f94b51b3ff2e2caeb83fba660076fafbb",
        "8e48ecc56fb00ee98c1e4d7fd9d03b4de221c153dd8cfff34979f8685a3b8634",
        hashes_feature_files=True,
    )
    assert run.features == replace(FIRST_FEATURES, encoder="tiny-tokens", has_edge_tiles=True)
    model = replace(FIRST_MODEL, name="pgcidl-v2", false_alarms=0.04, has_fine_maps=True)
    assert (run.model, run.training) == (model, SECOND_TRAINING)
    text = "Files without a row in the table (4): g16.tiff, g17.tiff, g18.tiff, g19.tiff."
    assert run.notices == (Notice("stored", text), ANY)


@pytest.mark.parametrize(
    ("name", "differences"),
    [
        ("outlined", {"outlined_bags": 16}),
        ("grades", {"damped_sites": 3}),
        ("number", {"fitting": "", "has_given_splits": True}),  # it was solved, not optimised
        ("end-to-end", {"tuning": Tuning("", None, 2, 1, "float32")}),
    ],
)
def test_how_a_second_run_was_trained(second, name, differences):
    assert FinishedRun.open(second / name).training == replace(SECOND_TRAINING, **differences)


def test_a_second_survival_run_keeps_its_columns(second):
    run = FinishedRun.open(second / "survival")
    columns = {"time_column": "months", "event_column": "died", "covariates": ["age", "stage"]}
    assert run.model == replace(FIRST_MODEL, name="pgcidl-v2", level="patient", columns=columns)
    assert (run.label_column, run.target.scores.horizon) == ("months", 20)


def test_the_column_of_a_lone_set_of_classes_joins_the_columns(second):
    assert json_of(second / "grades/run.json")["columns"] == {}
    columns = FinishedRun.open(second / "grades").model.columns
    assert columns == {"label_column": "grade", "accepts_usual_label": True}
    assert FinishedRun.open(second / "number").model.columns == {"label_column": "size"}


def test_predictions_have_no_training_and_keep_what_their_model_had_seen(first, second):
    run = FinishedRun.open(first / "predicted")
    assert (run.features, run.training, run.include_seen) == (FIRST_FEATURES, None, False)
    assert run.model == replace(FIRST_MODEL, trained_on=ANY)
    assert (len(run.model.trained_on.slides), len(run.model.trained_on.patients)) == (14, 7)
    run = FinishedRun.open(second / "painted")
    assert (run.training, run.model.has_fine_maps, len(run.digests.weights)) == (None, True, 4)
    assert run.model.tested == card.Tested("AUC", 1.0, None, 2, 1, "slide")


def test_an_unfinished_run_keeps_its_digests_and_finished_folds(first, second):
    run = Run.read(first / "unfinished")
    inputs = "5a5d863927980b9d8fb0cd3f4baf692b4e728b4a1150ba956aee1aa7858663c7"
    assert type(run) is Run
    assert run.digests == Digests(inputs, hashes_feature_files=True)
    assert (len(run.splits), list(run.history), len(run.history["0"])) == (3, ["0"], 20)
    run = Run.read(second / "unfinished")
    assert type(run) is Run
    assert (run.digests.inputs[:8], run.digests.weights[:8]) == ("4ff2c5f0", "8e48ecc5")
    assert (run.settings["steps"], run.history) == (None, {})


def test_a_first_comparison_gains_the_later_options_that_its_models_share(first):
    run = Run.read(first / "comparison")
    later = {"regression": False, "worst_slide": False, "horizon": None}
    assert (type(run), run.command, run.digests.inputs[:8]) == (Run, "compare", "0ebf8e17")
    assert run.settings == json_of(first / "comparison/run.json")["settings"] | later


@pytest.mark.parametrize("name", ["baseline", "end-to-end", "predicted"])
def test_a_first_run_gains_the_default_of_each_later_option(first, name):
    stored = json_of(first / name / "run.json")["settings"]
    run = Run.read(first / name)
    declared = COMMANDS[run.command].declarations()
    later = {name for name in declared if declared[name].option.recorded} - stored.keys()
    assert later >= {"regression", "fine"}
    assert run.settings == {name: declared[name].default for name in later} | stored


@pytest.mark.parametrize("name", ["fine", "number", "end-to-end", "painted"])
def test_a_second_run_keeps_its_settings_and_says_whether_its_maps_are_fine(second, name):
    run = Run.read(second / name)
    added = {} if run.command == "predict" else {"steps": None}
    assert run.settings == json_of(second / name / "run.json")["settings"] | added
    assert run.model.has_fine_maps == (name in ("fine", "painted"))


def test_an_option_that_a_first_run_lacks_cannot_be_changed(first):
    settings = Run.read(first / "baseline").settings
    check_out_folder(first / "baseline", "train", settings)
    with pytest.raises(PgcidlError, match="worst_slide was False, now True"):
        check_out_folder(first / "baseline", "train", settings | {"worst_slide": True})


def test_a_runs_note_becomes_a_caution(second, tmp_path):
    run = FinishedRun.open(changed(second / "fine/run.json", tmp_path, note="A demo.", warnings=[]))
    assert run.notices == (Notice("stored", "A demo.", severity="caution"),)


def metrics_in(folder):
    metrics = formats.METRICS.read(folder / "metrics.json", dict)
    return metrics | {"notices": [formats.as_record(n, Notice) for n in metrics["notices"]]}


def test_first_metrics_gain_the_later_entries_and_keep_their_own(first):
    text = "The metrics rest on only 1 patients, so their intervals may be too narrow."
    assert metrics_in(first / "pgcidl-v1") == json_of(first / "pgcidl-v1/metrics.json") | {
        **dict.fromkeys(("p_against_chance", "across_folds", "covariates", "slides_with_tumour")),
        **dict.fromkeys(("log_rank", "table", "within_sites", "undefined")),
        **{"format": 2, "n_divided_patients": 0, "include_seen": False},
        "notices": [Notice("stored", text)],
    }


@pytest.mark.parametrize(
    ("name", "p", "grave"), [("old", 0.1137, [AT_CHANCE]), ("BRAF", 0.0458, [])]
)
def test_second_metrics_at_chance_gain_a_grave_notice(second, name, p, grave):
    metrics = metrics_in(second / "targets/targets" / name)
    text = "The metrics rest on only 8 patients, so their intervals may be too narrow."
    assert metrics["p_against_chance"] == pytest.approx(p, abs=1e-4)
    assert metrics["notices"] == [Notice("stored", text), *grave]


def test_divided_patients_become_a_grave_notice(second, tmp_path):
    folder = changed(second / "grades/metrics.json", tmp_path, n_divided_patients=2)
    assert [n.code for n in metrics_in(folder)["notices"] if n.is_grave] == ["divided_patients"]


def test_of_two_log_rank_tests_the_corrected_one_is_left(second, tmp_path):
    assert metrics_in(second / "survival")["log_rank"]["p"] == pytest.approx(0.134, abs=1e-4)
    in_folds = {"statistic": 4.5, "p": 0.034, "p_corrected": 0.134}
    folder = changed(second / "survival/metrics.json", tmp_path, log_rank=in_folds)
    assert metrics_in(folder)["log_rank"]["p"] == 0.134


def test_a_stored_score_whose_interval_holds_chance_gains_a_caveat(first, second):
    interval = pytest.approx([1 / 3, 1])
    wanted = card.Tested("C-index", 0.9, interval, 8, 8, "patient", (REACHES_CHANCE,))
    assert ModelFolder.open(second / "survival").tested() == wanted
    number = ModelFolder.open(second / "number").tested()
    assert (number.ci, number.caveats) == (pytest.approx([0.9673, 0.9962], abs=1e-4), ())
    assert ModelFolder.open(first / "baseline").tested() is None


@pytest.mark.parametrize(("low", "caveats"), [(0.2, ()), (-0.1, (REACHES_CHANCE,))])
def test_a_correlations_chance_is_zero(second, tmp_path, low, caveats):
    folder = changed(second / "number/model/tested.json", tmp_path, ci=[low, 1])
    assert formats.MODEL.read(folder / "tested.json", card.Tested).caveats == caveats


def test_a_first_model_and_its_features_and_encoder_keep_the_first_filters(first):
    assert len(json_of(first / "baseline/model/model.json")["tiling"]) == 4
    assert asdict(ModelFolder.open(first / "baseline").card.tiling) == FIRST_TILING
    assert asdict(read_header(first / "features/s00.h5").tiling) == FIRST_TILING
    assert asdict(ModelFolder.open(first / "end-to-end").encoder.spec(0).tiling) == FIRST_TILING


def test_a_second_model_and_its_features_and_encoder_keep_their_tiling(second):
    fine = SECOND_TILING | {"fine": True}
    assert asdict(ModelFolder.open(second / "fine").card.tiling) == fine
    assert fine in [asdict(read_header(path).tiling) for path in (second / "cache").rglob("*.h5")]
    assert asdict(ModelFolder.open(second / "end-to-end").encoder.spec(0).tiling) == SECOND_TILING


def test_stored_calibrations_keep_their_logits_and_have_no_scale_or_source(first, second):
    old = formats.MODEL.read(first / "baseline/model/calibration-0.json", HeldOutLogits)
    assert old == HeldOutLogits(ANY, ANY, [0.5, 0.5], [], None, None, None)
    assert [slide.label for slide in old.validation] == [0, 1, 0, 1]
    assert old.out_of_fold[1].logits == pytest.approx([-1.55702, 0.24442], abs=1e-5)
    newer = formats.MODEL.read(second / "survival/model/calibration-0.json", HeldOutLogits)
    assert newer == HeldOutLogits(ANY, ANY, None, ANY, None, None, None)
    assert (len(newer.validation), len(newer.training)) == (11, 52)
    assert ModelFolder.open(second / "fine").score_limit() is None


def slide_of(folder, slide_id):
    return SlideRecords(Run.read(folder))[slide_id]


def test_stored_slides_have_no_shared_scale_and_attention_is_no_evidence(first, second):
    slides = [slide_of(first / name, "s15") for name in ("pgcidl-v1", "baseline")]
    slides.append(slide_of(second / "fine", "g21"))
    assert [slide.scores_are_evidence for slide in slides] == [True, False, True]
    assert {(slide.score_limit, slide.score_threshold) for slide in slides} == {(None, None)}


def test_a_stored_fine_map_has_its_own_areas_in_place_of_whole_tiles(second):
    stored = json_of(second / "fine/slides/g21/slide.json")["factors"]["tumour"]
    assert stored["area_mm2"] == pytest.approx(0.02048)
    slide = slide_of(second / "fine", "g21")
    areas = [factor.area_mm2 for factor in slide.factors.values()]
    assert areas == pytest.approx([0.01914, 0, 0.06746], abs=1e-5)
    assert slide.geometry.has_partial_tiles


def test_a_first_slide_without_measurements_keeps_the_areas_of_its_tiles(first):
    slide = slide_of(first / "pgcidl-v1", "s15")
    areas = [factor.area_mm2 for factor in slide.factors.values()]
    assert areas == pytest.approx([0.012288, 0.033792, 0.003072])
    assert not slide.geometry.has_partial_tiles
