"""Checking a sheet's numbers, times, events and covariates, and spelling each in one way."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from pgcidl._console import log
from pgcidl._names import is_missing, is_portal_mark, some_of, spelling_key
from pgcidl._notices import Notices
from pgcidl.dataset.tables.columns import EXTRA, ColumnSpec, plain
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
    for column in FREE_TEXT:
        if marks := [text for text in dict.fromkeys(cells.get(column, [])) if is_portal_mark(text)]:
            name = spec.chosen.get(column, column)
            notices.note(
                "read_as_empty", f"In {name}, {some_of(map(repr, marks))} is read as an empty cell."
            )
            cells[column] = cells[column].mask(cells[column].isin(marks), "")
    columns = [column for column in spec.chosen if column.startswith(EXTRA)]
    if spec.are_numbers and not spec.targets:
        columns.insert(0, "label")
    faults = []
    for column in columns:
        if column in cells:
            parsed, causes = _parse_column(column, list(cells[column]), spec, notices)
            faults += [f"line {n}: {causes[t]}" for n, t in cells[column].items() if t in causes]
            values = [parsed.get(text, "") for text in cells[column]]
            cells[column] = pd.Series(values, cells.index, object)
    sheet.log_faults(faults, notices)
    return replace(sheet, cells=cells)


def _parse_column(
    column: str, texts: list[str], spec: ColumnSpec, notices: Notices
) -> tuple[dict[str, str], dict[str, str]]:
    """The plain form of each text that has a value, and the cause for each that cannot be read."""
    name = spec.chosen.get(column, column)
    texts = [text for text in dict.fromkeys(texts) if text]
    if marks := [repr(text) for text in texts if is_missing(text)]:
        log.info(f"In {name}, {some_of(marks)} is read as an empty cell.")
    texts = [text for text in texts if not is_missing(text)]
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


def _readings(text: str) -> dict[str, float]:
    """The text's value under each decimal mark that fits it. None fits if it is not a number."""
    text = re.sub(r"\s", " ", text).replace("−", "-")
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
