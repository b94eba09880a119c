"""CSV files and workbooks."""

import contextlib
import csv
import datetime
import io

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import read_rows

from pgcidl import PgcidlError
from pgcidl._names import is_empty_mark
from pgcidl.dataset.tables import lines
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
    assert read(text.getvalue()) == [Row("a", "" if is_empty_mark(label) else label.strip())]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_row_longer_than_the_parsers_limit_for_a_cell_is_read(read, delimiter):
    names = ["Slide ID", *(f"gene {n}" for n in range(9000)), "label"]
    values = ["a", *["0,123456789012345" if delimiter == ";" else "0.1;23456789012345"] * 9000, "x"]
    assert read("\n".join(map(delimiter.join, (["A title"], names, values)))) == [Row("a", "x")]


def save_book(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def test_a_workbook_reads_as_excel_shows_it(tmp_path):
    rows = [
        ["Cohort 2"],
        [],
        [None, "Slide ID", "Class", "PATIENT", "mpp"],
        [None, 7, 0, "p1", 0.2527, "a note"],
        [None, 7, 1.0, None, None],
        [],
        [None, 1.1, " none ", 12, "0,5"],
        [None, "12E3", True, 12],
    ]
    book = save_book(path := tmp_path / "a.xlsx", notes=[["Read me"]], labels=rows)
    sheet = book["labels"]
    sheet["B4"].number_format = "000"
    sheet["B7"].number_format = sheet["E4"].number_format = "0.00"
    sheet.merge_cells("D4:D5")
    book.save(path)
    assert read_rows(path) == [
        Row("007", "0", "p1", mpp=0.2527),
        Row("7", "1", "p1"),
        Row("1.10", "none", "12", mpp=0.5),
        Row("12E3", "TRUE", "12"),
    ]


def test_two_sheets_that_could_be_the_table_are_not_guessed_between(tmp_path):
    header = ["slide_id", "label"]
    book = save_book(
        path := tmp_path / "a.xlsx", old=[header, ["a", "x"]], new=[header, ["a", "y"]]
    )
    with pytest.raises(PgcidlError, match="'old' and 'new' could each be the table"):
        read_rows(path)
    book["old"].sheet_state = "hidden"
    book.save(path)
    assert read_rows(path) == [Row("a", "y")]


@pytest.mark.parametrize("limit", ["MAX_CELLS", "MAX_XML_BYTES"])
def test_a_workbook_past_a_limit_is_refused(tmp_path, monkeypatch, limit):
    save_book(tmp_path / "a.xlsx", labels=[["slide_id", "label"], ["a", "x"]])
    monkeypatch.setattr(lines, limit, 3)
    with pytest.raises(PgcidlError, match="over the limit"):
        read_rows(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    ("name", "message"), [("a.xlsx", "not a workbook"), ("a.xls", r"as \.xlsx")]
)
def test_other_spreadsheets_get_the_remedy(file, name, message):
    with pytest.raises(PgcidlError, match=message):
        read_rows(file(name, "junk"))


WORDS = st.sampled_from(
    [
        *("slide_id", "label", "PATIENT", "path", "mpp", "fold", "split", "train", "val", "test"),
        *("train_label", "True", "False", "Tumor", "a", "", "=1+1", "../x", 0, 1.5, 1e300, None),
    ]
)


@given(st.lists(st.lists(WORDS, max_size=4), max_size=5), st.booleans(), st.booleans())
def test_any_grid_gives_rows_or_a_clear_error(tmp_path_factory, grid, as_book, need_labels):
    path = tmp_path_factory.mktemp("grid") / ("a.xlsx" if as_book else "a.csv")
    if as_book:
        save_book(path, labels=grid)
    else:
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(grid)
    with contextlib.suppress(PgcidlError):
        assert all(row.slide_id for row in read_rows(path, need_labels=need_labels))


def test_a_date_has_no_time_and_a_copy_of_the_sheet_does_no_harm(tmp_path):
    rows = [["slide_id", "label"], [datetime.date(2021, 3, 4), "x"]]
    save_book(tmp_path / "a.xlsx", labels=rows, copy=rows)
    assert read_rows(tmp_path / "a.xlsx") == [Row("2021-03-04", "x")]
