"""The types of the public functions' arguments, and their checking.

A workflow's signature is the one definition of its settings, for Python, flags and TOML alike.
"""

import difflib
import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, ParamSpec, Protocol, TypeVar, runtime_checkable

from pydantic import ConfigDict, Field, ValidationError, validate_call

from pgcidl._errors import PgcidlError
from pgcidl._launch import ranks
from pgcidl._units import MAX_MPP, MIN_MPP, Microns, StainMethod, TilePx, Tiling


@runtime_checkable
class Module(Protocol):
    """An `nn.Module`, known without importing PyTorch."""

    def state_dict(self) -> Any: ...


PathLike = Path | str
EncoderChoice = PathLike | Module
Inputs = PathLike | Sequence[PathLike]
Count = Annotated[int, Field(ge=1, strict=True)]
Seed = Annotated[int, Field(ge=0, lt=2**32, strict=True)]
TileUm = Annotated[float, Field(gt=0, le=100_000)]
TileSide = Annotated[int, Field(ge=8, le=2048, strict=True)]
Mpp = Annotated[float, Field(ge=MIN_MPP, le=MAX_MPP)]
Share = Annotated[float, Field(gt=0, lt=1)]
Rate = Annotated[float, Field(gt=0, le=1)]
Amount = Annotated[float, Field(ge=0)]
Maps = Literal["all", "errors", "none"]

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")


def checked(workflow: Callable[P, R]) -> Callable[P, R]:
    """Check the arguments against the annotations, and report faults as `PgcidlError`."""
    config = ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)
    validated = validate_call(workflow, config=config)  # type: ignore[call-overload]
    names = list(inspect.signature(workflow).parameters)

    @functools.wraps(workflow)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return validated(*args, **kwargs)
        except ValidationError as error:
            raise PgcidlError(_describe(error, names)) from error

    return call


def _describe(error: ValidationError, names: list[str]) -> str:
    faults: dict[str, str] = {}
    for fault in error.errors():
        where = fault["loc"][0]
        name = names[min(where, len(names) - 1)] if isinstance(where, int) else where
        if name not in names:
            close = difflib.get_close_matches(name, names, n=1)
            remedy = f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(names)}."
            message = f"There is no setting named {name!r}. {remedy}"
        elif fault["type"].startswith("missing"):
            message = f"The setting {name} is required."
        else:
            message = f"--{name.replace('_', '-')} cannot be {fault['input']!r}. {fault['msg']}."
        faults.setdefault(name, message)
    return "\n".join(faults.values())


def as_path(path: PathLike) -> Path:
    return Path(path).expanduser()


def as_paths(inputs: Inputs) -> list[Path]:
    return [as_path(path) for path in ([inputs] if isinstance(inputs, Path | str) else inputs)]


def as_names(names: str | Sequence[str] | None) -> list[str] | None:
    listed = names.split(",") if isinstance(names, str) else names
    return [name.strip() for name in listed] if listed else None


class FromArguments:
    """A dataclass whose fields are named as a workflow's arguments are."""

    @classmethod
    def among(cls: type[T], arguments: Mapping[str, Any]) -> T:
        names = (field.name for field in fields(cls))  # type: ignore[arg-type]
        return cls(**{name: arguments[name] for name in names if name in arguments})


@dataclass(frozen=True)
class TileOptions(FromArguments):
    tile_um: float | None = None
    tile_px: int | None = None
    keep_ink: bool = False
    stain: StainMethod | None = None

    def over(self, default: Tiling) -> Tiling:
        return Tiling(
            Microns(self.tile_um) if self.tile_um else default.tile_um,
            TilePx(self.tile_px or default.tile_px),
            self.keep_ink or default.keep_ink,
            self.stain or default.stain,
        )


def worker_count(workers: int | None) -> int:
    """By default the cores that this job may use, which on a cluster are not all the machine's."""
    if workers is not None:
        return workers
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, (cores or 1) // ranks().local_world_size)
