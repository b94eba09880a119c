"""Checking that a table's times, numeric labels and covariates can be true as a whole.

Each cell may be a number while the column is useless, and the scores would then mislead.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from pgcidl._console import log
from pgcidl._names import some_of
from pgcidl._notices import Notice, Notices
from pgcidl.dataset.tables.columns import ColumnSpec
from pgcidl.dataset.tables.rows import Row
from pgcidl.dataset.tables.values import CENSORED, EVENT, is_void_time

_FEW = 3
_MANY = 10
_IMPOSSIBLE_JUMP = 1000  # from one of a column's sorted sizes to the next
_ODD_JUMP = 10
_OLDEST = 120  # years
_CODE = re.compile(r"-?(9+[789]|888+|777+)|-[19]")  # as people type "no value" among numbers


@dataclass(frozen=True)
class NumberCheck:
    """The checks. What cannot be true is a fault if it `is_strict`, and else a caution."""

    spec: ColumnSpec
    notices: Notices
    is_strict: bool

    def labels(self, rows: Sequence[Row]) -> None:
        """Check numeric labels or times, before those are joined with their events."""
        if not self.spec.are_numbers:
            return
        for name in self.spec.targets:
            self._numbers(name, {row.slide_id: row.cell(name) for row in rows})
        name = self.spec.named.get("label", "label")
        if self.spec.event and not self._outcomes_have_times(name, rows):
            return
        if not self.spec.targets:
            self._numbers(name, {row.slide_id: row.label for row in rows})

    def covariates(self, rows: Sequence[Row]) -> None:
        """Check and describe each covariate, on the slides that have a label."""
        rows = [row for row in rows if row.label or any(map(row.cell, self.spec.targets))]
        for name in self.spec.covariates if rows else ():
            cells = {row.slide_id: row.cell(name) for row in rows}
            filled = [text for text in cells.values() if text]
            if not filled:
                self._impossible(
                    f"The covariate {name} is empty for all {len(rows)} labelled slides. Fill it "
                    "in, or leave it out of --covariates."
                )
            elif 2 * len(filled) < len(rows):
                self._odd(
                    f"The covariate {name} is empty for {len(rows) - len(filled)} of {len(rows)} "
                    "slides, so they will seem to add more to it than they do."
                )
            elif len(set(filled)) == 1 and len(filled) == len(rows) >= _MANY:
                self._odd(f"The covariate {name} is {filled[0]} for all slides, so tells nothing.")
            if all(re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", text) for text in filled):
                self._numbers(name, cells)

    def _outcomes_have_times(self, name: str, rows: Sequence[Row]) -> bool:
        """Whether the times are there whatever the outcome. If not, say so."""
        times: dict[str, list[str]] = {EVENT: [], CENSORED: []}
        outcomes = {(row.patient, row.cell(self.spec.event), row.label) for row in rows}
        for _, event, time in outcomes:
            if event:
                times[event].append(time)
        void = {event: [t for t in times[event] if is_void_time(t)] for event in times}
        share = {event: len(void[event]) / max(1, len(times[event])) for event in times}
        who = {EVENT: "patients with an event", CENSORED: "censored patients"}
        for event, other in ((CENSORED, EVENT), (EVENT, CENSORED)):
            count = len(void[event])
            excess = share[event] - share[other] if share[other] < 1 else share[event]
            if count < _FEW or excess <= 0.2:
                continue
            texts = some_of(sorted({text or "empty" for text in void[event]}))
            text = (
                f"{name} is {texts} for {count} of the {len(times[event])} {who[event]}, and for "
                f"{len(void[other])} of the {len(times[other])} {who[other]}, which would bias "
                "the scores. Give one column that has the time to the event or, for the "
                "censored, to the last follow-up."
            )
            if excess > 0.5:
                self._impossible(text)
                return False
            self._odd(text)
        if len(times[EVENT]) >= _MANY and not times[CENSORED]:
            self._odd(
                f"No patient is censored in {self.spec.event}. If those without an event were left "
                "out, the scores do not hold for new patients."
            )
        return True

    def _numbers(self, name: str, cells: Mapping[str, str]) -> None:
        """Print a column's range, and name the values that cannot belong with the others."""
        counts = Counter(text for text in cells.values() if text)
        if not counts:
            return
        texts = sorted(counts, key=float)
        empty = len(cells) - counts.total()
        gaps = f", and is empty for {empty} of {len(cells)} slides" if empty else ""
        log.info(f"{name} runs from {texts[0]} to {texts[-1]}{gaps}.")
        if codes := _codes(texts, counts):
            slides = some_of((slide for slide in cells if cells[slide] in codes), 3)
            self._impossible(
                f"{name} has {some_of(codes)} for {slides}, which looks like a code for no value. "
                "Empty those cells or, if they are true, give the column in another unit."
            )
        else:
            self._jumps(name, cells)

    def _jumps(self, name: str, cells: Mapping[str, str]) -> None:
        sizes = sorted({abs(float(text)) for text in cells.values() if text} - {0})
        for below, (low, high) in enumerate(pairwise(sizes), 1):
            jump = high / max(low, 1)
            is_impossible = jump >= _IMPOSSIBLE_JUMP or _is_past_any_age(name, low, high)
            is_impossible &= below >= _FEW
            if not (is_impossible or (jump >= _ODD_JUMP and below >= _MANY)):
                continue
            large = [slide for slide, text in cells.items() if text and abs(float(text)) >= high]
            examples = some_of((f"{cells[slide]} for {slide}" for slide in large), 3)
            text = (
                f"{name} has no value between {low:.12g} and {high:.12g}, and {len(large)} beyond: "
                f"{examples}. Look for a lost decimal point or a second unit. If they are true, "
                "rescale the column, as by a logarithm."
            )
            if is_impossible:
                self._impossible(text)
                return
            self._odd(text)

    def _impossible(self, text: str) -> None:
        if self.is_strict:
            self.notices.fault(text)
        else:
            self._odd(text)

    def _odd(self, text: str) -> None:
        self.notices.add(Notice("doubtful_numbers", text, severity="caution"))


def _codes(texts: list[str], counts: Counter[str]) -> list[str]:
    """Those of the sorted numbers, such as 999 or -1, that stand apart as codes for no value."""
    rest = [float(text) for text in texts if not _CODE.fullmatch(text)]
    if len(rest) < 2:
        return []
    low, high = rest[0], rest[-1]
    codes = []
    for text in filter(_CODE.fullmatch, texts):
        value = float(text)
        gap = max(low - value, value - high)
        is_far = gap > high - low and abs(value) > 1
        is_common = gap > 0 and abs(value) > 100 and counts[text] >= _MANY
        is_lone_negative = value < 0 < low and len(rest) >= _MANY
        if is_far or is_common or is_lone_negative:
            codes.append(text)
    return codes


def _is_past_any_age(name: str, low: float, high: float) -> bool:
    """Whether ages jump from adults' years to more than anyone lives, as from 79 to 405."""
    words = set(re.findall("[a-z]+", name.lower()))
    is_in_years = "age" in words and not words & {"days", "weeks", "months"}
    return is_in_years and 40 <= low <= _OLDEST and high > max(_OLDEST, 2 * low)
