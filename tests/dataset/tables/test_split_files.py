import csv
import json
from collections import Counter

import pytest
from support import read_rows, shared_file

from pgcidl import PgcidlError
from pgcidl._console import Warnings
from pgcidl.dataset.tables.rows import Row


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
    rows = read_rows(*tables, warnings=(warnings := Warnings()))
    assert {row.slide_id: row.split for row in rows} == wanted
    assert all(row.label and row.patient_id for row in rows)
    assert f"in no split are left out ({500 - len(wanted)})" in warnings[0]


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
