import contextlib
import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgcidl import PgcidlError
from pgcidl.dataset.tables.rows import Row


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('slide_id,label\na,"x\nb,y\n', "quote"),
        ('slide_id,label,note\na,x,"big\nb,y,\n', "quote"),
        ("slide_id,label\na,é\n".encode("cp1252"), "Save it as CSV UTF-8"),
        ("slide_id,label\na,x\n".encode("utf-16"), "Save it as CSV UTF-8"),
    ],
)
def test_text_that_is_not_valid_csv_is_refused(read, content, message):
    with pytest.raises(PgcidlError, match=message):
        read(content)


@given(st.text(',;\t"\n\r ab0.\x00', max_size=60))
def test_any_text_gives_usable_rows_or_a_clear_error(read, body):
    with contextlib.suppress(PgcidlError):
        assert all(row.slide_id for row in read("slide_id,label,mpp,fold\n" + body))


def test_line_numbers_count_empty_lines_and_those_inside_a_cell(read):
    start = 'Title\n\nslide_id,label,note\na,x,"two\nlines"\n\n'
    assert [row.line for row in read(start + "b,y\n")] == [5, 7]
    with pytest.raises(PgcidlError, match="line 6, is not valid CSV"):
        read(start.removesuffix("\n") + 'b,y,"open\nc,y\n')


def test_an_unclosed_quote_is_not_closed_by_a_later_one(read):
    with pytest.raises(PgcidlError, match="line 2, is not valid CSV"):
        read('slide_id,label,note\na,x,"big\nb,y,\nc,y,"small"\n')


@given(st.text(',;\t"a0.é', min_size=1, max_size=8), st.sampled_from(",;\t"))
def test_a_label_survives_any_delimiter_and_quoting(read, label, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("slide_id", "label"), ("a", label)])
    assert read(text.getvalue()) == [Row("a", label.strip())]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_row_longer_than_the_parsers_limit_for_a_cell_is_read(read, delimiter):
    names = ["Slide ID", *(f"gene {n}" for n in range(9000)), "label"]
    values = ["a", *["0,123456789012345" if delimiter == ";" else "0.1;23456789012345"] * 9000, "x"]
    assert read("\n".join(map(delimiter.join, (["A title"], names, values)))) == [Row("a", "x")]
