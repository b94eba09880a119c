import openpyxl
import pytest
from support import read_rows

from pgcidl import PgcidlError
from pgcidl._notices import Notices
from pgcidl.dataset.discover import read_table
from pgcidl.dataset.tables.columns import ColumnSpec
from pgcidl.dataset.tables.rows import Row

SURVIVAL = {"time_column": "t", "event_column": "e"}


def labels_of(tmp_path, header, cells, **columns):
    lines = [f"s{number};{text}" for number, text in enumerate(cells)]
    (path := tmp_path / "t.csv").write_text("\n".join([f"slide_id;{header}", *lines]))
    return [row.label for row in read_rows(path, **columns)]


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        (["1.50", "−2", "+3", ".5", "1e3", "-0"], ["1.5", "-2", "3", "0.5", "1000", "0"]),
        (["1,5", "2,125", "3"], ["1.5", "2.125", "3"]),
        (["1,234.5", "2,000"], ["1234.5", "2000"]),
        (["1.234,5", "2.000"], ["1234.5", "2000"]),
        (["1 234", "2\u00a0000", "0,125"], ["1234", "2000", "0.125"]),
        (["６１．５", "7"], ["61.5", "7"]),
        (["1.125", "2.250"], ["1.125", "2.25"]),
        (["NA", "[Not Available]", "'--", "nan", "7"], ["", "", "", "", "7"]),
    ],
)
def test_numbers_are_read_as_people_type_them(tmp_path, typed, read):
    assert labels_of(tmp_path, "label", typed, regression=True) == read


@pytest.mark.parametrize("text", [">89", "inf", "1e999", "1_000", "12 months", "2020-01-02", "5²"])
def test_text_in_a_numeric_label_names_its_line(tmp_path, text):
    with pytest.raises(PgcidlError, match=r"line 3: in label, .* is not a number"):
        labels_of(tmp_path, "label", ["1", text], regression=True)


def test_an_ambiguous_comma_is_refused(tmp_path):
    with pytest.raises(PgcidlError, match=r"line 2: in label, '1,234' could be 1234 or 1.234"):
        labels_of(tmp_path, "label", ["1,234", "17"], regression=True)


@pytest.mark.parametrize(
    "pair",
    [
        *(("1", "0"), ("1.0", "0,0"), ("Yes", "no"), ("TRUE", "FALSE"), ("Dead", "Alive")),
        *(("1:DECEASED", "0:LIVING"), ("1:Recurred/Progressed", "0:DiseaseFree")),
        ("1:DEAD WITH TUMOR", "0:ALIVE OR DEAD TUMOR FREE"),
    ],
)
def test_events_are_read_and_the_reading_is_announced(tmp_path, pair, caplog):
    caplog.set_level("INFO", "pgcidl")
    cells = [f"3;{pair[0]}", f"4,5;{pair[1]}", "5;NA", f";{pair[0]}"]
    assert labels_of(tmp_path, "t;e", cells, **SURVIVAL) == ["3", "4.5+", "", ""]
    assert f"{pair[0]!r} is read as an event, and {pair[1]!r} as censored" in caplog.text


def test_a_censored_column_turns_answers_round_but_not_outcomes(tmp_path):
    cells = ["1;1", "2;no", "3;Dead", "4;censored"]
    found = labels_of(tmp_path, "t;e", cells, time_column="t", censored_column="e")
    assert found == ["1+", "2", "3", "4+"]
    columns = {"time_column": "t", "event_column": "censorship", "notices": (log := Notices())}
    labels_of(tmp_path, "t;censorship", cells[:1], **columns)
    assert "--censored-column" in str(log[0])


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ("-3;1", "in t, '-3' is a negative time"),
        ("3;2", "in e, '2' is neither yes nor no"),
        ("3;0:DECEASED", "in e, '0:DECEASED' is neither"),
    ],
)
def test_a_bad_outcome_names_its_line_and_cause(tmp_path, cells, cause):
    with pytest.raises(PgcidlError, match=f"line 3: {cause}"):
        labels_of(tmp_path, "t;e", ["1;1", cells], **SURVIVAL)


def test_outcomes_may_be_in_a_table_of_patients(tmp_path):
    (slides := tmp_path / "s.csv").write_text("slide_id,case_id,type,class\na,P,x,y\nb,P,x,y\n")
    (patients := tmp_path / "p.csv").write_text("Patient ID,T,E\nP,12,Alive\n")
    assert [row.label for row in read_rows(patients, slides, **SURVIVAL)] == ["12+", "12+"]


@pytest.mark.parametrize(
    "columns",
    [
        {"time_column": "t"},
        {"event_column": "e"},
        SURVIVAL | {"censored_column": "e"},
        SURVIVAL | {"regression": True},
        {"time_column": "t", "event_column": "t"},
        {"time_column": "t", "event_column": "status"},
    ],
)
def test_incomplete_or_contradictory_options_are_refused(tmp_path, columns):
    with pytest.raises(PgcidlError, match="column"):
        labels_of(tmp_path, "t;e", ["1;1"], **columns)


MARKS = [
    *("#DIV/0!", "#REF!", "#NULL!", "#VALUE!", "#NAME?", "#N/A", "#SPILL!", "#####", "Err:502"),
    *(
        "#WERT!",
        "#NV",
        "#¡DIV/0!",
        "#¿NOMBRE?",
        "#N/D",
        "#ДЕЛ/0!",
        "#Н/Д",
        "Fehler:502",
        "Err :502",
    ),
    *(".", ".a", ".Z", "._", "NA", "<NA>", "NaN", "nan", "NaT", "NULL", "\\N", "n/a"),
    *("'--", "Not Reported"),
]


@pytest.mark.parametrize("mark", MARKS)
def test_a_programs_mark_for_no_value_is_empty_in_every_column(file, mark):
    cells = ",".join([mark] * 6)
    text = f"slide_id,label,patient,site,age,stage,KRAS\na,{cells}\nb,x,p,n,50,II,1\n{mark},x\n"
    path = file("a.csv", text)
    rows = read_rows(path, covariates="age,stage", notices=(notices := Notices()))
    assert rows == [Row("a"), Row("b", "x", "p", "n", extra=(("age", "50"), ("stage", "II")))]
    assert f"In label, {mark!r} is read as an empty cell" in str(notices[1])
    assert read_rows(path, label_column=["label", "KRAS"])[0] == Row("a")


def test_none_is_a_class_but_no_patient_site_or_number(file):
    path = file("a.csv", "slide_id,label,patient,site,age\na,None,None,None,None\nb,x,p,n,50\n")
    assert read_rows(path, covariates="age")[0] == Row("a", "None")


def test_a_workbooks_error_cells_are_empty(tmp_path):
    book = openpyxl.Workbook()
    for row in (["slide_id", "label"], ["a", "#DIV/0!"], ["b", "#NULL!"], ["c", 1]):
        book.active.append(row)
    assert book.active["B2"].data_type == "e"
    book.save(tmp_path / "a.xlsx")
    assert [row.label for row in read_rows(tmp_path / "a.xlsx")] == ["", "", "1"]


def test_findings_and_ids_that_resemble_marks_are_kept(tmp_path):
    kept = ["None", "null", "Na", "Nat", "#1", "#A", "Case:502", "-", ".5", "N0"]
    assert labels_of(tmp_path, "label", kept) == kept


def test_a_named_class_is_no_mark_and_minus_is_a_class_beside_plus(file):
    path = file("a.csv", "slide_id,label,ER\na,None,-\nb,NA,+\nc,NULL,None\n")
    spec = ColumnSpec(classes=("none", "NA"))
    rows = read_table(path, spec, Notices(), need_labels=True).rows
    assert [row.label for row in rows] == ["None", "NA", ""]
    spec = ColumnSpec({"label": "label"}, targets=("label", "ER"), classes=("None",))
    rows = read_table(path, spec, Notices(), need_labels=True).rows
    assert [row.cell("ER") for row in rows] == ["-", "+", "None"]


@pytest.mark.parametrize("void", ["'--", "", "0", "-1", "9999"])
@pytest.mark.parametrize(
    "names",
    [
        ("demographic.days_to_death", "diagnoses.days_to_last_follow_up"),
        ("death_days_to", "last_contact_days_to"),
        ("days.to.death", "days.to.last.followup"),
    ],
)
def test_each_outcome_takes_its_time_from_its_own_column(tmp_path, names, void):
    header = f"{names[0]};{names[1]};cases.days_to_lost_to_followup;months_to_last_follow_up;e"
    cells = ["30;10;1;1;Dead", "40;'--;1;1;Dead", f"{void};50.0;1;1;Alive"]
    for name in names:
        notices = Notices()
        options = {"time_column": name, "event_column": "e", "notices": notices}
        assert labels_of(tmp_path, header, cells, **options) == ["30", "40", "50+"]
        assert [notice.code for notice in notices] == ["second_time_column"]


def test_the_time_of_death_is_not_taken_for_another_event(tmp_path):
    options = {"time_column": "days_to_last_follow_up", "event_column": "recurred"}
    header = "days_to_death;days_to_last_follow_up;recurred"
    assert labels_of(tmp_path, header, ["30;10;1", "40;20;0"], **options) == ["10", "20+"]
