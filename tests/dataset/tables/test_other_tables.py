import contextlib
import csv
import json
from collections import Counter

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import read_rows, shared_file

from pgcidl import PgcidlError
from pgcidl._console import Warnings
from pgcidl.dataset.tables import workbook
from pgcidl.dataset.tables.rows import Row


@pytest.fixture
def file(tmp_path):
    def write(name, text=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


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
        [None, 1.1, " None ", 12, "0,5"],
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
        Row("1.10", "None", "12", mpp=0.5),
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
    monkeypatch.setattr(workbook, limit, 3)
    with pytest.raises(PgcidlError, match="over the limit"):
        read_rows(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    ("name", "message"), [("a.xlsx", "not a workbook"), ("a.xls", r"as \.xlsx")]
)
def test_other_spreadsheets_get_the_remedy(file, name, message):
    with pytest.raises(PgcidlError, match=message):
        read_rows(file(name, "junk"))


def test_a_column_is_chosen_where_two_could_be_meant_or_none_is_known(file):
    path = file("reference.csv", "image,type,class,center\na.tif,tumor,micro,0\n")
    with pytest.raises(PgcidlError, match="Choose with --label-column"):
        read_rows(path)
    assert read_rows(path, label_column="Type") == [Row("a", "tumor", site="0")]
    with pytest.raises(PgcidlError, match="has no grade column, only 'image', 'type'"):
        read_rows(path, label_column="grade")
    path = file("own.csv", "Scan;Dx;MRN\na;x;1\n")
    with pytest.raises(PgcidlError, match=r"begins 'Scan', 'Dx', 'MRN'.*--slide-column"):
        read_rows(path)
    columns = {"slide_column": "Scan", "label_column": "Dx", "patient_column": "MRN"}
    assert read_rows(path, **columns) == [Row("a", "x", "1")]


def test_stamps_tables_and_folds_are_joined_by_patient(file):
    folds = [{"train_patients": [a], "test_patients": [b]} for a, b in (("2", "01"), ("01", "2"))]
    tables = (
        file("clini.csv", "PATIENT,isMSIH\n01,MSIH\n2,nonMSIH\n3,MSIH\n"),
        file("slide.csv", "PATIENT,FILENAME\n01,a.h5\n01,b.h5\n2,c.h5\n"),
        file("splits.json", json.dumps({"splits": folds})),
    )
    assert read_rows(*tables, label_column="isMSIH") == [
        Row("a", "MSIH", "01", fold="0"),
        Row("b", "MSIH", "01", fold="0"),
        Row("c", "nonMSIH", "2", fold="1"),
    ]
    with pytest.raises(PgcidlError, match="no slide_id column"):
        read_rows(tables[0], label_column="isMSIH")


def test_all_faults_of_the_tables_are_listed_at_once(file):
    first = file("a.csv", "slide_id,label,split\na,x,holdout\nb,x,\nb,y,\nc,x,\n")
    second = file("b.csv", "slide_id,label\nc,y\n")
    with pytest.raises(
        PgcidlError, match=r"(?s)'holdout'.*b is on lines 3 and 4.*gives c the label"
    ):
        read_rows(first, second)


@pytest.mark.parametrize(
    "text",
    [
        ",train,train_label,test,test_label\n0,a,0,b,1.0\n",
        "Fold 0\n\ntest;test_label;train;train_label;note\nb;1,0;a;0;seen\n",
    ],
)
def test_a_split_file_as_people_save_it(file, text):
    assert read_rows(file("a.csv", text)) == [
        Row("a", "0", split="train"),
        Row("b", "1", split="test"),
    ]


def test_a_title_above_a_table_without_a_header_is_no_slide(file):
    assert read_rows(file("a.csv", "Test set,\na,Tumor\n")) == [Row("a", "Tumor")]


def test_a_slide_in_two_splits_is_refused(file):
    with pytest.raises(PgcidlError, match="a is on lines 2 and 3"):
        read_rows(file("splits.csv", ",train,val,test\n0,a,b,c\n1,d,,a\n"), need_labels=False)


def test_class_folders_stand_in_for_a_table(file, tmp_path):
    for name in ("train/normal/1.svs", "train/tumour/p1/1.svs", "Test/tumour/b.svs"):
        file(name)
    assert [(row.slide_id, row.label, row.split) for row in read_rows(tmp_path)] == [
        ("b", "tumour", "test"),
        ("train-normal-1", "normal", "train"),
        ("train-tumour-p1-1", "tumour", "train"),
    ]


@pytest.mark.parametrize("name", ["splits_0.csv", "splits_0_bool.csv"])
def test_clams_real_table_with_either_form_of_its_splits(name):
    with shared_file("tables/splits_0.csv").open() as file:
        lists = list(csv.DictReader(file))
    wanted = {
        row[split]: split for row in lists for split in ("train", "val", "test") if row[split]
    }
    tables = (shared_file(f"tables/{n}") for n in ("tumor_vs_normal_dummy_clean.csv", name))
    rows = read_rows(*tables, warnings=(warnings := Warnings()))
    assert {row.slide_id: row.split for row in rows} == wanted
    assert all(row.label and row.patient_id for row in rows)
    assert f"in no split are left out ({500 - len(wanted)})" in warnings[0]


def test_the_real_tables_of_dhmc_camelyon16_and_transmil():
    dhmc = read_rows(shared_file("tables/DHMC_MetaData_Release_1.0.csv"))
    assert (len(dhmc), dhmc[0]) == (143, Row("DHMC_0001", "solid", mpp=0.5028))
    camelyon = read_rows(shared_file("tables/GT.csv"))
    assert (len(camelyon), camelyon[0]) == (130, Row("Test_001", "Tumor"))
    transmil = read_rows(shared_file("tables/transmil_fold0.csv"))
    assert Counter(row.split for row in transmil)["train"] == 216
    for row in transmil:
        kind = row.slide_id.partition("_")[0]
        assert row.label in {"normal": ["0"], "tumor": ["1"], "test": ["0", "1"]}[kind]
        assert (kind == "test") == (row.split == "test")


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
