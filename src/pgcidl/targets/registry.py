"""The kinds of target, and how a target is chosen, stored and read back."""

from dataclasses import asdict
from typing import Any

from pgcidl._errors import PgcidlError
from pgcidl.formats import Record, as_record
from pgcidl.settings import StudySettings
from pgcidl.targets.base import Labels, Target
from pgcidl.targets.classes import Classes, Grades
from pgcidl.targets.regression import Numbers
from pgcidl.targets.survival import Outcomes

# Each kind by the option that chooses it. Without any of them, the labels are classes.
KINDS: dict[str, type[Labels]] = {
    "time_column": Outcomes,
    "regression": Numbers,
    "ordinal": Grades,
}


def kind_of(settings: StudySettings) -> type[Labels]:
    options = settings.options()
    return next((kind for option, kind in KINDS.items() if options[option]), Classes)


def check_target_options(settings: StudySettings) -> None:
    """Refuse options that belong to another kind."""
    kind = kind_of(settings)
    for name, value in settings.target.options().items():
        if not value or name in (*kind.options, "covariates"):
            continue
        flag = f"--{name.replace('_', '-')}"
        if kind.is_number and name in Grades.options:
            raise PgcidlError(f"{flag} is for classes, not for {kind.family}. Leave it out.")
        needed = next(option for option, other in KINDS.items() if name in other.options)
        raise PgcidlError(f"{flag} needs --{needed.replace('_', '-')}.")


def stored_values(target: Target) -> dict[str, Any]:
    labels = target.labels
    return {"task": labels.family, "ordinal": isinstance(labels, Grades), **asdict(labels)}


def stored_target(values: Record) -> Target:
    by_task = {kind.family: kind for kind in KINDS.values()} | {Classes.family: Classes}
    kind: type[Labels] = Grades if values["ordinal"] else by_task[values["task"]]
    return as_record(values, kind).target()
