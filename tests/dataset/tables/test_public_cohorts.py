"""Tables as public cohorts ship them, and as pandas and spreadsheets rewrite them."""

import gzip
import zipfile

import h5py
import numpy as np
import pytest
from support import read_rows

import pgcidl
from pgcidl import PgcidlError
from pgcidl._notices import Notices


def table(folder, text, name="labels.csv"):
    (folder / name).write_text(text)
    return folder / name


def bags(folder, names):
    (folder := folder / "bags").mkdir()
    for number, name in enumerate(names):
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file["features"] = np.random.default_rng(number).random((4, 3))
    return folder


@pytest.mark.parametrize("column", ["Set", "partition", "Data subset"])
def test_a_split_is_found_in_a_column_of_any_name_also_far_down(tmp_path, column):
    sides = ["Training"] * 70 + ["Validation", "NA", "Testing"]
    text = f"slide,label,{column}\n" + "".join(f"s{n},a,{side}\n" for n, side in enumerate(sides))
    rows = read_rows(table(tmp_path, text), notices=(notices := Notices()))
    assert [row.split for row in rows] == ["train"] * 70 + ["val", "", "test"]
    assert column in str(notices[0])


@pytest.mark.parametrize(
    "text",
    [
        "slide,label,a,b\n1,x,train,test\n2,x,test,train\n",
        "slide,label,a\n1,x,train\n2,x,test\n3,x,external\n",
    ],
)
def test_a_doubtful_split_is_named_and_not_used(tmp_path, text):
    rows = read_rows(table(tmp_path, text), notices=(said := Notices()))
    assert not any(row.split for row in rows)
    assert "--split-column" in str(said[0])


def test_the_tables_own_split_comes_first(tmp_path):
    text = "slide,label,split,old\n1,x,train,test\n2,x,test,train\n"
    assert [row.split for row in read_rows(table(tmp_path, text))] == ["train", "test"]


def test_a_portals_marks_are_empty_cells_and_are_announced(tmp_path):
    text = "slide,label,patient,site\na,[Not Available],p,'--\nb,yes,--,[Unknown]\n"
    rows = read_rows(table(tmp_path, text), notices=(notices := Notices()))
    assert [(r.label, r.patient_id, r.site) for r in rows] == [("", "p", ""), ("yes", "", "")]
    assert "[Not Available]" in str(notices[0])


def test_the_patient_column_may_have_a_usual_name_in_the_other_table(tmp_path):
    slides = table(tmp_path, "PATIENT,FILENAME\n1.0,a\n2.0,b\n", "slides.csv")
    clinical = table(tmp_path, "barcode,label\n1,x\n2,y\n")
    assert [r.label for r in read_rows(clinical, slides, patient_column="barcode")] == ["x", "y"]
    with pytest.raises(PgcidlError, match="no barcod column"):
        read_rows(slides, patient_column="barcod", need_labels=False)


def test_a_packed_table_is_read_within_the_limit(tmp_path, monkeypatch):
    text = "\ufeffslide_id,label\r\na,é\r\n".encode()
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(text))
    with zipfile.ZipFile(tmp_path / "t.csv.zip", "w") as archive:
        archive.writestr("t.csv", text)
        archive.writestr("__MACOSX/._t.csv", "")
    for path in (tmp_path / "t.csv.gz", tmp_path / "t.csv.zip"):
        assert [(row.slide_id, row.label) for row in read_rows(path)] == [("a", "é")]
    monkeypatch.setattr("pgcidl.dataset.tables.lines.MAX_BYTES", 10)
    with pytest.raises(PgcidlError, match="over the limit"):
        read_rows(tmp_path / "t.csv.gz")


def test_numbers_match_their_files_unless_that_is_ambiguous(tmp_path):
    labels = table(tmp_path, "slide_id,label\n12.0,a\n7.0,b\n3.5,c\n")
    found = pgcidl.inspect(folder := bags(tmp_path, ["12", "007", "3.5"]), labels)["slides"]
    assert {s["slide_id"]: s["label"] for s in found} == {"12": "a", "007": "b", "3.5": "c"}
    (folder / "07.h5").write_bytes((folder / "007.h5").read_bytes())
    assert "Two files have the id" in pgcidl.inspect(folder, labels)["problems"][0]


@pytest.mark.parametrize("first", [1, 30, 0.5])
def test_many_different_numbers_are_no_classes(tmp_path, first):
    text = "slide_id,label\n" + "".join(f"s{n},{first + n}\n" for n in range(60))
    with pytest.raises(PgcidlError, match=r"--regression.*--time-column"):
        pgcidl.train(
            bags(tmp_path, [f"s{n}" for n in range(60)]), table(tmp_path, text), tmp_path / "run"
        )


def test_a_split_file_with_a_column_twice_is_refused(tmp_path):
    with pytest.raises(PgcidlError, match="two train columns"):
        read_rows(table(tmp_path, "train,test,train\na,b,c\n"), need_labels=False)


def test_cbioportals_four_lines_above_the_header_are_no_patients(tmp_path):
    text = (
        "#Patient ID\tAge\tOS Months\tOS Status\n#An id.\tIn years\tSince diagnosis\tAlive or not\n"
        "#STRING\tNUMBER\tNUMBER\tSTRING\n#1\t1\t1\t1\nPATIENT_ID\tAGE\tOS_MONTHS\tOS_STATUS\n"
        "P1\t61\t4.5\t1:DECEASED\nP2\t[Not Available]\t20\t0:LIVING\n"
    )
    slides = table(tmp_path, "slide_id,patient_id\na,P1\nb,P2\n")
    options = {"time_column": "OS_MONTHS", "event_column": "OS_STATUS", "covariates": "AGE"}
    rows = read_rows(table(tmp_path, text, "data_clinical_patient.txt"), slides, **options)
    assert [(row.label, row.cell("AGE")) for row in rows] == [("4.5", "61"), ("20+", "")]


def test_the_gdcs_rows_for_each_treatment_and_diagnosis_are_one_patient(tmp_path):
    text = (
        "case_id\tcase_submitter_id\tdays_to_death\tvital_status\tdays_to_last_follow_up\n"
        "u1\tP1\t'--\tAlive\t'--\nu1\tP1\t'--\tAlive\t16.0\nu1\tP1\t'--\tAlive\t16.0\n"
        "u2\tP2\t94\tDead\t'--\nu2\tP2\t94\tDead\t30.0\nu3\tP3\t'--\tNot Reported\t5\n"
    )
    slides = table(tmp_path, "slide_id,patient_id\na,P1\nb,P2\nc,P3\n")
    tables = table(tmp_path, text, "clinical.tsv"), slides
    options = {"time_column": "days_to_death", "event_column": "vital_status"}
    rows = read_rows(*tables, **options, patient_column="case_submitter_id")
    assert [row.label for row in rows] == ["16+", "94", ""]
    with pytest.raises(PgcidlError, match=r"ids like u1, u2.*--patient-column"):
        read_rows(*tables, **options)
