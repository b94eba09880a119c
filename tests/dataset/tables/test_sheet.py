"""Tables, split files and class folders."""

import csv
import json
import tracemalloc
from collections import Counter

import pytest
from support import read_rows, shared_file

from pgcidl import PgcidlError
from pgcidl._notices import Notices
from pgcidl.dataset.tables import lines, sheet
from pgcidl.dataset.tables.columns import ColumnSpec
from pgcidl.dataset.tables.rows import Row
from pgcidl.dataset.tables.sheet import sheet_of_folders
from pgcidl.dataset.tables.table import make_table

CLEAN = "slide_id,label,patient_id,mpp\na,normal,p1,0.5\nb,tumour,p2,\n"
ROWS = [Row("a", "normal", "p1", mpp=0.5), Row("b", "tumour", "p2")]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace("0.5", "0,5"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("\nb", "\n\n,,,\nb"),
        CLEAN.replace("p2,", "p2"),
        CLEAN.replace("normal", ' "normal" '),
        CLEAN.replace("a,", "a.SVS,").replace("b,", "b.ome.tif,"),
        "Cohort 2, spring\n\n" + CLEAN,
        CLEAN + CLEAN,
        CLEAN.replace("p2,", "p2,NA").replace("0.5", "０．５"),
        CLEAN.replace("mpp\n", "mpp\n,,,µm/px\n"),
        CLEAN.replace("slide_id,label,patient_id,mpp", "File Name,Class,CASE_ID,Microns Per Pixel"),
        'note,mpp,label,Slide ID,patient\n"two\nlines",0.5,normal,a,p1\n,,tumour,b,p2\n',
    ],
)
def test_a_table_as_people_save_it_reads_as_the_clean_one(read, text):
    assert read(text) == ROWS


def test_a_title_above_a_table_without_a_header_is_no_slide(file):
    assert read_rows(file("a.csv", "Test set,\na,Tumor\n")) == [Row("a", "Tumor")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no slide_id column"),
        ("slide_id,label\na,carcinoma, invasive\n", "line 2, has more cells"),
        ("slide_id,label,\na,carcinoma, invasive,\n", "line 2, has more cells"),
    ],
)
def test_a_table_of_doubtful_shape_is_refused(read, content, message):
    with pytest.raises(PgcidlError, match=message):
        read(content)


def test_a_table_past_the_size_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(lines, "MAX_BYTES", 10)
    with pytest.raises(PgcidlError, match="over the limit"):
        read(CLEAN)


def test_a_real_table_of_another_tool():
    path = shared_file("tables/tumor_vs_normal_dummy_clean.csv")
    wanted = [tuple(line.split(",")) for line in path.read_text().splitlines()[1:]]
    rows = read_rows(path)
    assert [(row.patient_id, row.slide_id, row.label) for row in rows] == wanted


def test_the_real_tables_of_dhmc_and_camelyon16():
    dhmc = read_rows(shared_file("tables/DHMC_MetaData_Release_1.0.csv"))
    assert (len(dhmc), dhmc[0]) == (143, Row("DHMC_0001", "solid", mpp=0.5028))
    camelyon = read_rows(shared_file("tables/GT.csv"))
    assert (len(camelyon), camelyon[0]) == (130, Row("Test_001", "Tumor"))


def test_without_a_slide_column_the_id_is_the_name_in_the_path(read):
    rows = read("path,label\none/a.svs,x\nC:\\two\\b.svs,y\n")
    assert [row.slide_id for row in rows] == ["a", "b"]


def test_a_sheet_is_text_under_our_names_and_indexed_by_line(file):
    cells = sheet.read_sheet(file("a.csv", "Title\nClass,note,Slide\nNA,n,007\n\n1\n"), {}).cells
    assert cells.to_dict("index") == {
        3: {"slide_id": "007", "label": "NA"},
        5: {"slide_id": "", "label": "1"},
    }


def test_short_rows_below_a_wide_header_are_not_padded_to_its_width(file):
    path = file("a.csv", "slide_id," + "x," * 2000 + "label\n" + "a\n" * 2000)
    tracemalloc.start()
    try:
        sheet.read_sheet(path, {})
        assert tracemalloc.get_traced_memory()[1] < 8_000_000  # the full grid takes 32 MB
    finally:
        tracemalloc.stop()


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


def test_a_slide_in_two_splits_is_refused(file):
    with pytest.raises(PgcidlError, match="a is on lines 2 and 3"):
        read_rows(file("splits.csv", ",train,val,test\n0,a,b,c\n1,d,,a\n"), need_labels=False)


@pytest.mark.parametrize("name", ["splits_0.csv", "splits_0_bool.csv"])
def test_clams_real_table_with_either_form_of_its_splits(name):
    with shared_file("tables/splits_0.csv").open() as file:
        lists = list(csv.DictReader(file))
    wanted = {
        row[split]: split for row in lists for split in ("train", "val", "test") if row[split]
    }
    tables = (shared_file(f"tables/{n}") for n in ("tumor_vs_normal_dummy_clean.csv", name))
    rows = read_rows(*tables, notices=(notices := Notices()))
    assert {row.slide_id: row.split for row in rows} == wanted
    assert all(row.label and row.patient_id for row in rows)
    assert f"in no split are left out ({500 - len(wanted)})" in str(notices[0])


def test_the_real_fold_of_transmil():
    transmil = read_rows(shared_file("tables/transmil_fold0.csv"))
    assert Counter(row.split for row in transmil)["train"] == 216
    for row in transmil:
        kind = row.slide_id.partition("_")[0]
        assert row.label in {"normal": ["0"], "tumor": ["1"], "test": ["0", "1"]}[kind]
        assert (kind == "test") == (row.split == "test")


@pytest.mark.parametrize(
    ("text", "splits"),
    [
        ("train,test\na,b\nc\n", [("a", "train"), ("b", "test"), ("c", "train")]),
        (",train,test\na,0,1\nb,1,0\n", [("a", "test"), ("b", "train")]),
        ("train,test\n0,1\n", [("0", "train"), ("1", "test")]),
    ],
)
def test_lists_and_marks_are_told_apart_and_give_no_labels(file, text, splits):
    path = file("splits.csv", text)
    assert [(row.slide_id, row.split) for row in read_rows(path, need_labels=False)] == splits
    with pytest.raises(PgcidlError, match="has no label column"):
        read_rows(path)


def test_class_folders_stand_in_for_a_table(file, tmp_path):
    for name in ("train/normal/1.svs", "train/tumour/p1/1.svs", "Test/tumour/b.svs"):
        file(name)
    assert [(row.slide_id, row.label, row.split) for row in read_rows(tmp_path)] == [
        ("b", "tumour", "test"),
        ("train-normal-1", "normal", "train"),
        ("train-tumour-p1-1", "tumour", "train"),
    ]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["one/a.svs"], "There are no labels"),
        (["one/tumour/a.svs", "two/tumour/b.svs"], "such as tumour, could each be the classes"),
    ],
)
def test_folders_that_do_not_show_the_classes_are_refused(file, tmp_path, names, message):
    files = [file(name) for name in names]
    with pytest.raises(PgcidlError, match=message):
        sheet_of_folders(sorted(tmp_path.iterdir()), files)


def test_several_roots_are_the_classes_even_if_file_names_are_not_unicode(file):
    roots = [file(f"{name}/note").parent for name in ("normal", "tumour")]
    sheet = sheet_of_folders(roots, [roots[0] / "\udce8.svs", roots[1] / "\udce9.svs"])
    rows = make_table([sheet], ColumnSpec(), Notices(), need_labels=True).rows
    assert [(row.slide_id, row.label) for row in rows] == [
        ("\udce8", "normal"),
        ("\udce9", "tumour"),
    ]
