"""The kinds of target, and how a target is chosen, stored and read back."""

from dataclasses import asdict
from typing import Any

from pgcidl.formats import Record, as_record
from pgcidl.settings import TargetSettings
from pgcidl.targets.base import Target
from pgcidl.targets.classes import Classes
from pgcidl.targets.grades import Grades
from pgcidl.targets.regression import Regression
from pgcidl.targets.survival import Survival

# Each kind by the setting that chooses it. Without any of them, the target is classes.
KINDS: dict[str, type[Target]] = {
    "time_column": Survival,
    "regression": Regression,
    "ordinal": Grades,
}


def kind_of(settings: TargetSettings) -> type[Target]:
    return next((kind for option, kind in KINDS.items() if getattr(settings, option)), Classes)


def options_of(target: Target) -> dict[str, bool]:
    """The switches that choose this target's kind."""
    return {option: type(target) is KINDS[option] for option in ("ordinal", "regression")}


def stored_values(target: Target) -> dict[str, Any]:
    return {"task": target.family, "ordinal": isinstance(target, Grades), **asdict(target)}


def stored_target(values: Record) -> Target:
    by_task = {kind.family: kind for kind in KINDS.values()} | {Classes.family: Classes}
    kind: type[Target] = (
        Grades if values.get("ordinal") else by_task[values.get("task", Classes.family)]
    )
    return as_record(values, kind)
