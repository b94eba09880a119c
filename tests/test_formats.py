import dataclasses
import hashlib
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgcidl import PgcidlError, formats
from pgcidl._units import Geometry, Tiling
from pgcidl.dataset.tables.rows import Row
from pgcidl.encoders.spec import EncoderIdentity
from pgcidl.features.file import FeatureHeader
from pgcidl.slides.colour import StainMap

TILING, GEOMETRY = Tiling(96.0, 96), Geometry(960, 480, 0.5, 192)
ENCODER, STAIN = EncoderIdentity("é", "00", 8, None, None), StainMap("macenko", [[1.0]], [0.0])
HEADER = FeatureHeader(ENCODER, "float32", TILING, GEOMETRY, 3, "11", "a.svs", stain=STAIN)
ROW = dataclasses.asdict(Row("a"))


def of_header(header, **parts):
    return formats.input_key(ROW, "", "", dataclasses.asdict(HEADER) | header | parts)


# Each record, the key that it enters, and its fields that must not count.
KEYS = [
    (TILING, lambda own: formats.features_key("", own, "", vars(ENCODER), ""), ("filters",)),
    (ENCODER, lambda own: formats.features_key("", vars(TILING), "", own, ""), ()),
    (ENCODER, lambda own: formats.fidelity_key(own, 96, "", "", ""), ()),
    (GEOMETRY, lambda own: formats.tiles_digest(own, 1, b""), ()),
    (Row("a"), lambda own: formats.input_key(own, "", "", None), ("path", "line", "whole")),
    (HEADER, of_header, ("source", "left_out", "cells")),  # the file's hash covers its cells
    (STAIN, lambda own: of_header({}, stain=own), ()),
]


@pytest.mark.parametrize(("record", "key", "ignored"), KEYS)
def test_a_key_covers_every_field_so_that_no_new_one_is_forgotten(record, key, ignored):
    values = dataclasses.asdict(record)
    for name in values:
        assert (key(values | {name: "other"}) == key(values)) == (name in ignored), name


@pytest.mark.parametrize(("record", "key", "ignored"), KEYS)
def test_a_key_ignores_the_order_of_fields_and_those_that_it_does_not_list(record, key, ignored):
    values = dataclasses.asdict(record)
    assert key({"new": 1, **dict(reversed(values.items()))}) == key(values)


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
PLAIN = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@given(PLAIN)
def test_a_digest_is_that_of_pythons_own_literal_as_in_the_first_release(value):
    assert formats.digest(value) == hashlib.sha256(ascii((value,)).encode()).hexdigest()


def test_an_object_cannot_enter_a_digest():
    with pytest.raises(TypeError, match="cannot hold a Tiling"):
        formats.digest([TILING])


@pytest.mark.parametrize(
    "stored",
    [{"format": 1, "mm": 2}, {"format": 2, "um": 2000}, {"format": 3, "sizes_um": [2000]}],
)
def test_every_older_version_passes_through_the_migrations_after_it(stored, tmp_path):
    steps = {1: lambda old: {"um": 1000 * old["mm"]}, 2: lambda old: {"sizes_um": [old["um"]]}}
    (path := tmp_path / "a.json").write_text(json.dumps(stored))
    assert formats.Format(3, steps).read(path, dict) == {"format": 3, "sizes_um": [2000]}


def test_every_format_has_a_migration_from_each_older_version():
    for name, own in vars(formats).items():
        if isinstance(own, formats.Format) and own is not formats.CACHE:
            assert sorted(own.migrations) == list(range(1, own.version)), name


@pytest.mark.parametrize("text", ["{", "[]", "{}", '{"format": "1"}', '{"format": 0}'])
def test_a_damaged_record_is_named(text, tmp_path):
    (path := tmp_path / "a.json").write_text(text)
    with pytest.raises(PgcidlError, match=r"a\.json is damaged"):
        formats.RUN.read(path, dict)


def test_the_very_next_version_is_refused(tmp_path):
    (path := tmp_path / "a.json").write_text('{"format": 2}')
    with pytest.raises(PgcidlError, match="has format 2, and this pgcidl reads up to 1"):
        formats.Format(1).read(path, dict)


def test_an_edit_that_keeps_a_files_size_and_date_changes_its_key(tmp_path):
    (path := tmp_path / "slide").write_text("one")
    before, stat = formats.file_state_key([path]), path.stat()
    while path.stat().st_ctime_ns == stat.st_ctime_ns:  # a file system's clock may be coarse
        path.write_text("two")
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert formats.file_state_key([path]) != before
