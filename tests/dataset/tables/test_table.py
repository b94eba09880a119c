import pytest
from support import read_rows

from pgcidl import PgcidlError
from pgcidl._notices import Notices
from pgcidl.dataset.tables.columns import ColumnSpec
from pgcidl.dataset.tables.rows import Row
from pgcidl.dataset.tables.sheet import read_sheet
from pgcidl.dataset.tables.table import Table, make_table


def test_spellings_of_one_label_are_merged_and_announced(read):
    notices = Notices()
    rows = read("slide_id,label\na,Tumor\nb,tumor\nc,tumor \nd,ｔｕｍｏｒ\n", notices)
    assert [row.label for row in rows] == ["tumor"] * 4
    assert "'tumor' = 'Tumor'" in str(notices[0])


def test_all_faults_of_the_tables_are_listed_at_once(file):
    first = file("a.csv", "slide_id,label,split\na,x,holdout\nb,x,\nb,y,\nc,x,\n")
    second = file("b.csv", "slide_id,label\nc,y\n")
    with pytest.raises(
        PgcidlError, match=r"(?s)'holdout'.*b is on lines 3 and 4.*gives c the label"
    ):
        read_rows(first, second)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("slide_id,label\n", "no rows"),
        ("slide_id,grade\na,1\n", "has no label column, only 'slide_id', 'grade'"),
        ("slide_id,label\na,x\na,y\n", "lines 2 and 3 with different values"),
    ],
)
def test_a_table_that_lacks_or_contradicts_something_is_refused(read, content, message):
    with pytest.raises(PgcidlError, match=message):
        read(content)


def test_tables_fill_each_others_gaps_in_order_and_are_left_unchanged(file):
    first = file("a.csv", "slide_id,label,mpp\nz,x,\nb,,0.5\n")
    second = file("sub/b.csv", "slide_id,label,path\na,y,\nB,y,b.svs\n")
    sheets = [read_sheet(path, {}) for path in (first, second)]
    table = make_table(sheets, ColumnSpec(), Notices(), need_labels=True)
    assert table == Table(
        second,
        (Row("z", "x"), Row("b", "y", "", "", "b.svs", 0.5), Row("a", "y")),
        frozenset({"slide_id", "label", "mpp", "path"}),
    )
    assert all(sheet.cells.equals(read_sheet(sheet.path, {}).cells) for sheet in sheets)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("slide_id,mpp\na,0.25\n", r"b\.csv gives a the mpp 0\.25, and another table 0\.5\."),
        ("patient,label\nP1,y\n", r"b\.csv gives a the label 'y', and another table 'x'\."),
        ("patient,label\np2,x\n", r"No patient of b\.csv has a slide"),
    ],
)
def test_a_second_table_that_does_not_fit_the_first_is_refused(file, text, message):
    with pytest.raises(PgcidlError, match=message):
        read_rows(file("a.csv", "slide_id,label,patient,mpp\na,x,p1,0.5\n"), file("b.csv", text))


def test_repeated_rows_and_a_patient_called_unknown_are_announced(read):
    rows = read("slide_id,label,patient\na,x,unknown\nA,x,unknown\n", notices := Notices())
    assert rows == [Row("a", "x", "unknown")]
    assert "'unknown' is taken as one patient" in str(notices[0])
    assert str(notices[1]) == "Repeated rows count once (1): A."


def test_part_filled_rows_of_one_record_are_joined(file):
    text = (
        "record_id,redcap_repeat_instrument,redcap_repeat_instance,label,site,slide_id\n"
        "1,,,x,,\n1,visit,1,,north,\n1,scan,1,,,a\n1,scan,2,,,b\n2,,,y,,c\n2,visit,1,,south,c\n"
        "3,,,y,,\n"
    )
    rows = read_rows(file("a.csv", text), patient_column="record_id")
    assert rows == [
        Row("a", "x", "1", "north"),
        Row("b", "x", "1", "north"),
        Row("c", "y", "2", "south"),
    ]
    with pytest.raises(
        PgcidlError, match="lines 3 and 9 with different values of site: 'north' and"
    ):
        read_rows(file("a.csv", text + "1,visit,2,,east,\n"), patient_column="record_id")
    with pytest.raises(PgcidlError, match="gives c the label 'x', and the slide's own row 'y'"):
        read_rows(file("a.csv", text + "2,,,x,,\n"), patient_column="record_id")


@pytest.mark.parametrize("name", ["x" * 256, "é" * 128, "%" * 86])
def test_a_targets_name_that_cannot_name_a_folder_is_refused(file, name):
    path = file("a.csv", f"slide_id,{'b' * 255},label,{name}\na,1,2,3\n")
    with pytest.raises(PgcidlError, match="255 bytes"):
        read_rows(path, label_column=["label", name])
    assert read_rows(path, label_column=name)[0].label == "3"
    assert read_rows(path, label_column=["label", "b" * 255])[0].cell("b" * 255) == "1"


def test_a_table_knows_its_columns_even_if_their_cells_are_empty(file):
    path = file("a.csv", "slide_id,label,agegroup,note\na,x,,n\n")
    spec = ColumnSpec({"site": "agegroup"})
    table = make_table([read_sheet(path, spec.chosen)], spec, Notices(), need_labels=True)
    assert table.columns == {"slide_id", "label", "site"}


def test_extra_columns_keep_the_order_of_the_options_whichever_table_has_them(file):
    paths = file("a.csv", "slide_id,label,stage\na,x,II\n"), file("b.csv", "slide_id,age\na,7\n")
    spec = ColumnSpec(covariates=("age", "stage"))
    sheets = [read_sheet(path, spec.chosen) for path in paths]
    (row,) = make_table(sheets, spec, Notices(), need_labels=True).rows
    assert row.extra == (("age", "7"), ("stage", "II"))
