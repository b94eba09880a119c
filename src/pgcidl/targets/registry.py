"""The kinds of target, and how a target is chosen, stored and read back."""

from dataclasses import asdict
from typing import Any

from pgcidl.formats import Record, as_record
from pgcidl.targets.base import Target
from pgcidl.targets.classes import Classes
from pgcidl.targets.grades import Grades

KINDS: list[type[Target]] = [Grades]  # each has an option; without any, the target is classes


def kind_of(values: Record) -> type[Target]:
    """The kind that these settings, or these stored values, turn on."""
    return next((kind for kind in KINDS if values.get(kind.option)), Classes)


def options_of(target: Target) -> dict[str, bool]:
    """The settings that choose this target's kind."""
    return {kind.option: type(target) is kind for kind in KINDS}


def stored_values(target: Target) -> dict[str, Any]:
    return {"task": target.family, **options_of(target), **asdict(target)}


def stored_target(values: Record) -> Target:
    return as_record(values, kind_of(values))
