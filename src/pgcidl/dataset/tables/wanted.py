"""Which columns of the label table a command wants, and what they must hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from pgcidl._errors import PgcidlError
from pgcidl._names import some_of, spelling_key
from pgcidl._options import as_list, as_names
from pgcidl.dataset.tables.columns import EXTRA, Chosen
from pgcidl.settings import OutcomeSettings, TableSettings

_OUTCOME = "label_column", "time_column", "event_column", "censored_column"


@dataclass(frozen=True)
class Wanted:
    """The table's own names of the columns. `chosen` is by our names, and `extra` ones keep theirs.

    For survival, the label is read from the time column, and `event` names the other one. Each of
    several `targets` is an extra column. A column that is `optional` may be absent.
    """

    named: Mapping[str, str] = field(default_factory=dict)
    targets: tuple[str, ...] = ()
    event: str = ""
    event_means_censored: bool = False
    are_numbers: bool = False
    covariates: tuple[str, ...] = ()
    optional: frozenset[str] = frozenset()

    @classmethod
    def of(cls, settings: TableSettings) -> Self:
        _check_outcome(settings)
        labels = as_list(settings.time_column or settings.label_column)
        event = settings.event_column or settings.censored_column or ""
        covariates = as_names(getattr(settings, "covariates", None)) or []
        _check_distinct([*labels, *filter(None, [event]), *covariates])
        names = {
            "slide_id": settings.slide_column,
            "label": labels[0] if labels else None,
            "patient_id": settings.patient_column,
            "site": settings.site_column,
            "split": settings.split_column,
        }
        return cls(
            named={column: name for column, name in names.items() if name},
            targets=tuple(labels) if len(labels) > 1 else (),
            event=event,
            event_means_censored=bool(settings.censored_column),
            are_numbers=settings.regression or bool(event),
            covariates=tuple(covariates),
        )

    @classmethod
    def for_model(cls, settings: TableSettings, task: str, columns: Mapping[str, Any]) -> Self:
        """For a trained model. Unless others are named, its own `columns` serve, if present."""
        is_named = any(getattr(settings, name) for name in _OUTCOME)
        if is_named and bool(settings.time_column) != (task == "survival"):
            flags = "--time-column and its event" if task == "survival" else "--label-column"
            raise PgcidlError(f"This is a model for {task}. Name its labels with {flags}.")
        if settings.regression and task != "regression":
            raise PgcidlError(f"This is a model for {task}. Leave out --regression.")
        own: dict[str, Any] = {} if is_named else {name: columns.get(name) for name in _OUTCOME}
        wanted = cls.of(replace(settings, regression=task == "regression", **own))
        if wanted.targets:
            raise PgcidlError("This model predicts one target. Give --label-column once.")
        covariates = tuple(columns.get("covariates", ()))
        optional = [EXTRA + name for name in covariates]
        optional += [] if is_named else ["label", EXTRA + wanted.event]
        return replace(wanted, covariates=covariates, optional=frozenset(optional))

    @property
    def chosen(self) -> Chosen:
        extra = *self.targets, *filter(None, [self.event]), *self.covariates
        return {**self.named, **{EXTRA + name: name for name in extra}}


def columns_of(settings: OutcomeSettings) -> dict[str, Any]:
    """The names of the columns that a model learnt from, for it to find them in a new table."""
    names = {name: next(iter(as_list(getattr(settings, name))), None) for name in _OUTCOME}
    columns = names | {"covariates": as_names(getattr(settings, "covariates", None))}
    return {name: value for name, value in columns.items() if value}


def _check_outcome(settings: OutcomeSettings) -> None:
    events = bool(settings.event_column) + bool(settings.censored_column)
    if events != bool(settings.time_column):
        raise PgcidlError(
            "Survival needs --time-column, and one of --event-column (1 means that it happened) "
            "and --censored-column (1 means that it did not)."
        )
    if settings.time_column and (settings.label_column or settings.regression):
        raise PgcidlError("With --time-column, leave out --label-column and --regression.")


def _check_distinct(names: list[str]) -> None:
    keys = list(map(spelling_key, names))
    if "" in keys:
        raise PgcidlError("A column's name is empty. Look for a comma too many.")
    if twice := {name: None for name, key in zip(names, keys, strict=True) if keys.count(key) > 1}:
        raise PgcidlError(
            f"The column {some_of(twice)} is named twice among the labels, the outcome and "
            "--covariates. Name each once."
        )
