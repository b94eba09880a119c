"""`--regions`: a slide made of fields gives what the fields give as files of their own."""

import json
import shutil
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import shapely
import tifffile
from support import LESION, SIDE, json_of, rows_of, scene, write_slide, write_table

import pgcidl
from pgcidl._errors import PgcidlError
from pgcidl.compute.cache import Cache
from pgcidl.viewer.catalogue import Finder, ViewedRun
from pgcidl.viewer.preview import Preview
from pgcidl.viewer.what_if import WhatIf
from pgcidl.workflows.qupath import qupath

HEIGHT, WIDTH = 8 * SIDE, 10 * SIDE
NAMES = [f"{row}-{column}" for row in "ABC" for column in range(1, 5)]
QUICK = {"device": "cpu", "workers": 1}


def place(number):
    row, column = divmod(number, 4)
    return shapely.box(column * WIDTH, row * HEIGHT, (column + 1) * WIDTH, (row + 1) * HEIGHT)


def outline(area, name=None, **properties):
    properties |= {"name": name} if name else {}
    return {"type": "Feature", "geometry": area.__geo_interface__, "properties": properties}


def cores():
    return [
        outline(place(number), name, objectType="tmaCore", isMissing=False)
        for number, name in enumerate(NAMES)
    ]


def write_outlines(folder, features, slide="tma"):
    folder.mkdir(exist_ok=True)
    content = {"type": "FeatureCollection", "features": features}
    (folder / f"{slide}.geojson").write_text(json.dumps(content))
    return folder


def montage(fields):
    return np.vstack([np.hstack(fields[start : start + 4]) for start in (0, 4, 8)])


def label_of(number):
    return "tumour" if number % 2 else "normal"


@pytest.fixture(scope="module")
def array(tmp_path_factory):
    """Twelve fields of six patients: as files, and as one slide with its cores. Read-only."""
    folder = tmp_path_factory.mktemp("array")
    fields = [scene(100 + number, LESION if number % 2 else None) for number in range(12)]
    for name, field in zip(NAMES, fields, strict=True):
        write_slide(folder / "fields" / f"{name}.tiff", field)
    rows = [
        {"slide_id": f"tma/{name}", "label": label_of(number), "patient_id": f"q{number // 2}"}
        for number, name in enumerate(NAMES)
    ]
    return SimpleNamespace(
        fields=folder / "fields",
        slide=write_slide(folder / "slides" / "tma.tiff", montage(fields)),
        regions=write_outlines(folder / "regions", cores()),
        rows=rows,
        labels=write_table(folder / "labels.csv", rows),
    )


@pytest.fixture(scope="module")
def predicted(trained, array, tmp_path_factory):
    out = tmp_path_factory.mktemp("predicted")
    options = {"regions": array.regions, "labels": array.labels}
    return pgcidl.predict(trained, array.slide, out, **options, **QUICK).out


@pytest.fixture(scope="module")
def on_cores(train, array, tmp_path_factory):
    out = tmp_path_factory.mktemp("on_cores")
    return train(out, array.slide, array.labels, regions=array.regions, folds=3).out


def column(out, name, file="predictions.csv"):
    return {row["slide_id"]: row[name] for row in rows_of(out / file)}


def chances(out):
    return [json_of(path)["logits"]["tumour"] for path in sorted(out.glob("slides/*/slide.json"))]


def inspected(array, folder, features=None, rows=None, inputs=None):
    regions = write_outlines(folder / "regions", features) if features else array.regions
    labels = write_table(folder / "labels.csv", rows) if rows else None
    found = pgcidl.inspect(inputs or array.slide, labels, regions=regions, encoder="tiny")
    slides = {slide["slide_id"]: slide for slide in found["slides"]}
    return slides, " ".join(found["problems"]), found["usable"]


def test_regions_give_the_answers_areas_and_maps_of_the_files(trained, array, predicted, tmp_path):
    apart = pgcidl.predict(trained, array.fields, tmp_path, **QUICK).out
    assert list(column(predicted, "label")) == [f"tma/{name}" for name in NAMES]
    assert chances(predicted) == pytest.approx(chances(apart), abs=1e-4)
    for number, name in enumerate(NAMES):
        core, file = predicted / "slides" / f"tma%2F{name}", apart / "slides" / name
        measured = json_of(core / "slide.json")["measurements"]
        assert measured["amounts"] == json_of(file / "slide.json")["measurements"]["amounts"]
        assert sum(measured["amounts"]) == pytest.approx(48 * (SIDE / 1000) ** 2)
        left, top, _, _ = place(number).bounds
        assert [
            (int(tile["x"]) - left, int(tile["y"]) - top, tile["factor"])
            for tile in rows_of(core / "tiles.csv")
        ] == [(int(t["x"]), int(t["y"]), t["factor"]) for t in rows_of(file / "tiles.csv")]


def test_a_slide_is_encoded_once_for_any_regions(trained, array, tmp_path, encoded_tiles):
    options = {"maps": "none", "cache": tmp_path / "cache", **QUICK}
    pgcidl.predict(trained, array.slide, tmp_path / "one", regions=array.regions, **options)
    assert sum(encoded_tiles) == 12 * 48
    redrawn = write_outlines(tmp_path / "regions", [outline(place(0).buffer(-50), "A-1")])
    with pytest.raises(PgcidlError, match="other slides"):
        pgcidl.predict(trained, array.slide, tmp_path / "one", regions=redrawn, **options)
    pgcidl.predict(trained, array.slide, tmp_path / "one", regions=array.regions, **options)
    pgcidl.predict(trained, array.slide, tmp_path / "two", regions=redrawn, **options)
    assert sum(encoded_tiles) == 12 * 48


def test_feature_files_give_the_same(trained, array, predicted, tmp_path):
    options = {"encoder": "tiny", **QUICK}
    whole = pgcidl.extract(array.slide, tmp_path / "whole", **options).out
    for _ in range(2):
        parts = pgcidl.extract(
            array.slide, tmp_path / "parts", regions=array.regions, **options
        ).out
    assert len(list(parts.iterdir())) == 12
    first = pgcidl.predict(trained, whole, tmp_path / "a", regions=array.regions, **QUICK).out
    labels = write_table(tmp_path / "labels.csv", [{"slide_id": "tma", "label": "tumour"}])
    second = pgcidl.predict(trained, parts, tmp_path / "b", labels=labels, **QUICK).out
    assert chances(first) == chances(second) == pytest.approx(chances(predicted))
    assert set(column(second, "label").values()) == {"tumour"}


def test_another_tools_features_are_divided_by_their_positions(train, array, tmp_path):
    x, y = np.meshgrid(np.arange(0, 4 * WIDTH, SIDE), np.arange(0, 3 * HEIGHT, SIDE))
    with h5py.File(tmp_path / "tma.h5", "w") as file:
        file["features"] = np.random.default_rng(0).normal(size=(x.size, 8)).astype(np.float32)
        file["coords"] = np.c_[x.ravel(), y.ravel()]
    options = {"regions": array.regions, "folds": 2, "encoder": None, "maps": "all"}
    out = train(tmp_path / "out", tmp_path / "tma.h5", array.labels, **options).out
    assert set(column(out, "tiles", "inputs.csv").values()) == {"80"}
    with h5py.File(tmp_path / "tma.h5", "a") as file:
        del file["coords"]
    slides, problems, _ = inspected(array, tmp_path, inputs=tmp_path / "tma.h5")
    assert slides["tma/A-1"]["status"] == "bad_regions" and "no positions" in problems


def test_a_patients_cores_share_a_fold(on_cores):
    folds = list(column(on_cores, "fold").values())
    assert folds[::2] == folds[1::2] and len(set(folds)) == 3
    assert "(12 in all) was a case of its own" in (on_cores / "methods.txt").read_text()


def test_regions_without_patients_stay_with_their_slide(train, cohort, tmp_path):
    halves = [
        outline(shapely.box(0, top, WIDTH, top + HEIGHT / 2), f"L{top}") for top in (0, HEIGHT // 2)
    ]
    rows = [{"slide_id": row["slide_id"], "label": row["label"]} for row in cohort.rows]
    for row in rows:
        regions = write_outlines(tmp_path / "regions", halves, row["slide_id"])
    labels = write_table(tmp_path / "labels.csv", rows)
    out = train(tmp_path / "out", labels=labels, regions=regions, folds=3).out
    folds = list(column(out, "fold").values())
    assert len(folds) == 40 and folds[::2] == folds[1::2]


def test_a_given_split_must_not_divide_a_slide_without_patients(train, array, tmp_path):
    rows = [
        {"slide_id": row["slide_id"], "label": row["label"], "split": "train" if n < 8 else "test"}
        for n, row in enumerate(array.rows)
    ]
    labels = write_table(tmp_path / "labels.csv", rows)
    with pytest.raises(PgcidlError, match="regions of tma, which have no patient_id"):
        train(tmp_path / "out", array.slide, labels, regions=array.regions)


def test_what_a_model_has_seen(train, array, tmp_path):
    labels = write_table(tmp_path / "first.csv", array.rows[:8])
    run = train(tmp_path / "run", array.slide, labels, regions=array.regions, folds=2).out

    def seen(name, **options):
        out = pgcidl.predict(run, array.slide, tmp_path / name, maps="none", **options, **QUICK).out
        return list(column(out, "seen_in_training").values())

    assert seen("a", regions=array.regions, labels=array.labels) == ["slide"] * 8 + [""] * 4
    assert seen("b", regions=array.regions) == ["slide"] * 8 + ["patient"] * 4
    assert seen("c") == ["slide"]
    redrawn = write_outlines(tmp_path / "regions", [outline(place(0).buffer(-40), "other")])
    assert seen("d", regions=redrawn) == ["slide"]


def test_a_copy_of_the_slide_under_other_patients_is_refused(train, array, tmp_path):
    shutil.copy(array.slide, tmp_path / "copy.tiff")
    write_outlines(write_outlines(tmp_path / "regions", cores()), cores(), "copy")
    rows = [row | {"split": "train"} for row in array.rows]
    rows += [{"slide_id": "copy/A-2", "label": "tumour", "patient_id": "new", "split": "test"}]
    labels = write_table(tmp_path / "labels.csv", rows)
    inputs = [array.slide, tmp_path / "copy.tiff"]
    with pytest.raises(PgcidlError, match="copy/A-2 = tma/A-2"):
        train(tmp_path / "out", inputs, labels, regions=tmp_path / "regions")


def test_outlines_as_people_draw_them(array, tmp_path):
    features = [
        outline(place(0), "Level 1/2"),
        outline(place(1), "pieces"),
        outline(place(2), "Pieces "),
        outline(place(3)),
        outline(shapely.box(0, 0, SIDE, SIDE), "glass"),
        outline(place(1).buffer(-2 * SIDE, join_style="mitre"), "inner"),
    ]
    slides, problems, usable = inspected(array, tmp_path, features)
    tiles = {name: slide["tiles"] for name, slide in slides.items()}
    assert tiles == {"tma/glass": 0, "tma/inner": 24, "tma/Level 1/2": 48, "tma/pieces": 96}
    assert slides["tma/glass"]["status"] == "no_tissue" and usable
    assert all(words in problems for words in ("no name", "are joined", "that overlap"))
    rows = [{"slide_id": f"tma/{name}", "patient_id": name} for name in ("inner", "pieces")]
    _, problems, usable = inspected(array, tmp_path, features, rows)
    assert not usable and "mostly the same tissue" in problems


def test_beside_cores_other_outlines_and_missing_cores_are_no_cases(array, tmp_path):
    features = [*cores(), outline(place(0).buffer(-50), "a focus")]
    features[1]["properties"]["isMissing"] = True
    slides, problems, _ = inspected(array, tmp_path, features, array.rows)
    assert list(slides) == [f"tma/{name}" for name in NAMES if name != "A-2"]
    assert "marked as missing" in problems


def test_tables_as_people_type_them(array, tmp_path):
    rows = [
        {"slide_id": "TMA.tiff/a-1", "label": "normal", "patient_id": ""},
        {"slide_id": "tma", "label": "tumour", "patient_id": "one"},
        {"slide_id": "tma/Z-9", "label": "normal", "patient_id": ""},
    ]
    slides, problems, _ = inspected(array, tmp_path, rows=rows)
    assert [slide["label"] for slide in slides.values()] == ["normal"] + ["tumour"] * 11
    assert {slide["patient_id"] for slide in slides.values()} == {"one"}
    assert "take their slide's" in problems and "tma/Z-9" in problems


def test_a_slide_without_usable_outlines(array, tmp_path):
    inputs = [array.slide, *(array.fields / f"A-{number}.tiff" for number in (1, 2, 3))]
    write_outlines(tmp_path / "regions", [outline(place(0))], "A-3")
    rows = [{"slide_id": name, "label": "normal"} for name in ("tma/A-1", "A-1", "A-2/x", "A-3")]
    slides, _, _ = inspected(array, tmp_path, cores(), rows, inputs)
    statuses = {name: slide["status"] for name, slide in slides.items()}
    assert statuses == {"A-1": "ok", "A-2/x": "bad_regions", "A-3": "bad_regions", "tma/A-1": "ok"}


@pytest.mark.parametrize(
    "xml",
    [
        '<ASAP_Annotations><Annotations><Annotation Name="core" Type="Rectangle" PartOfGroup="g">'
        '<Coordinates><Coordinate Order="0" X="0" Y="0"/><Coordinate Order="1" X="320" Y="0"/>'
        '<Coordinate Order="2" X="320" Y="256"/><Coordinate Order="3" X="0" Y="256"/>'
        "</Coordinates></Annotation></Annotations></ASAP_Annotations>",
        '<Annotations><Annotation Name="layer"><Regions><Region Type="1" Text="core"><Vertices>'
        '<Vertex X="0" Y="0"/><Vertex X="320" Y="256"/></Vertices></Region></Regions>'
        "</Annotation></Annotations>",
        '<Annotations><Annotation Name="core"><Regions><Region Type="Rectangle"><Vertices>'
        '<V X="0" Y="0"/><V X="320" Y="256"/></Vertices></Region></Regions>'
        "</Annotation></Annotations>",
    ],
)
def test_names_in_xml(array, tmp_path, xml):
    (tmp_path / "tma.xml").write_text(xml)
    (found,) = pgcidl.inspect(array.slide, regions=tmp_path, encoder="tiny")["slides"]
    assert (found["slide_id"], found["tiles"]) == ("tma/core", 48)


def test_each_region_is_scored_against_its_part_of_the_slides_outlines(predicted, array, tmp_path):
    lesions = []
    for number in range(1, 12, 2):
        left, top, _, _ = place(number).bounds
        area = shapely.box(left + 2 * SIDE, top + 2 * SIDE, left + 6 * SIDE, top + 5 * SIDE)
        lesions.append(outline(area, classification={"name": "Tumor"}))
    drawn = write_outlines(tmp_path / "drawn", lesions)
    metrics = pgcidl.evaluate(
        predicted, array.labels, annotations=drawn, out=tmp_path / "a"
    ).metrics
    assert (metrics["n_with_lesion"], metrics["n_without_lesion"]) == (6, 6)
    assert metrics["dice"]["value"] == pytest.approx(1)
    labels = write_table(tmp_path / "whole.csv", [{"slide_id": "tma", "label": "tumour"}])
    out = pgcidl.evaluate(predicted, labels, out=tmp_path / "b").out
    assert set(column(out, "label").values()) == {"tumour"}


def test_qupath_gets_all_of_a_slides_regions(predicted, tmp_path):
    out = qupath(folder=predicted, out=tmp_path).out
    (entry,) = json_of(out / "pgcidl-slides.json")["slides"]
    assert entry["name"] == "tma.tiff" and len(entry["files"]) == 12


def test_the_viewer_finds_a_regions_features(predicted):
    run = ViewedRun.open(predicted)
    finder = Finder([], Cache(None))
    slide = run.slides.with_map("tma/B-2")
    answer = WhatIf(finder, None).answer(run, "tma/B-2", [])
    assert answer.values == pytest.approx(slide.answer.values, abs=1e-4)
    assert not Preview(slide, run.origins.slides["tma/B-2"], finder).notice


def test_a_fine_map_is_cut_to_the_outline(fine_run, glands, tmp_path):
    slide = min(glands.slides.iterdir())
    height, width, _ = tifffile.imread(slide).shape
    circle = shapely.Point(width / 2 + 3, height / 2 + 5).buffer(min(width, height) / 4)
    regions = write_outlines(tmp_path / "regions", [outline(circle, "core")], slide.stem)
    out = pgcidl.predict(fine_run, slide, tmp_path / "out", regions=regions, **QUICK).out
    record = json_of(next(out.glob("slides/*/slide.json")))
    drawn_mm2 = circle.area * (record["mpp"] / 1000) ** 2
    assert sum(record["measurements"]["amounts"]) == pytest.approx(drawn_mm2, rel=0.03)
    options = {"regions": regions, "encoder": "tiny-tokens", "fine": True, **QUICK}
    bags = pgcidl.extract(slide, tmp_path / "bags", **options).out
    again = pgcidl.predict(fine_run, bags, tmp_path / "again", **QUICK).out
    assert json_of(next(again.glob("slides/*/slide.json")))["factors"] == record["factors"]


def test_compare_draws_regions(array, tmp_path):
    options = {"regions": array.regions, "encoder": "tiny", "folds": 2, "epochs": 1, **QUICK}
    result = pgcidl.compare(array.slide, array.labels, tmp_path, models="abmil,clam-sb", **options)
    assert not result.failed and list(tmp_path.rglob("maps-1*"))


def test_an_encoder_has_not_seen_the_held_out_cores(train, array, tmp_path):
    options = {"regions": array.regions, "end_to_end": True, "steps": 2, "epochs": None}
    out = train(tmp_path, array.slide, array.labels, **options).out
    assert column(out, "status") and "encoder_saw_slide" not in (out / "run.json").read_text()


def test_each_region_is_explored_by_itself(array, tmp_path):
    options = {"regions": array.regions, "labels": array.labels, "encoder": "tiny"}
    shares = pgcidl.explore(array.slide, tmp_path, **options).shares
    assert shares.slide_id.tolist() == [f"tma/{name}" for name in NAMES]
    for number, name in enumerate(NAMES):
        tiles = rows_of(tmp_path / "slides" / f"tma%2F{name}" / "tiles.csv")
        corners = shapely.MultiPoint([(int(tile["x"]), int(tile["y"])) for tile in tiles])
        assert len(tiles) == shares.tiles[number] and place(number).covers(corners)
