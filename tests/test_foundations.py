from pathlib import PurePosixPath, PureWindowsPath
from urllib.parse import unquote

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import rows_of

from pgcidl import PgcidlError, _console
from pgcidl._atomic import atomic_path
from pgcidl._names import safe_name
from pgcidl._records import read_record, write_json
from pgcidl._spreadsheet import read_csv, write_csv


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing_else(tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("old")
    with pytest.raises(OSError, match="full"), atomic_path(path) as partial:
        partial.write_text("half")
        raise OSError("disk full")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("a.txt", "old")]


@given(st.text("./\\:% aé", min_size=1))
@example("..")
def test_any_id_is_one_path_component_from_which_it_can_be_read_back(slide_id):
    name = safe_name(slide_id)
    assert PurePosixPath(name).name == PureWindowsPath(name).name == name != ".."
    assert unquote(name) == slide_id


@given(text=st.text("=+-@'\"\t\r\n,1a "))
@example(text="a\r=1+1")
def test_any_text_reads_back_and_is_never_a_formula(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "text.csv"
    write_csv(path, ["text", "number"], [[text, -0.5]])
    assert read_csv(path) == [{"text": text.replace("\r", "\n"), "number": "-0.5"}]
    stored = rows_of(path)[0]["text"]
    assert not stored.startswith(tuple("=+-@\t\r\n")) or not stored[1:].strip("1")


def test_a_newer_or_damaged_record_is_refused(tmp_path):
    path = tmp_path / "a.json"
    write_json(path, {}, 2)
    with pytest.raises(PgcidlError, match="Upgrade pgcidl"):
        read_record(path, dict, 1)
    path.write_text("{")
    with pytest.raises(PgcidlError, match="damaged"):
        read_record(path, dict, 1)


def test_progress_in_a_log_file_states_the_time_remaining(monkeypatch):
    lines, clock = [], iter([0, 1, 60])
    monkeypatch.setattr(_console.log, "info", lines.append)
    monkeypatch.setattr(_console, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    with _console.progress("Encoding", 8) as advance:
        advance(1)
        advance(1)
    assert lines == ["Encoding: 25%, 0:03:00 remaining"]
