import contextlib
import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from outlines.helpers import HOLED, asap, feature, imagescope, square
from support import (
    shared_file,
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
