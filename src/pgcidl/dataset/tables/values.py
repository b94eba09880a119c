"""Checking a sheet's numbers, times, events and covariates, and spelling each in one way."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import pandas as pd

from pgcidl._console import Warnings, log
from pgcidl._names import is_missing, is_portal_mark, some_of, spelling_key
from pgcidl.dataset.tables.columns import EXTRA, plain
from pgcidl.dataset.tables.numbers import decimal_mark, is_number, parse_number
from pgcidl.dataset.tables.sheet import Sheet
from pgcidl.dataset.tables.wanted import Wanted

EVENT, CENSORED = "1", "0"
MAX_CATEGORIES = 100
_CODES = 10  # a column with more different numbers than this holds measurements, not codes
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


def with_plain_values(sheet: Sheet, wanted: Wanted, warnings: Warnings) -> Sheet:
    """The sheet with numbers in plain digits, events as 1 or 0, and marks such as NA emptied.

    A cell that cannot be read is logged as a fault, with its line.
    """
    cells, faults = sheet.cells.copy(), list[str]()

    def convert(column: str, parser: Callable[[list[str]], Callable[[str], str]]) -> None:
        if column not in cells:
            return
        name, texts = wanted.chosen.get(column, column), list(dict.fromkeys(cells[column]))
        if marks := [repr(text) for text in texts if text and is_missing(text)]:
            log.info(f"In {name}, {some_of(marks)} is read as an empty cell.")
        parse, parsed = parser(present := [t for t in texts if t and not is_missing(t)]), {}
        causes = {}
        for text in present:
            try:
                parsed[text] = parse(text)
            except ValueError as cause:
                causes[text] = f"in {name}, {text!r} {cause}."
        faults.extend(f"line {n}: {causes[t]}" for n, t in cells[column].items() if t in causes)
        if column == EXTRA + wanted.event and not causes:
            _announce_events(name, parsed, wanted, warnings)
        cells[column] = pd.Series([parsed.get(t, "") for t in cells[column]], cells.index, object)

    for column in (name for name in ("label", "patient_id", "site") if name in cells):
        if marks := list(filter(is_portal_mark, dict.fromkeys(cells[column]))):
            name = wanted.chosen.get(column, column)
            warnings.add(f"In {name}, {some_of(map(repr, marks))} is read as an empty cell.")
            cells[column] = cells[column].mask(cells[column].isin(marks), "")
    labels = [EXTRA + name for name in wanted.targets] or ["label"] * wanted.are_numbers
    for column in labels:
        convert(column, _times if wanted.event else _numbers if wanted.are_numbers else _words)
    convert(EXTRA + wanted.event, partial(_events, wanted.event_means_censored))
    for name in wanted.covariates:
        convert(EXTRA + name, partial(_covariate, name, warnings))
    sheet.log_faults(faults, warnings)
    return replace(sheet, cells=cells)


def _words(texts: list[str]) -> Callable[[str], str]:
    return str


def _numbers(texts: list[str]) -> Callable[[str], str]:
    return partial(parse_number, mark=decimal_mark(texts))


def _times(texts: list[str]) -> Callable[[str], str]:
    number = _numbers(texts)

    def parse(text: str) -> str:
        if (time := number(text)).startswith("-"):
            raise ValueError("is a negative time. Correct it, or empty the cell")
        return time

    return parse


def _events(means_censored: bool, texts: list[str]) -> Callable[[str], str]:
    def parse(text: str) -> str:
        key = re.sub(r"(?<=^[01])[.,]0*$", "", spelling_key(text))
        if key in _ANSWERS:
            return EVENT if _ANSWERS[key] != means_censored else CENSORED
        code, word = re.fullmatch(r"(?:([01]) ?[:=] ?)?(.*)", key).groups()  # type: ignore[union-attr]
        outcome = _OUTCOMES.get(plain(word))
        if outcome and code in (None, outcome):
            return outcome
        if code and not outcome and not means_censored:
            return code  # as in cBioPortal's 0:ALIVE OR DEAD TUMOR FREE
        raise ValueError("is neither yes nor no. Use 1 and 0, yes and no, or Dead and Alive")

    return parse


def _announce_events(name: str, parsed: dict[str, str], wanted: Wanted, warnings: Warnings) -> None:
    event, censored = (
        some_of(repr(text) for text, own in parsed.items() if own == outcome) or "nothing"
        for outcome in (EVENT, CENSORED)
    )
    log.info(f"In {name}, {event} is read as an event, and {censored} as censored.")
    is_coded = any(plain(text)[:1] in _ANSWERS and plain(text) not in _OUTCOMES for text in parsed)
    says_absent = re.search("censor|alive|living|survived", plain(name))
    if is_coded and says_absent and not wanted.event_means_censored:
        warnings.add(
            f"In {name}, {event} is read as an event. If it means that there was none, give the "
            "column to --censored-column."
        )


def _covariate(name: str, warnings: Warnings, texts: list[str]) -> Callable[[str], str]:
    """Numbers, unless the column has only a few of them beside words, as a stage may."""
    numbers = list(filter(is_number, texts))
    if len(numbers) == len(texts) or len(numbers) > _CODES:
        return _numbers(texts)
    if (count := len(set(map(spelling_key, texts)))) > MAX_CATEGORIES:
        warnings.fault(
            f"The covariate {name} has {count} different values, and the limit for categories is "
            f"{MAX_CATEGORIES}. Group them, or leave it out."
        )
    log.info(f"The covariate {name} is read as categories: {some_of(sorted(texts))}.")
    return str
