import pytest
from support import read_rows

from pgcidl import PgcidlError
from pgcidl.dataset.tables.rows import Row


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


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("slide_id,class,type\na,1,2\n", "'class' and 'type' could each be the label column"),
    ],
)
def test_a_column_that_two_names_could_mean_is_refused(read, content, message):
    with pytest.raises(PgcidlError, match=message):
        read(content)


def test_a_column_chosen_for_one_purpose_is_not_recognised_for_another(file):
    path = file("a.csv", "slide,label,case\na,x,y\n")
    assert read_rows(path, label_column="case") == [Row("a", "y")]


def test_a_row_whose_values_are_column_names_is_not_the_header(read):
    assert read("slide_id,label\na,x\nimage,type\n") == [Row("a", "x"), Row("image", "type")]
