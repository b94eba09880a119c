import pytest

from pgcidl import PgcidlError


def test_ids_and_labels_are_kept_as_typed(read):
    pairs = [("007", "0"), ("7", "1"), ("1.10", "none"), ("12E3", "null"), ("TCGA-1.ab.c", "é")]
    text = "slide_id,label\n" + "\n".join(map(",".join, pairs))
    assert [(row.slide_id, row.label) for row in read(text)] == pairs


def test_splits_and_folds_as_spreadsheets_write_them(read):
    rows = read("slide_id,label,split,fold\na,x,Training,2.0\nb,x,VALID,Fold 03\nc,x,test,\n")
    assert [(row.split, row.fold) for row in rows] == [("train", "2"), ("val", "3"), ("test", "")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("slide_id,label\na,x\x00\n", "line 2: a cell holds an invisible"),
        ("slide_id,label\n,x\n", "line 2: the slide_id is empty"),
        ("slide_id,label,split\na,x,holdout\n", "Use train, val or test"),
        ("slide_id,label,mpp\na,x,40\n", "the mpp is '40'"),
        ('slide_id,label\na,"x\nb,y"\n', "a cell runs over several lines"),
        ("slide_id,label,mpp\na,x,0.005\n", "the mpp is '0.005'"),
        ("slide_id,label,mpp\na,x,half\n", "the mpp is 'half'"),
        ("slide_id,label,mpp\na,x,inf\n", "the mpp is 'inf'"),
        ("slide_id,label,fold\na,x,1.5\n", "the fold is '1.5'"),
    ],
)
def test_a_cell_that_cannot_be_used_is_named(read, content, message):
    with pytest.raises(PgcidlError, match=message):
        read(content)
