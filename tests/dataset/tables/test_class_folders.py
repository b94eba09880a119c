from support import read_rows


def test_class_folders_stand_in_for_a_table(file, tmp_path):
    for name in ("train/normal/1.svs", "train/tumour/p1/1.svs", "Test/tumour/b.svs"):
        file(name)
    assert [(row.slide_id, row.label, row.split) for row in read_rows(tmp_path)] == [
        ("b", "tumour", "test"),
        ("train-normal-1", "normal", "train"),
        ("train-tumour-p1-1", "tumour", "train"),
    ]
