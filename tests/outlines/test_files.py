"""Finding outline files, and reading each format."""

import contextlib
import json
import math
import struct
import sys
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


@pytest.mark.parametrize(
    ("in_layer", "in_region", "text", "name"),
    [
        ("", [("1", "Benign")], "", "Benign"),
        ("", [("1", "1.5e+003"), ("2", "Grade 3")], "", "Grade 3"),
        ("", [("1", "Benign")], "Tumor", "Tumor"),
        ([("Description", "Stroma")], [("1", "")], "", "Stroma"),
        ([("Epithelial", "")], "", "", "Epithelial"),
        ([("Description", "")], "", "", "layer 7"),
    ],
)
def test_an_unnamed_imagescope_layer_has_its_class_elsewhere(
    tmp_path, in_layer, in_region, text, name
):
    def attributes(pairs):
        body = "".join(f'<Attribute Name="{key}" Value="{value}"/>' for key, value in pairs)
        return f"<Attributes>{body}</Attributes>"

    content = imagescope((f'Text="{text}"', square(0, 10)))
    content = content.replace('Name="tumour">', f'Id="7" Name="">{attributes(in_layer)}')
    content = content.replace("<Vertices>", f"{attributes(in_region)}<Vertices>")
    (path := tmp_path / "a.xml").write_text(content)
    assert [shape.class_name for shape in read_shapes(path)] == [name]


def ndpa(ring):
    points = "".join(f"<point><x>{x}</x><y>{y}</y></point>" for x, y in ring)
    drawn = f'<annotation type="freehand"><pointlist>{points}</pointlist></annotation>'
    return f"<annotations><ndpviewstate>{drawn}</ndpviewstate></annotations>"


def write_ndpi(path, start, high_half=0):
    """The tags of a 320 × 256 scan at 0.5 µm/px, from byte `start` of a sparse file."""
    low, high = start % 2**32, start // 2**32
    tags = [(256, 4, 320, 0), (257, 4, 256, 0), (273, 4, low, high), (279, 4, 8, 0)]
    tags += [(282, 5, low, high), (283, 5, low, high), (296, 3, 3, 0), (65420, 4, 1, 0)]
    tags += [(65422, 9, 5000, 0), (65423, 9, 2**32 - 9000, high_half)]
    with path.open("wb") as file:
        file.write(struct.pack("<2sHQ", b"II", 42, start + 8))
        file.seek(start)
        file.write(struct.pack("<IIH", 20_000, 1, len(tags)))
        file.writelines(struct.pack("<HHII", code, kind, 1, value) for code, kind, value, _ in tags)
        file.write(bytes(8))
        file.writelines(struct.pack("<I", tag[3]) for tag in tags)


@pytest.mark.skipif(sys.platform == "win32", reason="its files are not sparse by default")
@pytest.mark.parametrize("high_half", [0, 2**32 - 1])
@pytest.mark.parametrize("start", [16, 2**31 + 16, 2**32 + 16, 2**34])
def test_ndpa_is_placed_on_an_ndpi_of_any_size(tmp_path, start, high_half):
    write_ndpi(tmp_path / "a.ndpi", start, high_half)
    path = tmp_path / "a.ndpi.ndpa"
    path.write_text(ndpa([(5000, -9000), (15000, -9000), (15000, -4000)]))
    assert read_shapes(path)[0].area.bounds == pytest.approx((160, 128, 180, 138))


def test_a_damaged_ndpi_is_blamed_and_not_its_outlines(tmp_path):
    (tmp_path / "a.ndpi").write_text("junk")
    (path := tmp_path / "a.ndpi.ndpa").write_text(ndpa(square(0, 10)))
    with pytest.raises(PgcidlError, match=r"because a\.ndpi is damaged"):
        read_shapes(path)


def braid(crossings):
    there = [(10 * n, 10 * (n % 2)) for n in range(crossings + 1)]
    return there + [(x, 10 - y) for x, y in reversed(there)]


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("a.geojson", lambda ring: json.dumps(feature([ring]))),
        ("a.json", lambda ring: json.dumps(feature([square(0, 9999), ring]))),
        ("a.xml", lambda ring: asap(("Tumor", ring))),
        ("a.annotations", lambda ring: imagescope(('Type="0"', ring))),
        ("a.ndpi.ndpa", ndpa),
    ],
)
def test_self_crossings_have_a_limit_in_every_format(tmp_path, monkeypatch, name, written):
    monkeypatch.setattr("pgcidl.outlines.shapes.MAX_CROSSINGS", 100)
    write_ndpi(tmp_path / "a.ndpi", 16)
    path = tmp_path / name
    path.write_text(written([point for point in braid(100) for _ in range(2)]))
    assert read_shapes(path)[0].area.area > 0
    path.write_text(written(braid(101)))
    with pytest.raises(PgcidlError, match=f"{name}: .* limit of 100 self-crossings"):
        read_shapes(path)


@pytest.mark.parametrize("depth", [40, 30_000])
@pytest.mark.parametrize(
    ("name", "opening", "closing"),
    [
        ("a.geojson", "[", "]"),
        ("a.geojson", '{"type": "GeometryCollection", "geometries": [', "]}"),
        ("a.xml", "<ASAP_Annotations>", "</ASAP_Annotations>"),
        ("a.annotations", "<Annotations><Annotation>", "</Annotation></Annotations>"),
        ("a.ndpi.ndpa", "<ndpviewstate>", "</ndpviewstate>"),
    ],
)
def test_nesting_has_a_limit_in_every_format(tmp_path, name, opening, closing, depth):
    write_ndpi(tmp_path / "a.ndpi", 16)
    (path := tmp_path / name).write_text(opening * depth + closing * depth)
    with pytest.raises(PgcidlError, match=f"{name} .* deeper than the limit of 32"):
        read_shapes(path)
