"""Official splits in the names of tables and folders, in numbered columns, and in `--splits`."""

import pytest
from support import read_rows

from pgcidl import PgcidlError
from pgcidl._notices import Notices

FOLDS = "case_id,slide_id,label,fold_0,fold_1,fold_10\np,a,x,train,test,train\nq,b,y,test,train,\n"


def splits(rows):
    return [row.split for row in rows]


@pytest.mark.parametrize(
    "names",
    [
        ("train.csv", "val.csv", "test.csv"),
        ("BRCA_Training_v2.csv", "BRCA-validation.csv", "BRCA testing set.csv"),
        ("trainset.csv", "dev.csv", "held-out.csv"),
        ("labelsTrain.csv", "labelsValid.csv", "labelsTest1.csv"),
        ("train/labels.csv", "val/labels.csv", "test/labels.csv"),
    ],
)
def test_the_tables_names_give_the_split(file, names):
    tables = [file(name, f"slide_id,label\ns{n},x\n") for n, name in enumerate(names)]
    patients = file("patients.csv", "slide_id,patient\ns0,p\ns1,q\ns2,r\ns3,s\n")
    rows = read_rows(*tables, patients, notices=(notices := Notices()))
    assert splits(rows) == ["train", "val", "test"]
    assert [notice.code for notice in notices] == ["named_split", "no_split"]


@pytest.mark.parametrize("text", ["slide_id,label\nb,y\n", "slide_id\nb\n"])
def test_beside_a_test_table_the_others_train(file, text):
    tables = file("labels.csv", "slide_id,label\na,x\nb,y\n"), file("test.csv", text)
    assert splits(read_rows(*tables)) == ["train", "test"]


@pytest.mark.parametrize("name", ["her2_test.csv", "latest.csv", "train_test.csv", "testis.csv"])
def test_a_name_that_only_resembles_a_split_gives_none(file, name):
    tables = file("slides.csv", "slide_id,patient\na,p\nb,q\n"), file(name, "patient,label\np,x\n")
    assert splits(read_rows(*tables)) == ["", ""]


def test_a_slide_in_the_training_and_the_test_table_is_refused(file):
    tables = [file(f"{side}.csv", "slide_id,label\na,x\n") for side in ("train", "test")]
    with pytest.raises(PgcidlError, match="the split 'test', and another table 'train'"):
        read_rows(*tables)


@pytest.mark.parametrize(
    "folders",
    [("Training Set/x", "testset/y"), ("TCGA_train/x", "CPTAC_test/y"), ("train_x", "y_test")],
)
def test_the_folders_names_give_the_split(study, file, folders):
    slides = [f"{folders[0]}/a", f"{folders[1]}/b"]
    table = file("a.csv", "slide_id,label\na,x\nb,y\n")
    for labels in (None, table):
        rows = study(slides, labels)
        assert [(row.label, row.split) for row in rows] == [("x", "train"), ("y", "test")]
    assert splits(study(slides, table, folds=2)) == ["", ""]


def test_class_folders_may_have_test_in_their_names(study):
    rows = study(["test_negative/a", "test_positive/b"], None)
    assert [(row.label, row.split) for row in rows] == [
        ("test_negative", ""),
        ("test_positive", ""),
    ]


def test_numbered_columns_are_all_the_folds(study, file):
    table = file("k=all.csv", FOLDS + "r,c,x,,,test\n")
    wanted = [
        {"0": "train", "1": "test", "10": "train"},
        {"0": "test", "1": "train"},
        {"10": "test"},
    ]
    for labels, options in ((table, {}), (table, {"splits": table}), (None, {"splits": table})):
        assert [dict(row.sides) for row in study("abc", labels, **options)] == wanted
    table.write_text(FOLDS)
    assert splits(study("abc", table, split_column="fold_1")) == ["test", "train"]


def test_where_a_fold_has_no_test_its_val_is_tested(study, file):
    table = file("a.csv", "slide_id,label,patient\na,x,p\nb,y,q\nc,y,r\n")
    file("folds/splits_0.csv", ",train,val\n0,p,q\n1,r,NA\n")
    folder = file("folds/splits_1.csv", ",train,val,test\n0,p,q,r\n").parent
    rows = study("abc", table, splits=folder, notices=(notices := Notices()))
    assert [dict(row.sides) for row in rows[1:]] == [
        {"0": "test", "1": "val"},
        {"0": "train", "1": "test"},
    ]
    assert [notice.code for notice in notices] == ["val_is_test"]
    file("folds/splits_1.csv", ",train,val,test\n0,p,q,misspelt\n")
    with pytest.raises(PgcidlError, match=r"splits_1\.csv has no test slide"):
        study("abc", table, splits=folder)


@pytest.mark.parametrize("pattern", ["k={fold}/{side}.csv", "{side}_{fold}.csv"])
def test_a_folds_sides_may_each_be_a_table(study, file, tmp_path, pattern):
    for fold, side, slide in (
        (3, "train", "a"),
        (3, "test", "b"),
        (4, "train", "b"),
        (4, "test", "a"),
    ):
        file("folds/" + pattern.format(fold=fold, side=side), f"slide_id,label\n{slide},{slide}\n")
    rows = study("ab", None, splits=tmp_path / "folds")
    assert dict(rows[0].sides) == {"3": "train", "4": "test"}
    assert [row.label for row in rows] == ["a", "b"]
