import pytest
from support import messages

from pgcidl import PgcidlError
from pgcidl._notices import Notices
from pgcidl.dataset.files import find_files
from pgcidl.dataset.tables.matching import match_files
from pgcidl.dataset.tables.rows import Row
from pgcidl.dataset.tables.table import Table


@pytest.fixture
def match(tmp_path):
    def matched(names, rows=None):
        for name in names:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).touch()
        notices = Notices()
        table = Table(tmp_path / "labels.csv", tuple(rows)) if rows else None
        pairs = match_files(find_files([tmp_path], notices), table, notices)
        notices.stop_on_faults()
        found = {path.relative_to(tmp_path).as_posix(): (r.slide_id, r.label) for path, r in pairs}
        return found, notices

    return matched


def test_case_and_accents_match_but_leading_zeros_do_not(match):
    found, notices = match(
        ["test_001.tif", "e\u0301.svs", "007.svs"],
        [Row("Test_001", "x"), Row("é", "y"), Row("7", "z")],
    )
    assert [label for _, label in found.values()] == ["", "x", "y"]
    assert messages(notices) == [
        "Rows without a file (1): 7.",
        "Files without a row in the table (1): 007.svs.",
    ]


def test_two_files_with_one_id_need_a_path_column(match):
    names = ["one/a.svs", "two/a.svs"]
    with pytest.raises(PgcidlError, match=r"one.a\.svs and .*two.a\.svs"):
        match(names, [Row("a", "x")])
    found, _ = match(names, [Row("a1", "x", path="one/a.svs"), Row("a2", "y", path=r"two\a.svs")])
    assert found == {"one/a.svs": ("a1", "x"), "two/a.svs": ("a2", "y")}


def test_a_table_that_matches_nothing_shows_both_kinds_of_name(match):
    with pytest.raises(PgcidlError, match=r"lists b, while the files have names like a\.svs"):
        match(["a.svs"], [Row("b", "x")])


def test_two_files_with_one_id_are_refused_without_a_table_too(match):
    with pytest.raises(PgcidlError, match="Two files have the id"):
        match(["a.svs", "A.tif"])


def test_two_rows_for_one_file_are_refused(match):
    with pytest.raises(PgcidlError, match=r"Lines 2 and 3 of labels\.csv both mean"):
        match(["a.svs"], [Row("a", "x", line=2), Row("b", "y", path="a.svs", line=3)])


def test_a_path_from_the_tables_folder_wins_over_one_that_only_ends_so(match):
    found, _ = match(["a.svs", "old/a.svs"], [Row("new", "x", path="a.svs")])
    assert found == {"a.svs": ("new", "x"), "old/a.svs": ("a", "")}
