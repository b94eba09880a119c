import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import rows_of

from pgcidl import PgcidlError
from pgcidl._csv import read_csv, write_csv


@given(text=st.text("=+-@'\"\t\r\n,1a "))
@example(text="a\r=1+1")
def test_any_text_reads_back_and_is_never_a_formula(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "text.csv"
    write_csv(path, ["text", "number"], [[text, -0.5]])
    assert read_csv(path) == [{"text": text.replace("\r", "\n"), "number": "-0.5"}]
    stored = rows_of(path)[0]["text"]
    assert not stored.startswith(tuple("=+-@\t\r\n")) or not stored[1:].strip("1")


@pytest.mark.parametrize("rows", ["a,low, grade\nb,high\n", "b,high\na,low, grade\n"])
def test_a_row_with_too_many_cells_is_refused_wherever_it_is(tmp_path, rows):
    (path := tmp_path / "edited.csv").write_text(f"slide_id,label\n{rows}")
    with pytest.raises(
        PgcidlError, match=r"edited\.csv is not as pgcidl wrote it.*Expected 2 fields"
    ):
        read_csv(path)
