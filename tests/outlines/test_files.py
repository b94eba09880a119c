import contextlib
import json
import math
from xml.etree import ElementTree

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import shared_file

from pgcidl import PgcidlError
from pgcidl._console import Warnings
from pgcidl.outlines import files
from pgcidl.outlines.files import find_outlines, read_shapes
from pgcidl.outlines.lesions import lesions_of


def square(low, high):
    return [[low, low], [high, low], [high, high], [low, high]]


def feature(rings, classification="Tumor", kind="Polygon"):
    geometry = {"type": kind, "coordinates": rings}
    return {
        "type": "Feature",
        "geometry": geometry,
        "properties": {"classification": classification},
    }


def asap(*annotations):
    body = ""
    for group, points in annotations:
        corners = [f'<Coordinate Order="{n}" X="{x}" Y="{y}"/>' for n, (x, y) in enumerate(points)]
        body += f'<Annotation Type="Polygon" PartOfGroup="{group}"><Coordinates>'
        body += "".join(corners[1::2] + corners[::2]) + "</Coordinates></Annotation>"
    return f"<ASAP_Annotations><Annotations>{body}</Annotations></ASAP_Annotations>"


def imagescope(*regions):
    body = "".join(
        f"<Region {attributes}><Vertices>"
        + "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in points)
        + "</Vertices></Region>"
        for attributes, points in regions
    )
    layer = f'<Annotation Name="tumour"><Regions>{body}</Regions></Annotation>'
    return f"<Annotations>{layer}</Annotations>"


@pytest.fixture
def lesion(tmp_path):
    def read(content, classes=None, origin=(0, 0)):
        is_xml = isinstance(content, str) and content.startswith("<")
        path = tmp_path / ("a.xml" if is_xml else "a.geojson")
        path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8-sig")
        return lesions_of({"a": read_shapes(path, origin)}, classes, Warnings())["a"]

    return read


HOLED = [square(0, 10), square(2, 5)]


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
        (asap(("_0", square(0, 10)), ("_1", square(20, 22)), ("_2", square(2, 5))), 95),
        (asap(("Exclusion", square(2, 5)), ("Tumor", square(0, "10,0"))), 91),
        (imagescope(('Type="0"', square(0, 10)), ('Type="1" NegativeROA="1"', square(2, 5))), 91),
        (imagescope(('Type="2"', [(0, 0), (20, 10)]), ('Type="4"', square(0, 99))), 50 * math.pi),
    ],
)
def test_the_tumours_area(lesion, content, area):
    assert lesion(content).area == pytest.approx(area, rel=1e-3)


def test_only_qupath_counts_from_the_slides_bounds(lesion):
    assert lesion(feature(HOLED), origin=(100, 7)).bounds == (100, 7, 110, 17)
    assert lesion(asap(("_0", square(0, 10))), origin=(100, 7)).bounds == (0, 0, 10, 10)


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ([feature(HOLED, "DCIS"), feature([square(20, 30)])], "DCIS"),
        ({"type": "Polygon", "coordinates": HOLED}, "unclassified"),
        (asap(("None", square(0, 10)), ("_2", square(2, 5))), "unclassified"),
    ],
)
def test_an_unknown_class_is_a_question(lesion, content, name):
    with pytest.raises(PgcidlError, match=f"'{name}'. Which classes mean tumour?"):
        lesion(content)
    assert lesion(content, [name.lower()]).area == 91
    with pytest.raises(PgcidlError, match="typo, which no outline has"):
        lesion(content, ["typo"])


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


def test_a_real_imagescope_file_has_the_areas_that_it_states():
    path = shared_file("annotations/imagescope.xml")
    stated = [float(region.get("Area")) for region in ElementTree.parse(path).iter("Region")]
    assert [shape.area.area for shape in read_shapes(path)] == pytest.approx(stated, rel=0.01)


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


def test_too_many_vertices_are_refused_before_parsing(lesion, monkeypatch):
    monkeypatch.setattr(files, "MAX_VERTICES", 3)
    for content in (feature([square(0, 10)]), asap(("Tumor", square(0, 10)))):
        with pytest.raises(PgcidlError, match="over the limit of 3 vertices"):
            lesion(content)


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
