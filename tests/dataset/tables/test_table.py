import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import read_rows, shared_file

from pgcidl import PgcidlError
from pgcidl._console import Warnings
from pgcidl.dataset.tables import sheet
from pgcidl.dataset.tables.rows import Row

CLEAN = "slide_id,label,patient_id,mpp\na,normal,p1,0.5\nb,tumour,p2,\n"
ROWS = [Row("a", "normal", "p1", mpp=0.5), Row("b", "tumour", "p2")]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "labels.csv"

    def rows(content, warnings=None):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_rows(path, warnings=warnings)

    return rows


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


def test_ids_and_labels_are_kept_as_typed(read):
    pairs = [("007", "0"), ("7", "1"), ("1.10", "None"), ("12E3", "NA"), ("TCGA-1.ab.c", "é")]
    text = "slide_id,label\n" + "\n".join(map(",".join, pairs))
    assert [(row.slide_id, row.label) for row in read(text)] == pairs


def test_spellings_of_one_label_are_merged_and_announced(read):
    warnings = Warnings()
    rows = read("slide_id,label\na,Tumor\nb,tumor\nc,tumor \nd,ｔｕｍｏｒ\n", warnings)
    assert [row.label for row in rows] == ["tumor"] * 4
    assert "'tumor' = 'Tumor'" in warnings[0]


def test_splits_and_folds_as_spreadsheets_write_them(read):
    rows = read("slide_id,label,split,fold\na,x,Training,2.0\nb,x,VALID,Fold 03\nc,x,test,\n")
    assert [(row.split, row.fold) for row in rows] == [("train", "2"), ("val", "3"), ("test", "")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no slide_id column"),
        ("slide_id,label\n", "no rows"),
        ("slide_id,grade\na,1\n", "has no label column, only 'slide_id', 'grade'"),
        ("slide_id,class,type\na,1,2\n", "'class' and 'type' could each be the label column"),
        ("slide_id,label\na,x\na,y\n", "lines 2 and 3 with different values"),
        ("slide_id,label\na,x\x00\n", "line 2: a cell holds an invisible"),
        ("slide_id,label\n,x\n", "line 2: the slide_id is empty"),
        ("slide_id,label\na,carcinoma, invasive\n", "line 2, has more cells"),
        ("slide_id,label,\na,carcinoma, invasive,\n", "line 2, has more cells"),
        ('slide_id,label\na,"x\nb,y\n', "quote"),
        ('slide_id,label,note\na,x,"big\nb,y,\n', "quote"),
        ("slide_id,label,split\na,x,holdout\n", "Use train, val or test"),
        ("slide_id,label,mpp\na,x,40\n", "the mpp is '40'"),
        ("slide_id,label,mpp\na,x,inf\n", "the mpp is 'inf'"),
        ("slide_id,label,fold\na,x,1.5\n", "the fold is '1.5'"),
        ("slide_id,label\na,é\n".encode("cp1252"), "Save it as CSV UTF-8"),
        (CLEAN.encode("utf-16"), "Save it as CSV UTF-8"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(read, content, message):
    with pytest.raises(PgcidlError, match=message):
        read(content)


def test_a_table_past_the_size_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(sheet, "MAX_BYTES", 10)
    with pytest.raises(PgcidlError, match="over the limit"):
        read(CLEAN)


@given(st.text(',;\t"\n\r ab0.\x00', max_size=60))
def test_any_text_gives_usable_rows_or_a_clear_error(read, body):
    with contextlib.suppress(PgcidlError):
        assert all(row.slide_id for row in read("slide_id,label,mpp,fold\n" + body))


def test_a_real_table_of_another_tool():
    path = shared_file("tables/tumor_vs_normal_dummy_clean.csv")
    wanted = [tuple(line.split(",")) for line in path.read_text().splitlines()[1:]]
    rows = read_rows(path)
    assert [(row.patient_id, row.slide_id, row.label) for row in rows] == wanted
