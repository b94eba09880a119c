"""Which columns of a label table a command wants, and finding them in the table's header."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any, Self

from pgcidl._errors import PgcidlError
from pgcidl._names import MAX_NAME_BYTES, safe_name, some_of, spelling_key
from pgcidl._options import as_list, as_names
from pgcidl.settings import (
    EvaluateSettings,
    Names,
    OutcomeSettings,
    PredictSettings,
    StudySettings,
    TableSettings,
)

Chosen = Mapping[str, str]  # from --label-column and the like: our name -> the table's name
Lines = dict[int, list[str]]  # a file's non-empty rows: line number -> cells

EXTRA = "+"  # before the name of a column that has none of ours, such as a covariate's
LIKE_SPLIT = "?"  # before the name of a column that may hold the split, under another name
DEATH_TIME = "death_time"  # a further column of times, if the one that is named is of follow-up
FOLLOW_UP_TIME = "follow_up_time"  # one, if the one that is named is of the event
HEADER_WITHIN = 50  # non-empty rows; those above the header are titles
# Each column's own name, then what other tools call it; compared without case or punctuation.
SPELLINGS = {
    "slide_id": (
        *("slideid", "slide", "slidename", "filename", "file"),
        *("image", "imageid", "imagename", "wsi"),
    ),
    "label": ("label", "class", "type"),
    "patient_id": ("patientid", "patient", "caseid", "case"),
    "site": ("site", "centre", "center"),
    "path": ("path", "filepath", "slidepath"),
    "mpp": ("mpp", "micronsperpixel"),
    "split": ("split",),
    "fold": ("fold",),
}
OPTIONS = {
    "slide_id": "--slide-column",
    "label": "--label-column",
    "patient_id": "--patient-column",
    "site": "--site-column",
    "split": "--split-column",
}
_OUTCOME_SETTINGS = "label_column", "time_column", "event_column", "censored_column"
_ID_SETTINGS = {"slide_id": "slide_column", "patient_id": "patient_column", "site": "site_column"}
_EVENT_WORDS = "death|recurrence|relapse|progression"
_FOLLOW_UP_WORDS = "(?:last)?(?:followup|contact)|lastfu|lastknownalive"
_ASCII_MARKS = {code: None for code in range(1, 128) if not chr(code).isalnum()}


@dataclass(frozen=True)
class ColumnSpec:
    """The columns that a command wants. An extra column is known by `EXTRA` and its own name."""

    named: Chosen = field(default_factory=dict)  # for survival, the label is the time
    targets: tuple[str, ...] = ()  # extra columns, if there are several
    event: str = ""  # an extra column, for survival
    event_means_censored: bool = False
    are_numbers: bool = False
    covariates: tuple[str, ...] = ()
    optional: frozenset[str] = frozenset()  # may be absent
    remembered: Chosen = field(default_factory=dict)  # by a model; if absent, usual names serve
    is_label_fixed: bool = False  # by a model; nothing stands in for it
    other_targets: tuple[str, ...] = ()  # of the models that the same command applies
    classes: tuple[str, ...] = ()  # these are labels, even if one looks like a mark for no value
    is_for_model: bool = False  # that is already trained
    has_given_splits: bool = False  # from --splits

    @classmethod
    def of(
        cls, table: TableSettings, outcome: OutcomeSettings, covariates: Names | None = None
    ) -> Self:
        """The columns that the options name."""
        _check_outcome(table, outcome)
        labels = as_list(outcome.time_column or table.label_column)
        event = outcome.event_column or outcome.censored_column or ""
        covariates = as_names(covariates) or []
        _check_distinct([*labels, event, *covariates] if event else [*labels, *covariates])
        if len(labels) > 1:
            _check_folder_names(labels)
        names = {
            "slide_id": table.slide_column,
            "label": labels[0] if labels else None,
            "patient_id": table.patient_column,
            "site": table.site_column,
            "split": table.split_column,
        }
        return cls(
            named={column: name for column, name in names.items() if name},
            targets=tuple(labels) if len(labels) > 1 else (),
            event=event,
            event_means_censored=bool(outcome.censored_column),
            are_numbers=outcome.regression or bool(event),
            covariates=tuple(covariates),
        )

    @classmethod
    def for_model(
        cls,
        settings: PredictSettings | EvaluateSettings,
        task: str,
        columns: Mapping[str, Any],
        classes: Sequence[str] = (),
    ) -> Self:
        """The columns that the options name, or else those that a model has from `columns_of`."""
        is_named = any(settings.options()[name] for name in _OUTCOME_SETTINGS)
        if is_named and bool(settings.outcome.time_column) != (task == "survival"):
            flags = "--time-column and its event" if task == "survival" else "--label-column"
            raise PgcidlError(f"This is a model for {task}. Name its labels with {flags}.")
        if settings.outcome.regression and task != "regression":
            raise PgcidlError(f"This is a model for {task}. Leave out --regression.")
        remembered = {ours: columns[name] for ours, name in _ID_SETTINGS.items() if name in columns}
        outcome = {name: columns[name] for name in _OUTCOME_SETTINGS if name in columns}
        if is_named:
            outcome = {}
        elif columns.get("accepts_usual_label"):
            remembered["label"] = outcome.pop("label_column")
        settings = settings.changed(regression=task == "regression", **outcome)
        spec = cls.of(settings.table, settings.outcome)
        if spec.targets:
            raise PgcidlError("This model predicts one target. Give --label-column once.")
        covariates = tuple(columns.get("covariates", ()))
        optional = [EXTRA + name for name in covariates]
        if not is_named:
            optional += ["label", EXTRA + spec.event]
        return replace(
            spec,
            covariates=covariates,
            optional=frozenset(optional),
            remembered=remembered,
            is_label_fixed=bool(outcome),
            classes=tuple(classes),
            is_for_model=True,
        )

    def for_header(self, header: Sequence[str]) -> Self:
        """Name the remembered columns that are in the header, as the options did in training."""
        found = {ours: name for ours, name in self.remembered.items() if has_column(header, name)}
        return replace(self, named={**found, **self.named})

    @property
    def chosen(self) -> Chosen:
        extra = [*self.targets, self.event, *self.covariates]
        return {**self.named, **{EXTRA + name: name for name in extra if name}}


def columns_of(settings: StudySettings, *, is_one_of_several: bool) -> dict[str, Any]:
    """The names of the columns that a model learnt from, for it to find them in a new table."""
    columns: dict[str, Any] = {}
    for name in (*_OUTCOME_SETTINGS, *_ID_SETTINGS.values()):
        if values := as_list(settings.options()[name]):
            columns[name] = values[0]
    if covariates := as_names(settings.target.covariates):
        columns["covariates"] = covariates
    # Only for a lone target of classes is a column called "label" likely to hold its labels.
    if settings.table.label_column and not (is_one_of_several or settings.outcome.regression):
        columns["accepts_usual_label"] = True
    return columns


def _check_outcome(table: TableSettings, settings: OutcomeSettings) -> None:
    events = [name for name in (settings.event_column, settings.censored_column) if name]
    if len(events) != (1 if settings.time_column else 0):
        raise PgcidlError(
            "Survival needs --time-column, and one of --event-column (1 means that it happened) "
            "and --censored-column (1 means that it did not)."
        )
    if settings.time_column and (table.label_column or settings.regression):
        raise PgcidlError("With --time-column, leave out --label-column and --regression.")


def _check_distinct(names: list[str]) -> None:
    keys = [spelling_key(name) for name in names]
    if "" in keys:
        raise PgcidlError("A column's name is empty. Look for a comma too many.")
    if twice := [name for name in dict.fromkeys(names) if keys.count(spelling_key(name)) > 1]:
        raise PgcidlError(
            f"The column {some_of(twice)} is named twice among the labels, the outcome and "
            "--covariates. Name each once."
        )


def _check_folder_names(targets: list[str]) -> None:
    for name in targets:
        if len(os.fsencode(safe_name(name))) > MAX_NAME_BYTES:
            raise PgcidlError(
                f"The column {name[:40]}… has too long a name for its target's folder. Shorten it "
                f"to {MAX_NAME_BYTES} bytes, of which a mark such as / or % takes three."
            )


def plain(name: str) -> str:
    """A name in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def _all_plain(cells: Sequence[str]) -> list[str]:
    """`plain` of each cell. One call on all their text is many times faster for a wide table."""
    text = "\0".join(cells).lower()
    if not text.isascii() or text.count("\0") != len(cells) - 1:
        return list(map(plain, cells))
    return text.translate(_ASCII_MARKS).split("\0")


def has_column(header: Sequence[str], name: str) -> bool:
    return plain(name) in _all_plain(header)


def find_header(lines: Lines, choices: Sequence[Chosen]) -> tuple[list[int], int]:
    """Score and line number of the first row that names the most known columns; [], 0 if none.

    The score has a count for each of the `choices` of names, so that later ones break ties. After
    those, a row that starts with # gives way: cBioPortal has four such rows above its header.
    """
    known = {"train", *chain(*SPELLINGS.values())}
    known.update(plain(name) for chosen in choices for name in chosen.values())
    scores: dict[int, list[int]] = {0: []}
    for line, cells in islice(lines.items(), HEADER_WITHIN):
        if known.isdisjoint(_all_plain(cells)):
            continue
        found = [_candidates(cells, chosen) for chosen in choices]
        if is_split_header(cells):
            scores[line] = [2 for _ in choices]  # as good as slide_id and label
        elif {"slide_id", "patient_id", "path"} & set(chain(*found)):
            scores[line] = [len(columns) for columns in found]
    comments = {line for line in scores if line and lines[line][0].startswith("#")}
    best = max(scores, key=lambda line: (scores[line], line not in comments))
    return scores[best], best


def is_split_header(header: list[str]) -> bool:
    """Whether this heads a CLAM or TransMIL split file: a column for each split, and no label."""
    names = set(_all_plain(header))
    ours = {name for column in SPELLINGS if column != "slide_id" for name in SPELLINGS[column]}
    return "train" in names and bool(names & {"val", "test"}) and not names & ours


def find_columns(table: str, header: list[str], chosen: Chosen) -> dict[str, int]:
    """Position of each known column in the header. Two candidates for one column are an error."""
    found = _candidates(header, chosen)
    ambiguities = []
    for ours, positions in found.items():
        names = [repr(header[at]) for at in positions]
        if len(names) > 1:
            can_choose = ours in OPTIONS and len(set(names)) > 1
            remedy = f"Choose with {OPTIONS[ours]}" if can_choose else "Rename all but one"
            ambiguities.append(
                f"In {table}, {' and '.join(names)} could each be the "
                f"{ours.removeprefix(EXTRA)} column. {remedy}."
            )
    if ambiguities:
        raise PgcidlError("\n".join(ambiguities))
    return {ours: positions[0] for ours, positions in found.items()}


def find_second_time(header: list[str], time: str) -> dict[str, int]:
    """The position of the column that has the other outcome's times, if there is just one.

    Its name differs only in the outcome, so the unit is the same: days_to_death has
    days_to_last_follow_up. What comes before a dot, as the GDC's "diagnoses.", is passed over.
    """
    partners = (
        (FOLLOW_UP_TIME, _EVENT_WORDS, _FOLLOW_UP_WORDS),
        (DEATH_TIME, _FOLLOW_UP_WORDS, "death"),
    )
    for column, words, other_words in partners:
        parts = re.split(words, plain(_without_prefix(time)))
        if len(parts) != 2:
            continue
        partner = re.compile(f"{parts[0]}(?:{other_words}){parts[1]}")
        names = [plain(_without_prefix(name)) for name in header]
        found = [at for at, name in enumerate(names) if partner.fullmatch(name)]
        if len(found) == 1:
            return {column: found[0]}
    return {}


def _without_prefix(name: str) -> str:
    """R writes days.to.death, so only a name with one dot has a prefix."""
    return name.partition(".")[2] if name.count(".") == 1 and "_" in name else name


def _candidates(header: list[str], chosen: Chosen) -> dict[str, list[int]]:
    """Candidate positions of each column: by its chosen or own name, or else by other spellings."""
    names = _all_plain(header)
    taken = {plain(name) for column, name in chosen.items() if column in SPELLINGS}
    found = {}
    for column in {**SPELLINGS, **chosen}:
        given = chosen.get(column)
        # The option names the patients' column in one table. Another may have a usual name for it.
        if given and (column != "patient_id" or plain(given) in names):
            exact = [at for at, cell in enumerate(header) if cell == given.strip()]
            similar = {plain(given)} - {""}
        else:
            first, *others = SPELLINGS[column]
            exact = [at for at, name in enumerate(names) if name == first]
            similar = set(others) - taken
        found[column] = exact or [at for at, name in enumerate(names) if name in similar]
    return {column: positions for column, positions in found.items() if positions}
