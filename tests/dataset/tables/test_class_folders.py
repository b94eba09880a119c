import pytest
from support import read_rows

from pgcidl import PgcidlError
from pgcidl._console import Warnings
from pgcidl.dataset.tables.class_folders import sheet_of_folders
from pgcidl.dataset.tables.table import make_table
from pgcidl.dataset.tables.wanted import Wanted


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
    rows = make_table([sheet], Wanted(), Warnings(), need_labels=True).rows
    assert [(row.slide_id, row.label) for row in rows] == [
        ("\udce8", "normal"),
        ("\udce9", "tumour"),
    ]
