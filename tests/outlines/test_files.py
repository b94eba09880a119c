"""Finding outline files, and reading each format."""

import contextlib
import math
from xml.etree import ElementTree

import numpy as np
import pytest
import tifffile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from outlines.helpers import HOLED, asap, feature, imagescope, square
from PIL import Image
from slides.helpers import IMAGE, cells, cells_of, tiled
from support import (
    shared_file,
    write_slide,
)

from pgcidl import PgcidlError
from pgcidl.outlines import files
from pgcidl.outlines.files import SUFFIXES, find_by_slide, read_shapes


def find_outlines(folder, slide_ids):
    return find_by_slide(folder, slide_ids, SUFFIXES, "--annotations", "outline")


@pytest.mark.parametrize(
    "content",
    [
        "",
        '{"a": 1}',
        "[" * 100_000,
        feature([[[0, 0], [1, float("nan")], [1, 1]]]),
        feature([square(0, 1)], kind="Circle"),
        "<html/>",
        "<Annotations>",
        '<!DOCTYPE a [<!ENTITY b "c">]><Annotations>&b;</Annotations>',
    ],
    ids=range(8),
)
def test_a_file_that_is_no_outline_is_named(lesion, content):
    with pytest.raises(PgcidlError, match=r"a\.(xml|geojson) is damaged, or is not"):
        lesion(content)


def test_a_file_past_the_limit_is_refused(lesion, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 10)
    with pytest.raises(PgcidlError, match="over the limit"):
        lesion(feature(HOLED))


def test_too_many_vertices_are_refused_before_parsing(lesion, monkeypatch):
    monkeypatch.setattr(files, "MAX_VERTICES", 3)
    for content in (feature([square(0, 10)]), asap(("Tumor", square(0, 10)))):
        with pytest.raises(PgcidlError, match="over the limit of 3 vertices"):
            lesion(content)


def test_files_are_found_by_their_slides_name(tmp_path):
    for name in ("A.1.XML", "b.svs.geojson", "._b.geojson", "b.png", "other.xml"):
        (tmp_path / name).touch()
    found = find_outlines(tmp_path, ["a.1", "b", "c"])
    assert {name: path.name for name, path in found.items()} == {
        "a.1": "A.1.XML",
        "b": "b.svs.geojson",
    }
    (tmp_path / "b.xml").touch()
    with pytest.raises(PgcidlError, match="both outline b"):
        find_outlines(tmp_path, ["b"])


@pytest.mark.parametrize(
    ("name", "classes"),
    [
        ("CMU-1_detection.xml", ["benign"] + ["malignant"] * 22),
        ("CMU-1_segmentation.xml", ["benign"] * 2 + ["malignant"] * 2),
        ("qupath05.geojson", ["I", "I", "UT"]),
        ("region_annotation_results.geojson", ["Other"]),
    ],
)
def test_real_files(name, classes):
    shapes = read_shapes(shared_file(f"annotations/{name}"))
    assert sorted(shape.class_name for shape in shapes if shape.area.area) == classes


NUMBERS = st.integers(0, 4) | st.sampled_from([0.5, 1e-300, 1e300, math.nan, 10**400])
RINGS = st.lists(st.tuples(NUMBERS, NUMBERS) | st.tuples(*[st.integers(0, 4)] * 2), max_size=7)
ANY_JSON = st.recursive(
    NUMBERS | st.none() | st.sampled_from(["Feature", "FeatureCollection", "Polygon", ""]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "features", "geometry", "coordinates"]), inner)
    ),
)


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    ANY_JSON
    | st.builds(feature, st.lists(RINGS, max_size=3) | ANY_JSON, st.just("Tumor") | ANY_JSON)
    | RINGS.map(lambda ring: asap(("_0", ring), ("_2", ring[1:])))
    | st.tuples(st.sampled_from([f'Type="{n}"' for n in range(4)]), RINGS).map(imagescope)
)
def test_any_outline_gives_a_valid_area_or_a_clear_error(lesion, content):
    with contextlib.suppress(PgcidlError):
        area = lesion(content)
        assert area.is_valid
        assert math.isfinite(area.area)


@pytest.mark.parametrize(
    ("content", "area"),
    [
        (feature(HOLED), 91),
        ([feature(HOLED, {"name": "TUMOUR", "colorRGB": -1})], 91),
        ({"type": "FeatureCollection", "features": [feature(HOLED, {"names": ["Tumor"]})]}, 91),
        (feature([HOLED, [square(20, 22)]], kind="MultiPolygon"), 95),
        ([feature([square(0, 10)]), feature([square(5, 15)])], 175),
        ([feature(HOLED), feature([square(0, 50)], "Stroma"), feature([1, 1], "x", "Point")], 91),
        (feature([[[0, 0], [10, 10], [10, 0], [0, 10]]]), 50),
        ([], 0),
    ],
)
def test_the_tumours_area_in_geojson(lesion, content, area):
    assert lesion(content).area == pytest.approx(area, rel=1e-3)


def test_only_qupath_counts_from_the_slides_bounds(lesion):
    assert lesion(feature(HOLED), origin=(100, 7)).bounds == (100, 7, 110, 17)
    assert lesion(asap(("_0", square(0, 10))), origin=(100, 7)).bounds == (0, 0, 10, 10)


@pytest.mark.parametrize(
    ("content", "area"),
    [
        (asap(("_0", square(0, 10)), ("_1", square(20, 22)), ("_2", square(2, 5))), 95),
        (asap(("Exclusion", square(2, 5)), ("Tumor", square(0, "10,0"))), 91),
        (imagescope(('Type="0"', square(0, 10)), ('Type="1" NegativeROA="1"', square(2, 5))), 91),
        (imagescope(('Type="1"', [(0, 0), (20, 10)])), 200),
        (imagescope(('Type="2"', [(0, 0), (20, 10)]), ('Type="4"', square(0, 99))), 50 * math.pi),
    ],
)
def test_the_tumours_area_in_xml(lesion, content, area):
    assert lesion(content).area == pytest.approx(area, rel=1e-3)


def test_a_real_imagescope_file_has_the_areas_that_it_states():
    path = shared_file("annotations/imagescope.xml")
    stated = [float(region.get("Area")) for region in ElementTree.parse(path).iter("Region")]
    assert [shape.area.area for shape in read_shapes(path)] == pytest.approx(stated, rel=0.01)


def test_halo_polygons_rectangles_and_holes(tmp_path):
    def region(kind, hole, *corners):
        vertices = "".join(f'<V X="{x}" Y="{y}"/>' for x, y in corners)
        return (
            f'<Region Type="{kind}" NegativeROA="{hole}"><Vertices>{vertices}</Vertices></Region>'
        )

    regions = region("Polygon", 0, (0, 0), (10, 0), (10, 10), (0, 10)) + region(
        "Rectangle", 1, (2, 2), (4, 5)
    )
    layer = f'<Annotation Name="Tumor"><Regions>{regions}</Regions></Annotation>'
    text = f"<Annotations>{layer}</Annotations>"
    (path := tmp_path / "a.annotations").write_text(text)
    assert [(shape.class_name, shape.area.area) for shape in read_shapes(path)] == [("Tumor", 94)]


def test_ndpa_counts_nanometres_from_the_centre_of_the_glass(tmp_path):
    points = "".join(
        f"<point><x>{x}</x><y>{y}</y></point>"
        for x, y in ((5000, -9000), (15000, -9000), (15000, -4000))
    )
    drawn = f'<annotation type="freehand"><pointlist>{points}</pointlist></annotation>'
    (path := tmp_path / "a.ndpi.ndpa").write_text(
        f"<annotations><ndpviewstate><title>Tumor</title>{drawn}</ndpviewstate></annotations>"
    )
    with pytest.raises(PgcidlError, match="without its NDPI slide"):
        read_shapes(path)
    centre = [(65422, "i", 1, 5000), (65423, "i", 1, -9000)]
    tifffile.imwrite(tmp_path / "a.tif", IMAGE, resolution=(2e4, 2e4), extratags=centre)
    (tmp_path / "a.tif").rename(tmp_path / "a.ndpi")
    assert read_shapes(path)[0].area.bounds == pytest.approx((160, 128, 180, 138))


@pytest.mark.parametrize("kind", ["palette", "colours", "pyramid"])
def test_a_label_image_marks_the_tiles_of_its_labels(tmp_path, kind):
    labels = np.zeros(IMAGE.shape[:2], np.uint8)
    labels[64:128, 64:160] = 1
    (mask := Image.fromarray(labels)).putpalette([255, 255, 255, 200, 0, 0])
    if kind == "pyramid":
        with tifffile.TiffWriter(path := tmp_path / "mask.tif") as file:
            for step in (1, 2):
                file.write(
                    labels[::step, ::step], tile=(64, 64), subfiletype=step - 1, metadata=None
                )
    else:
        mask.convert("P" if kind == "palette" else "RGB").save(path := tmp_path / "mask.png")
    assert cells_of(tiled(write_slide(tmp_path / "a.tiff", IMAGE), mask=path)) == cells(2, 2, 5, 4)
