import pytest
from support import read_rows

from pgcidl import PgcidlError
from pgcidl._console import Warnings


def test_spellings_of_one_label_are_merged_and_announced(read):
    warnings = Warnings()
    rows = read("slide_id,label\na,Tumor\nb,tumor\nc,tumor \nd,ｔｕｍｏｒ\n", warnings)
    assert [row.label for row in rows] == ["tumor"] * 4
    assert "'tumor' = 'Tumor'" in warnings[0]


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
