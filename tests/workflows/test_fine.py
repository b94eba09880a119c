import json
import math
import shutil

import h5py
import numpy as np
import pytest
import shapely
import tifffile
import transformers
from glands import HEIGHT, VALUES, WIDTH, lesion_of, mask_of, picture_of
from PIL import Image
from support import (
    contents_of,
    damage_tiles,
    json_of,
    probabilities_of,
    rows_of,
    write_slide,
    write_table,
)
from torch import nn

import pgcidl
from pgcidl import PgcidlError
from pgcidl.features.extractor import Extractor

LESIONS = 17, 19, 21


def factors_of(out, slide_id):
    """The fine map, with a value for each of the slide's pixels."""
    folder = out / "slides" / slide_id
    side = round(json_of(folder / "slide.json")["fine_px"])
    cells = np.asarray(Image.open(folder / "fine-factors.png"))
    return cells.repeat(side, 0).repeat(side, 1)[:HEIGHT, :WIDTH]


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


def assert_exact(out):
    folders = list((out / "slides").iterdir())
    assert folders
    for folder in folders:
        slide, planes = (
            json_of(folder / "slide.json"),
            tifffile.imread(folder / "fine-contributions.tiff"),
        )
        sums = planes.reshape(len(slide["logits"]), -1).sum(1, dtype=np.float32)
        assert np.add(sums, [*slide["bias"].values()]) == pytest.approx(
            [*slide["logits"].values()], abs=1e-3
        )


def test_a_fine_map_sums_to_the_logits_covers_the_edges_and_follows_a_round_lesion(fine_run):
    assert_exact(fine_run)
    for number in LESIONS:
        factors = factors_of(fine_run, f"g{number}")
        assert factors.shape == (HEIGHT, WIDTH) and factors.all()
        assert (factors[mask_of(number) == 1] == 1).mean() > 0.95
        assert dice(factors == 1, mask_of(number) < 3) > 0.6


@pytest.mark.parametrize(
    "options",
    [{"model": "mean"}, {"regression": True, "label_column": "size"}, {"level": "patient"}],
    ids=str,
)
def test_other_models_and_targets_sum_too(train_fine, glands, tmp_path, options):
    rows = [
        row | {"size": lesion_of(n)[2] * (n % 2), "patient_id": f"p{n // 4}-{n % 2}"}
        for n, row in enumerate(glands.rows)
    ]
    labels = write_table(tmp_path / "labels.csv", rows)
    assert_exact(train_fine(tmp_path / "run", labels=labels, epochs=4, **options).out)


def test_predict_gives_the_same_map_unasked_and_takes_an_image_smaller_than_a_tile(
    fine_run, glands, tmp_path
):
    x, y, _ = map(round, lesion_of(17))
    small = write_slide(
        tmp_path / "small.tiff", picture_of(17)[y : y + 20, x : x + 27].copy(), factors=(1,)
    )
    out = pgcidl.predict(fine_run, [glands.slides / "g17.tiff", small], tmp_path / "out").out
    assert_exact(out)
    assert (factors_of(out, "g17") == factors_of(fine_run, "g17")).all()
    assert np.asarray(Image.open(out / "slides/small/fine-factors.png")).shape == (3, 4)


def test_a_stored_run_keeps_its_tiles_and_its_answer(train_fine, glands, tmp_path):
    run = train_fine(tmp_path / "run", fine=False, epochs=4).out
    out = pgcidl.predict(run, [glands.slides / "g17.tiff"], tmp_path / "out", fine=True).out
    assert_exact(out)
    assert probabilities_of(out)["g17"] == pytest.approx(probabilities_of(run)["g17"], abs=1e-4)
    assert not factors_of(out, "g17")[-4:].any()


def test_measurements_and_qupath_regions_agree_with_the_map(fine_run):
    rows = {row["slide_id"]: row for row in rows_of(fine_run / "measurements.csv")}
    area = (factors_of(fine_run, "g17") == 1).sum()
    assert float(rows["g17"]["tumour_mm2"]) == pytest.approx(area / 1e6)
    assert float(rows["g17"]["tissue_mm2"]) == pytest.approx(WIDTH * HEIGHT / 1e6, rel=0.03)
    length = float(rows["g17"]["largest_region_mm"]) * 1000
    assert length == pytest.approx(2 * math.sqrt(area / math.pi), abs=16)
    region, *_ = json_of(fine_run / "slides/g17/factors.geojson")["features"]
    assert shapely.geometry.shape(region["geometry"]).area == pytest.approx(area, rel=0.02)
    patient = rows_of(fine_run / "patient_measurements.csv")[-1]
    assert (patient["patient_id"], patient["slides"]) == ("p9", "2")
    both = sum(float(rows[name]["tissue_mm2"]) for name in ("g18", "g19"))
    assert float(patient["tissue_mm2"]) == pytest.approx(both)


def test_without_a_scale_there_are_shares_but_no_areas(fit, outcomes, tmp_path):
    row, *_ = rows_of(
        fit(tmp_path / "run", label_column="age", regression=True).out / "measurements.csv"
    )
    assert row["tissue_mm2"] == "" and 0 <= float(row["raises_share"]) <= 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"encoder": "tiny"}, "pools a grid of tokens"),
        ({"model": "transmil"}, "transmil is not one"),
        ({"model": "abmil", "fine": False, "outlines": True}, "--outlines"),
        ({"outlines": True}, "has the values 1, 2, 3|has the values 3"),
        ({"outlines": True, "mask_values": "1=tumor,1=other"}, "Name each value once"),
        ({"outlines": True, "mask_values": "7=tumour"}, "mark no tumour"),
    ],
    ids=str,
)
def test_refusals_come_before_any_tile_is_encoded(
    train_fine, glands, tmp_path, encoded_tiles, options, cause
):
    options = options | {"outlines": glands.masks} if "outlines" in options else options
    with pytest.raises(PgcidlError, match=cause):
        train_fine(tmp_path / "run", cache=tmp_path / "cache", **options)
    assert not encoded_tiles


@pytest.mark.parametrize("end_to_end", [False, True])
def test_a_vision_transformer_has_fine_maps_in_train_predict_and_python(
    train_fine, glands, tmp_path, end_to_end
):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=32, patch_size=16, num_hidden_layers=1, **sizes)
    transformers.ViTModel(config).save_pretrained(tmp_path / "vit")
    (tmp_path / "vit/preprocessor_config.json").write_text('{"size": 32, "do_normalize": false}')
    taught = {"outlines": glands.masks, "mask_values": VALUES}
    options = {"encoder": tmp_path / "vit", "end_to_end": end_to_end, "epochs": 1}
    if end_to_end:  # a random transformer is easily thrown off
        options["encoder_lr"] = 1e-6
    run = train_fine(tmp_path / "run", **options, **taught).out
    assert_exact(run)
    assert json_of(run / "slides/g17/slide.json")["fine_px"] == 16
    assert dice(factors_of(run, "g17") == 1, mask_of(17) == 1) > 0.65
    out = pgcidl.predict(run, [glands.slides / "g17.tiff"], tmp_path / "out").out
    assert (factors_of(out, "g17") == factors_of(run, "g17")).all()
    assert pgcidl.load(run)(glands.slides / "g17.tiff")._result.fine_px == 16


def test_a_users_module_has_fine_maps(train_fine, tmp_path):
    module = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    assert_exact(train_fine(tmp_path / "run", encoder=module, tile_um=32, tile_px=32).out)


def test_an_encoder_without_cells_predicts_on_fine_tiles_and_refuses_fine_maps(
    train, glands, tmp_path
):
    pgcidl.extract(glands.slides, tmp_path / "features", encoder="tiny", fine=True, workers=1)
    run = train(tmp_path / "run", tmp_path / "features", glands.labels).out
    slide = glands.slides / "g17.tiff"
    out = pgcidl.predict(run, [slide], tmp_path / "out").out
    assert not json_of(out / "slides/g17/slide.json").get("fine_px")
    assert not pgcidl.load(run)(slide)._result.fine_px
    with pytest.raises(PgcidlError, match="none was found in tiny"):
        pgcidl.predict(run, [slide], tmp_path / "asked", fine=True)


def test_other_tools_feature_files_are_refused(fit, tmp_path):
    with pytest.raises(PgcidlError, match="pgcidl extract --fine"):
        fit(tmp_path / "run", label_column="age", regression=True, fine=True)


@pytest.fixture(scope="module")
def fine_features(glands, tmp_path_factory):
    """Read-only."""
    out = tmp_path_factory.mktemp("fine-features")
    return pgcidl.extract(glands.slides, out, encoder="tiny-tokens", fine=True, workers=1).out


def assert_same_map(out, other, slide_id):
    for name in ("fine-factors.png", "fine-scores.tiff", "fine-contributions.tiff"):
        path = f"slides/{slide_id}/{name}"
        assert (out / path).read_bytes() == (other / path).read_bytes()


def test_each_tile_is_encoded_once(train_fine, tmp_path, encoded_tiles):
    out = train_fine(tmp_path / "run", cache=tmp_path / "cache", epochs=2).out
    assert_exact(out)
    assert sum(encoded_tiles) == sum(int(row["tiles"]) for row in rows_of(out / "inputs.csv"))


def test_each_fold_of_an_end_to_end_model_encodes_a_slide_once_and_gives_its_own_cells(
    train_fine, glands, tmp_path, monkeypatch
):
    stored = []
    store = Extractor._store

    def noting(self, slide, *rest):
        stored.append((self.identity, slide.path))
        return store(self, slide, *rest)

    monkeypatch.setattr(Extractor, "_store", noting)
    rows = [{name: row[name] for name in row if name != "split"} for row in glands.rows]
    labels = write_table(tmp_path / "labels.csv", rows)
    options = {"end_to_end": True, "folds": 2, "epochs": 1, "cache": tmp_path / "cache"}
    run = train_fine(tmp_path / "run", labels=labels, maps="none", **options).out
    assert len(set(stored)) == len(stored)
    out = pgcidl.predict(run, [glands.slides / "g17.tiff"], tmp_path / "out").out
    assert_exact(out)
    assert (factors_of(out, "g17")[mask_of(17) == 1] == 1).mean() > 0.95
    scores = pgcidl.load(run)(glands.slides / "g17.tiff")._result.fine.scores
    wanted = tifffile.imread(out / "slides/g17/fine-scores.tiff")
    np.testing.assert_allclose(scores, wanted, atol=1e-4)


def test_damaged_tiles_leave_a_hole_and_move_no_other_cell(fine_run, tmp_path):
    slide = write_slide(tmp_path / "g17.tiff", picture_of(17))
    damage_tiles(slide, 0, slice(0, 1))
    out = pgcidl.predict(fine_run, slide, tmp_path / "out").out
    assert json_of(out / "slides/g17/slide.json")["damaged_tiles"]
    assert_exact(out)
    factors = factors_of(out, "g17")
    assert not factors[:32, :32].any()
    assert (factors == factors_of(fine_run, "g17"))[factors > 0].mean() > 0.97


@pytest.mark.parametrize("is_asked", [True, False])
def test_feature_files_give_the_fine_maps_that_their_slides_do(
    train_fine, fine_run, fine_features, tmp_path, encoded_tiles, is_asked
):
    run = train_fine(tmp_path / "run", fine_features, encoder=None, fine=is_asked).out
    assert_same_map(run, fine_run, "g17")
    out = pgcidl.predict(fine_run, fine_features / "g17.h5", tmp_path / "out", fine=is_asked).out
    assert (factors_of(out, "g17") == factors_of(fine_run, "g17")).all()
    found = pgcidl.load(fine_run)(fine_features / "g17.h5")._result.fine.factors
    assert (found == np.asarray(Image.open(out / "slides/g17/fine-factors.png"))).all()
    assert not encoded_tiles


def test_a_comparison_on_feature_files_has_fine_maps_for_its_linear_models(
    glands, fine_features, tmp_path, no_comparison_figures
):
    options = {"models": "mean,max", "fine": True, "epochs": 1, "workers": 1}
    out = pgcidl.compare(fine_features, glands.labels, tmp_path / "out", **options).out
    has_fine_map = {
        path.parents[2].name: bool(json_of(path)["fine_px"])
        for path in out.rglob("slides/g17/slide.json")
    }
    assert has_fine_map == {"mean": True, "max": False}


def test_cached_cells_serve_a_run_without_fine_maps_and_stay_out_of_its_feature_files(
    train_fine, glands, tmp_path, encoded_tiles
):
    cache = tmp_path / "cache"
    slide = glands.slides / "g17.tiff"
    run = train_fine(tmp_path / "run", fine=False, epochs=2, maps="none", cache=cache).out
    encoded_tiles.clear()
    pgcidl.predict(run, slide, tmp_path / "fine", fine=True, cache=cache)
    assert sum(encoded_tiles) == (WIDTH // 32) * (HEIGHT // 32)
    encoded_tiles.clear()
    out = pgcidl.predict(run, slide, tmp_path / "tiles", cache=cache).out
    assert not json_of(out / "slides/g17/slide.json")["fine_px"]
    features = pgcidl.extract(slide, tmp_path / "features", encoder="tiny-tokens", cache=cache).out
    assert not encoded_tiles
    with h5py.File(features / "g17.h5") as file:
        assert set(file) == {"features", "coords", "thumbnail"}
    with pytest.raises(PgcidlError, match="trained without --fine"):
        pgcidl.predict(run, features, tmp_path / "refused", fine=True)


def rewritten(fine_features, folder, change):
    """The files of g17 and g19, with a `change` to the first."""
    folder.mkdir()
    shutil.copy(fine_features / "g19.h5", folder)
    with h5py.File(shutil.copy(fine_features / "g17.h5", folder), "r+") as file:
        change(file)
    return folder


def with_array(name, change):
    def rewrite(file):
        values = file.pop(name)[()]
        if change:
            file[name] = change(values)

    return rewrite


def with_sizes(sizes):
    def rewrite(file):
        header = json.loads(file.attrs["pgcidl"])
        header["cells"] = sizes and header["cells"] | sizes
        file.attrs["pgcidl"] = json.dumps(header)

    return rewrite


DAMAGE = {
    "missing": with_array("cell_paleness", None),
    "short": with_array("cell_amounts", lambda values: values[1:]),
    "floats": with_array("cell_amounts", lambda values: values.astype(float)),
    "not finite": with_array("cell_directions", lambda values: values * np.nan),
    "beyond the slide": with_array("coords", lambda values: values + 64),
    "empty blocks": with_sizes({"block_tiles": 0}),
    "other side": with_sizes({"side": 4000}),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_cells_fail_their_slide_alone(fine_run, fine_features, tmp_path, damage):
    features = rewritten(fine_features, tmp_path / "features", DAMAGE[damage])
    result = pgcidl.predict(fine_run, features, tmp_path / "out", maps="none")
    assert list(result.failed) == ["g17"]
    assert "g17.h5" in result.failed["g17"] and "Extract it again" in result.failed["g17"]
    assert json_of(result.out / "slides/g19/slide.json")["fine_px"] == 8


def test_one_file_without_cells_gives_all_maps_of_tiles_and_a_warning(
    fine_run, fine_features, tmp_path
):
    features = rewritten(fine_features, tmp_path / "features", with_sizes(None))
    out = pgcidl.predict(fine_run, features, tmp_path / "out", maps="none").out
    assert not json_of(out / "slides/g19/slide.json")["fine_px"]
    assert any("have no cells (1): g17" in text for text in json_of(out / "run.json")["warnings"])


def test_a_slide_with_too_many_cells_fails_before_it_is_encoded(
    fine_run, fine_features, glands, tmp_path, monkeypatch, encoded_tiles
):
    monkeypatch.setattr("pgcidl.inference.fine.MAX_CELLS", 1000)
    for given in (glands.slides / "g17.tiff", fine_features / "g17.h5"):
        with pytest.raises(PgcidlError, match="spans 1,584 cells"):
            pgcidl.predict(fine_run, given, tmp_path / given.suffix[1:], cache=tmp_path / "cache")
        with pytest.raises(PgcidlError, match="spans 1,584 cells"):
            pgcidl.load(fine_run)(given)
    assert not encoded_tiles


def masks_of(folder, change=lambda number, mask: mask, numbers=range(22)):
    folder.mkdir()
    for number in numbers:
        Image.fromarray(change(number, mask_of(number))).save(folder / f"g{number:02d}.png")
    return {"outlines": folder, "mask_values": VALUES}


def test_a_few_strokes_teach_tumour_from_its_rim_and_evaluate_scores_by_pixel(
    train_fine, glands, tmp_path
):
    def stroke(number, mask):
        """Most of the lesion is left unmarked, and must not be learnt as normal."""
        return mask * (abs(np.arange(HEIGHT) - lesion_of(number)[1]) < 12)[:, None]

    out = train_fine(tmp_path / "run", **masks_of(tmp_path / "masks", stroke, (1, 3, 5, 7))).out
    assert_exact(out)
    found = np.array([factors_of(out, f"g{number}") for number in range(16, 22)])
    truth = np.array([mask_of(number) for number in range(16, 22)])
    scores = pgcidl.evaluate(
        out, glands.labels, annotations=glands.masks, mask_values=VALUES
    ).metrics
    for value, name, least in ((1, "tumour", 0.85), (2, "microenvironment", 0.7)):
        assert scores[f"pixel_dice_{name}"]["value"] == pytest.approx(
            dice(found == value, truth == value)
        )
        assert scores[f"pixel_dice_{name}"]["value"] > least
    assert scores["pixels_analysed"]["value"] == 1


@pytest.mark.parametrize("fine", [False, True])
def test_held_out_outlines_change_no_weight(train_fine, glands, tmp_path, fine):
    rows = [row | {"fold": n // 2 % 2} for n, row in enumerate(glands.rows)]
    labels = write_table(
        tmp_path / "labels.csv", [{k: r[k] for k in r if k != "split"} for r in rows]
    )

    def weights(name, *change):
        masks = masks_of(tmp_path / f"{name}-masks", *change)
        run = train_fine(tmp_path / name, labels=labels, fine=fine, epochs=3, maps="none", **masks)
        return [contents_of(run.out / "model")[f"head-{fold}.safetensors"] for fold in (0, 1)]

    true = weights("true")
    swapped = weights("swapped", lambda n, mask: 4 - mask if n % 4 == 1 else mask)
    assert true[0] == swapped[0] and true[1] != swapped[1]
