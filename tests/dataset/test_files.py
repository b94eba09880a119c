import os

import pytest

from pgcidl import PgcidlError
from pgcidl._notices import Notices
from pgcidl.dataset.files import find_files


@pytest.fixture
def found(tmp_path):
    def find(*names, **options):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        paths = find_files([tmp_path], Notices(), **options)
        return [path.relative_to(tmp_path).as_posix() for path in paths]

    return find


def test_clutter_is_ignored_and_nested_folders_are_searched(found):
    slides = ["a.SVS", "é b/c.d.ome.tif"]
    assert found(*slides, "._a.SVS", ".DS_Store", "Thumbs.db") == slides


def test_a_link_that_loops_is_searched_once(found, tmp_path, monkeypatch):
    (tmp_path / "loop").symlink_to(tmp_path)
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    assert found("a.svs") == ["a.svs"]
    assert len(listed) <= 2  # and not until the system's limit on links in a path


@pytest.mark.parametrize(
    ("wanted", "others"),
    [
        (["a.mrxs"], ["a/preview.jpg"]),
        (["a.vms"], ["a_0.jpg"]),
        (["a.h5"], ["a.pt", "a.png"]),
        (["patches_20x/a.h5"], ["patches/b.h5", "slide_features_titan/c.h5"]),
        (["a.svs"], ["run/run.json", "run/slides/b/thumbnail.jpg"]),
    ],
)
def test_what_scanners_and_tools_write_beside_the_inputs_is_left_out(found, wanted, others):
    assert found(*wanted, *others) == wanted


def test_a_missing_or_empty_folder_is_named(tmp_path):
    with pytest.raises(PgcidlError, match="does not exist"):
        find_files([tmp_path / "typo"], Notices())
    with pytest.raises(PgcidlError, match="no slides or feature files"):
        find_files([tmp_path], Notices())


@pytest.mark.parametrize(
    ("name", "text", "is_slide"),
    [
        (".zattrs", '{"spatialdata_attrs": {}}', False),
        ("zarr.json", '{"attributes": {"spatialdata_attrs": {}}}', False),
        ("shapes/.zgroup", "{}", False),
        ("zarr.json", "cut off", True),
    ],
)
def test_lazyslides_store_beside_a_slide_is_no_slide(found, tmp_path, name, text, is_slide):
    found("a.svs", f"a.zarr/{name}", "b.zarr/tables/.zgroup")
    (tmp_path / "a.zarr" / name).write_text(text)
    (tmp_path / "b.zarr/.zattrs").write_text('{"multiscales": []}')
    wanted = ["a.svs", "a.zarr", "b.zarr"] if is_slide else ["a.svs", "b.zarr"]
    assert found() == wanted
    assert [path.name for path in find_files(list(tmp_path.iterdir()), Notices())] == wanted
