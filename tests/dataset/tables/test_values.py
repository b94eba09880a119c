import pytest
from support import read_rows

from pgcidl import PgcidlError
from pgcidl._notices import Notices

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
