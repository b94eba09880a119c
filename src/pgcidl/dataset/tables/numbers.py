"""Reading a column of numbers as people type them, with either a point or a comma."""

import math
import re
from collections.abc import Iterable

import numpy as np

_BY_MARK = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?[0-9])"
        rf"(?:[0-9]*|[1-9][0-9]{{0,2}}(?:[ '{thousands}][0-9]{{3}})+)"
        rf"(?:[{mark}][0-9]*)?(?:[eE][+-]?[0-9]{{1,3}})?"
    )
    for mark, thousands in ((".", ","), (",", "."))
}


def decimal_mark(texts: Iterable[str]) -> str:
    """The mark that the column's numbers use, or "" if they show neither or both."""
    marks = {next(iter(own)) for own in map(_readings, set(texts)) if len(own) == 1}
    return marks.pop() if len(marks) == 1 else ""


def parse_number(text: str, mark: str) -> str:
    """The number in plain digits with a point. `mark` is from `decimal_mark`.

    A `ValueError` says what is wrong with the text.
    """
    if not (readings := _readings(text)):
        raise ValueError("is not a number")
    if len(set(readings.values())) > 1 and not mark and "," in text:
        either = " or ".join(f"{value:g}" for value in readings.values())
        raise ValueError(f"could be {either}. Write it with a decimal point and no separator")
    return np.format_float_positional(
        readings.get(mark, next(iter(readings.values()))) + 0, trim="-"
    )


def is_number(text: str) -> bool:
    return bool(_readings(text))


def _readings(text: str) -> dict[str, float]:
    """The text's value under each decimal mark that fits it."""
    text = re.sub(r"\s", " ", text).replace("−", "-")
    values = {
        mark: float(re.sub(f"[^-+0-9eE{mark}]", "", text).replace(mark, "."))
        for mark, pattern in _BY_MARK.items()
        if pattern.fullmatch(text)
    }
    return {mark: value for mark, value in values.items() if math.isfinite(value)}
