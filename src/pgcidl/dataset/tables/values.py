"""Checking a sheet's numbers, times, events and covariates, and spelling each in one way."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from pgcidl._console import log
from pgcidl._errors import PgcidlError
from pgcidl._names import is_empty_mark, is_missing, some_of, spelling_key
from pgcidl._notices import Notices
from pgcidl.dataset.tables.columns import DEATH_TIME, EXTRA, FOLLOW_UP_TIME, ColumnSpec, plain
from pgcidl.dataset.tables.sheet import Sheet

EVENT = "1"
CENSORED = "0"
FREE_TEXT = ("label", "patient_id", "site")
MAX_CATEGORIES = 100
_MAX_CODES = 10  # a column with more different numbers than this holds measurements, not codes
# These say whether the column's own name is true of the patient.
_ANSWERS = {
    **dict.fromkeys(("1", "yes", "y", "true", "t"), True),
    **dict.fromkeys(("0", "no", "n", "false", "f"), False),
}
# These say what happened, whatever the column is called.
_OUTCOMES = {
    **dict.fromkeys(("dead", "deceased", "died", "death", "event", "deadwithtumor"), EVENT),
    **dict.fromkeys(("recurred", "recurrence", "relapse", "relapsed"), EVENT),
    **dict.fromkeys(("progressed", "progression", "recurredprogressed"), EVENT),
    **dict.fromkeys(("alive", "living", "censored", "noevent", "diseasefree"), CENSORED),
}
_FULL_WIDTH = str.maketrans("０１２３４５６７８９．，＋－", "0123456789.,+-")
_NUMBER_BY_DECIMAL_MARK = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?[0-9])"
        rf"(?:[0-9]*|[1-9][0-9]{{0,2}}(?:[ '{thousands}][0-9]{{3}})+)"
        rf"(?:[{mark}][0-9]*)?(?:[eE][+-]?[0-9]{{1,3}})?"
    )
    for mark, thousands in ((".", ","), (",", "."))
}


def with_plain_values(sheet: Sheet, spec: ColumnSpec, notices: Notices) -> Sheet:
    """The sheet with numbers in plain digits, events as 1 or 0, and marks such as NA emptied.

    A cell that cannot be read is logged as a fault, with its line.
    """
    cells = sheet.cells.copy()
    columns = [column for column in spec.chosen if column.startswith(EXTRA)]
    if spec.are_numbers and not spec.targets:
        columns.append("label")  # after the events, which say where each time is
    for column in ("slide_id", *FREE_TEXT):
        if column in cells and column not in columns:
            marks = _marks_in(column, list(cells[column]), spec, notices)
            cells[column] = cells[column].mask(cells[column].isin(marks), "")
    faults = []
    for column in columns:
        if column not in cells:
            continue
        if column == "label" and EXTRA + spec.event in cells:
            cells[column] = _with_second_times(replace(sheet, cells=cells), spec, notices)
        parsed, causes = _parse_column(column, list(cells[column]), spec, notices)
        faults += [f"line {n}: {causes[t]}" for n, t in cells[column].items() if t in causes]
        values = [parsed.get(text, "") for text in cells[column]]
        cells[column] = pd.Series(values, cells.index, object)
    sheet.log_faults(faults, notices)
    ids = [column for column in ("slide_id", "patient_id") if column in cells]
    had_id = sheet.cells[ids].ne("").any(axis=1)
    has_id = cells[ids].ne("").any(axis=1)
    return replace(sheet, cells=cells[has_id | ~had_id]).without([DEATH_TIME, FOLLOW_UP_TIME])


def _marks_in(column: str, texts: list[str], spec: ColumnSpec, notices: Notices) -> list[str]:
    """The texts of a column that mean no value, which are announced."""
    name = spec.chosen.get(column, column)
    is_label = column == "label" or column.removeprefix(EXTRA) in spec.targets
    is_class = is_label and not spec.are_numbers
    is_free_text = not column.startswith(EXTRA) and (is_class or not is_label)
    is_mark = is_empty_mark if is_free_text else is_missing
    meant = set(map(spelling_key, spec.classes)) if is_class else set()
    if "+" in texts:
        meant.add("-")
    marks = [t for t in dict.fromkeys(texts) if is_mark(t) and spelling_key(t) not in meant]
    if column in ("slide_id", "patient_id", "site") and "None" in texts:  # as Python writes it
        marks.append("None")
    if not marks:
        return []
    text = f"In {name}, {some_of(map(repr, marks))} is read as an empty cell."
    if is_class and not spec.is_for_model and any(map(str.isalpha, marks)):
        text += " If it is a class, list all classes with --classes."
    if is_free_text or is_class:
        notices.note("read_as_empty", text)
    else:
        log.info(text)
    return marks


def is_void_time(text: str) -> bool:
    """Whether this may stand for no time: nothing, a mark, zero, a negative number or nines."""
    return is_missing(text) or bool(re.fullmatch(r"(0?|-[0-9]+|99+)([.,]0*)?", text))


def _with_second_times(sheet: Sheet, spec: ColumnSpec, notices: Notices) -> "pd.Series[str]":
    """The times, with one outcome's taken from its own column, if the table has one."""
    cells = sheet.cells
    times = cells["label"]
    events = cells[EXTRA + spec.event]
    column = FOLLOW_UP_TIME if FOLLOW_UP_TIME in cells else DEATH_TIME
    if column not in cells:
        return times
    if column == FOLLOW_UP_TIME:
        who = "censored patients"
        is_taken = (events == CENSORED) & times.map(is_void_time)
    else:
        who = "patients with an event"
        is_taken = (events == EVENT) & ~cells[column].map(is_missing) & cells[column].ne("")
        if not cells[column][events == CENSORED].map(is_void_time).all():
            return times  # some died without the event, so the event is not death
    if is_taken.any():
        notices.note(
            "second_time_column",
            f"For {who}, the time is taken from {sheet.names[column]}, and not from "
            f"{sheet.names['label']}.",
        )
    return times.mask(is_taken, cells[column])


def _parse_column(
    column: str, texts: list[str], spec: ColumnSpec, notices: Notices
) -> tuple[dict[str, str], dict[str, str]]:
    """The plain form of each text that has a value, and the cause for each that cannot be read."""
    name = spec.chosen.get(column, column)
    marks = {"", *_marks_in(column, texts, spec, notices)}
    texts = [text for text in dict.fromkeys(texts) if text not in marks]
    parse = _parser_for(column, texts, spec, notices)
    parsed = {}
    causes = {}
    for text in texts:
        try:
            parsed[text] = parse(text)
        except ValueError as cause:
            causes[text] = f"in {name}, {text!r} {cause}."
    if column == EXTRA + spec.event and not causes:
        _announce_events(parsed, spec, notices)
    return parsed, causes


def _parser_for(
    column: str, texts: list[str], spec: ColumnSpec, notices: Notices
) -> Callable[[str], str]:
    """A function that spells a text plainly, or raises a `ValueError` that says what is wrong."""
    if column == EXTRA + spec.event:
        return partial(_parse_event, means_censored=spec.event_means_censored)
    if column == "label" and spec.event:
        return partial(_parse_time, mark=_decimal_mark(texts))
    are_numbers = spec.are_numbers
    if column != "label" and spec.chosen[column] in spec.covariates:
        are_numbers = _is_numeric_covariate(spec.chosen[column], texts, notices)
    return partial(_parse_number, mark=_decimal_mark(texts)) if are_numbers else str


def _is_numeric_covariate(name: str, texts: list[str], notices: Notices) -> bool:
    """True unless the column has only a few numbers beside words, as a stage may."""
    numbers = [text for text in texts if _readings(text)]
    if len(numbers) == len(texts) or len(numbers) > _MAX_CODES:
        return True
    count = len(set(map(spelling_key, texts)))
    if count > MAX_CATEGORIES:
        notices.fault(
            f"The covariate {name} has {count} different values, and the limit for categories is "
            f"{MAX_CATEGORIES}. Group them, or leave it out."
        )
    log.info(f"The covariate {name} is read as categories: {some_of(sorted(texts))}.")
    return False


def numbers_among(name: str, texts: list[str]) -> dict[str, float]:
    """The value of each text in a column that is a number."""
    mark = _decimal_mark(texts)
    numbers = {}
    for text in filter(_readings, texts):
        try:
            numbers[text] = float(_parse_number(text, mark))
        except ValueError as cause:
            raise PgcidlError(f"In {name}, {text!r} {cause}.") from None
    return numbers


def _readings(text: str) -> dict[str, float]:
    """The text's value under each decimal mark that fits it. None fits if it is not a number."""
    text = re.sub(r"\s", " ", text).replace("−", "-").translate(_FULL_WIDTH)
    values = {
        mark: float(re.sub(f"[^-+0-9eE{mark}]", "", text).replace(mark, "."))
        for mark, pattern in _NUMBER_BY_DECIMAL_MARK.items()
        if pattern.fullmatch(text)
    }
    return {mark: value for mark, value in values.items() if math.isfinite(value)}


def _decimal_mark(texts: list[str]) -> str:
    """The mark that a column's numbers use, or "" if they show neither or both."""
    unambiguous = [readings for readings in map(_readings, texts) if len(readings) == 1]
    marks = {mark for readings in unambiguous for mark in readings}
    return marks.pop() if len(marks) == 1 else ""


def _parse_number(text: str, mark: str) -> str:
    readings = _readings(text)
    values = list(readings.values())
    if not values:
        raise ValueError("is not a number")
    if len(set(values)) > 1 and not mark and "," in text:
        either = " or ".join(f"{value:g}" for value in values)
        raise ValueError(f"could be {either}. Write it with a decimal point and no separator")
    return np.format_float_positional(readings.get(mark, values[0]) + 0, trim="-")  # -0 + 0 is 0


def _parse_time(text: str, mark: str) -> str:
    time = _parse_number(text, mark)
    if time.startswith("-"):
        raise ValueError("is a negative time. Correct it, or empty the cell")
    return time


def _parse_event(text: str, means_censored: bool) -> str:
    key = re.sub(r"(?<=^[01])[.,]0*$", "", spelling_key(text))  # 1.0 is 1
    if key in _ANSWERS:
        return EVENT if _ANSWERS[key] != means_censored else CENSORED
    coded = re.fullmatch(r"([01]) ?[:=] ?(.*)", key)  # as in cBioPortal's 0:LIVING
    code, word = coded.groups() if coded else (None, key)
    outcome = _OUTCOMES.get(plain(word))
    if outcome and code in (None, outcome):
        return outcome
    if code and not outcome and not means_censored:
        return code
    raise ValueError("is neither yes nor no. Use 1 and 0, yes and no, or Dead and Alive")


def _announce_events(parsed: dict[str, str], spec: ColumnSpec, notices: Notices) -> None:
    events = some_of(repr(text) for text in parsed if parsed[text] == EVENT) or "nothing"
    censored = some_of(repr(text) for text in parsed if parsed[text] == CENSORED) or "nothing"
    log.info(f"In {spec.event}, {events} is read as an event, and {censored} as censored.")
    is_coded = any(plain(text)[:1] in _ANSWERS and plain(text) not in _OUTCOMES for text in parsed)
    says_absent = re.search("censor|alive|living|survived", plain(spec.event))
    if is_coded and says_absent and not spec.event_means_censored:
        notices.note(
            "event_may_be_censored",
            f"In {spec.event}, {events} is read as an event. If it means that there was none, give "
            "the column to --censored-column.",
        )
