import numpy as np
import pytest
import shapely
from support import (
    LESION,
    STROMA,
    contents_of,
    heeding_bounds,
    json_of,
    rows_of,
    scene,
    write_table,
    write_with_bounds,
)

import pgcidl
from pgcidl.cli.app import main

NAMES = {"tumour": "Tumor", "microenvironment": "Microenvironment", "background": "Other tissue"}


def export(run, out, *flags):
    with pytest.raises(SystemExit) as stop:
        main(["qupath", str(run), "--out", str(out), *flags])
    return stop.value.code


@pytest.fixture(scope="module")
def bounded(trained, tmp_path_factory):
    """A lesion in the middle of the tissue, on a slide whose scanned area starts at (64, 128)."""
    folder = tmp_path_factory.mktemp("bounded")
    image = np.pad(scene(1), ((128, 128), (64, 128), (0, 0)), constant_values=244)
    image[160:480, 96:480], image[256:384, 224:352] = STROMA, LESION
    write_with_bounds(folder / "é 1.tiff", image, 64, 128)
    with heeding_bounds():
        return pgcidl.predict(trained, folder / "é 1.tiff", folder / "out", slide_mpp=1).out


@pytest.mark.parametrize(("flags", "origin"), [((), (64, 128)), (("--no-crop",), (0, 0))])
def test_regions_and_tiles_are_the_tile_table(bounded, tmp_path, flags, origin):
    assert export(bounded, tmp_path, "--tiles", *flags) == 0
    (slide,) = json_of(tmp_path / "pgcidl-slides.json")["slides"]
    assert slide["name"] == "é 1.tiff"
    assert all((tmp_path / name).read_bytes().isascii() for name in slide["files"])
    regions, tiles = (json_of(tmp_path / name)["features"] for name in slide["files"])
    regions = {region["properties"]["classification"]["name"]: region for region in regions}
    boxes = {name: [] for name in regions}
    for row, tile in zip(rows_of(bounded / "slides" / "é 1" / "tiles.csv"), tiles, strict=True):
        x, y = int(row["x"]) - origin[0], int(row["y"]) - origin[1]
        boxes[NAMES[row["factor"]]].append(box := shapely.box(x, y, x + 32, y + 32))
        assert shapely.geometry.shape(tile["geometry"]).equals(box)
        assert tile["properties"]["measurements"]["pgcidl score"] == float(row["score"])
    shapes = {name: shapely.geometry.shape(region["geometry"]) for name, region in regions.items()}
    for name, shape in shapes.items():
        properties = regions[name]["properties"]
        assert shape.is_valid
        assert shape.equals(shapely.union_all(boxes[name]))
        assert len(properties["classification"]["color"]) == 3
        assert properties["measurements"]["Area mm^2"] == pytest.approx(shape.area / 1e6)
    assert shapely.get_num_interior_rings(shapely.get_parts(shapes["Other tissue"])).sum() == 1


def test_the_export_read_back_as_outlines_has_a_dice_of_1(bounded, tmp_path):
    export(bounded, tmp_path / "export")
    regions = tmp_path / "export" / "regions"
    stored = bounded / "slides" / "é 1" / "factors.geojson"
    assert (regions / "é 1.geojson").read_bytes() == stored.read_bytes()
    labels = write_table(tmp_path / "labels.csv", [{"slide_id": "é 1", "label": "tumour"}])
    assert pgcidl.evaluate(bounded, labels, annotations=regions).metrics["dice"]["value"] == 1


def test_a_run_without_maps_and_a_folder_in_use_are_refused(
    bounded, cross_validated, tmp_path, capsys
):
    assert export(cross_validated, tmp_path) == 2
    assert "--maps all" in capsys.readouterr().err
    (tmp_path / "notes.txt").write_text("mine")
    assert export(bounded, tmp_path) == 2
    assert "already holds other files" in capsys.readouterr().err


def test_only_the_same_run_is_exported_into_an_earlier_export(bounded, trained, tmp_path, capsys):
    assert export(bounded, tmp_path) == 0
    assert export(bounded, tmp_path, "--tiles") == 0
    before = contents_of(tmp_path)
    assert export(trained, tmp_path) == 2
    assert "the export of another run" in capsys.readouterr().err
    assert contents_of(tmp_path) == before
