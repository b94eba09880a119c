"""Reading the columns of `--by`, and sorting the slides into their categories or bands.

The tables are read apart for this, so that these values never enter a run's rows or its digest.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from pgcidl._console import log
from pgcidl._errors import PgcidlError
from pgcidl._names import id_key, some_of, spelling_key
from pgcidl._notices import Notices
from pgcidl._options import as_list
from pgcidl.dataset.discover import read_table
from pgcidl.dataset.tables.columns import EXTRA, ColumnSpec, plain
from pgcidl.dataset.tables.rows import Row
from pgcidl.dataset.tables.values import MAX_CATEGORIES, numbers_among
from pgcidl.evaluation.intervals import Values
from pgcidl.evaluation.subgroups import Groups, Members
from pgcidl.settings import EvaluateSettings, PredictSettings, TrainSettings

_MAX_CODES = 10  # more different numbers than this are measurements
_MAX_WORDS = 3  # beside measurements, as ">89" is among ages
_BANDS = 3
_LEEWAY = 0.08  # the share of the slides that a limit may pass over to be round
_MAX_DIGITS = 12
_CODE = re.compile(r"0[0-9]")  # no measurement starts so


def read_groups(
    settings: TrainSettings | PredictSettings | EvaluateSettings,
    spec: ColumnSpec,
    slide_ids: Sequence[str],
) -> Groups:
    """The groups of each column that `--by` names. `spec` is how the command reads its tables."""
    columns = tuple({plain(name): name for name in as_list(settings.by)}.values())
    if not columns:
        return {}
    if "" in map(plain, columns):
        raise PgcidlError("A column's name in --by is empty. Give it as the table's header has it.")
    if not settings.labels:
        raise PgcidlError("--by names a column of a table. Give the table with --labels.")
    # As targets of classes, the columns have their spellings merged and marks such as NA emptied.
    spec = replace(
        spec,
        targets=columns,
        other_targets=columns,
        event="",
        are_numbers=False,
        covariates=(),
        optional=spec.optional - {EXTRA + name for name in columns},
    )
    notices = Notices(shown=False)
    are_tiles = settings.table.tile_folders
    table = read_table(
        settings.labels, spec, notices, need_labels=False, slide_ids=slide_ids, are_tiles=are_tiles
    )
    notices.stop_on_faults()
    for notice in notices:
        if notice.code == "merged_spellings":
            log.info(str(notice))
    by_id = {spelling_key(row.slide_id): row for row in table.for_regions(slide_ids).rows}
    rows = {slide_id: _row_of(slide_id, by_id) for slide_id in slide_ids}
    return {column: _members(column, rows) for column in columns}


def _row_of(slide_id: str, by_id: Mapping[str, Row]) -> Row:
    rewritten = f"{slide_id.lstrip('0') or 0}.0"  # as pandas may have written the id 007
    return by_id.get(spelling_key(slide_id)) or by_id.get(rewritten) or Row(slide_id)


def _members(column: str, rows: Mapping[str, Row]) -> Members:
    filled = [row for row in rows.values() if row.cell(column)]
    texts = [row.cell(column) for row in filled]
    is_site = texts == [row.site for row in filled]
    names = {} if is_site else _band_names(column, texts)
    spellings: dict[str, str] = {}
    for text in sorted(set(texts) - names.keys(), key=_natural_key):
        names[text] = spellings.setdefault(id_key(text), text)  # 2.0 is the code 2
    if len(spellings) > MAX_CATEGORIES:
        raise PgcidlError(
            f"--by {column} has {len(spellings)} different values, such as "
            f"{some_of(list(spellings.values())[:3])}, and the limit for categories is "
            f"{MAX_CATEGORIES}. Join them into fewer in the table, or leave only numbers."
        )
    members: dict[str, list[str]] = {name: [] for name in names.values()}
    for slide_id, row in rows.items():
        members.setdefault(names.get(row.cell(column), ""), []).append(slide_id)
    return members


def _natural_key(text: str) -> list[str | int]:
    """A key for sorting that puts T2 before T10."""
    parts = re.split(r"([0-9]{1,18})", spelling_key(text))
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _band_names(column: str, texts: Sequence[str]) -> dict[str, str]:
    """The band of each number, from the lowest. It is empty for a column of categories."""
    distinct = list(dict.fromkeys(texts))
    if len(distinct) <= _MAX_CODES or any(map(_CODE.match, distinct)):
        return {}
    numbers = numbers_among(column, distinct)
    if len(set(numbers.values())) <= _MAX_CODES or len(distinct) - len(numbers) > _MAX_WORDS:
        return {}
    limits = band_limits(np.array([numbers[text] for text in texts if text in numbers]))
    words = [np.format_float_positional(limit, trim="-") for limit in limits]
    bands = [
        f"under {words[0]}",
        *(f"{low} to under {high}" for low, high in pairwise(words)),
        f"{words[-1]} or more",
    ]
    rising = sorted(numbers, key=lambda text: numbers[text])
    return {text: bands[np.searchsorted(limits, numbers[text], "right")] for text in rising}


def band_limits(values: Values) -> list[float]:
    """Round limits that part numbers into about equal bands. Many equal numbers give fewer."""
    distinct, counts = np.unique(values, return_counts=True)
    below = counts.cumsum()[:-1] / len(values)  # the share under each gap between two numbers
    limits = {}
    for wanted in np.arange(1, _BANDS) / _BANDS:
        best = np.abs(below - wanted).argmin()
        near = np.flatnonzero(np.abs(below - below[best]) <= _LEEWAY)
        limit = _roundest(distinct[near[0]], distinct[near[-1] + 1], distinct[best + 1])
        limits[np.searchsorted(distinct, limit)] = limit  # one for each gap
    return sorted(limits.values())


def _roundest(above: float, at_most: float, aim: float) -> float:
    """The roundest number in a range. Of several, it is the nearest to `aim`."""
    largest = math.ceil(math.log10(max(abs(above), abs(at_most))))
    for power in range(largest, largest - _MAX_DIGITS, -1):
        for step in (10, 5):
            nearest = round(aim / (step * 10.0 ** (power - 1)))
            for multiple in (nearest, nearest - 1, nearest + 1):
                number = float(f"{multiple * step}e{power - 1}")
                if above < number <= at_most:
                    return number
    return float(aim)
