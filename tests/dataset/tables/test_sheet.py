import tracemalloc

import pytest
from support import read_rows, shared_file

from pgcidl import PgcidlError
from pgcidl.dataset.tables import sheet
from pgcidl.dataset.tables.rows import Row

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
    monkeypatch.setattr(sheet, "MAX_BYTES", 10)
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
