"""Running a workflow under torchrun: rank 0 runs it, and the other ranks encode tiles for it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from pgcidl._errors import FirstRankError
from pgcidl._launch import ranks
from pgcidl.compute import distributed
from pgcidl.compute.runtime import running_on
from pgcidl.settings import ComputeSettings

S = TypeVar("S", bound=ComputeSettings)
R = TypeVar("R")


def on_first_rank(workflow: Callable[[S], R]) -> Callable[[S], R]:
    """Make every rank return the result of rank 0, or fail with it."""

    @functools.wraps(workflow)
    def call(settings: S) -> R:
        if ranks().world_size == 1:
            return workflow(settings)
        if ranks().rank:
            return _serve(ComputeSettings(device=settings.device, workers=settings.workers))
        try:
            result = workflow(settings)
        except Exception as error:
            distributed.release(FirstRankError(str(error)))
            raise
        distributed.release(result)
        return result

    return call


def _serve(settings: ComputeSettings) -> Any:
    with running_on(settings) as runtime:
        outcome = distributed.serve(runtime.device, runtime.workers)
    if isinstance(outcome, FirstRankError):
        raise outcome
    return outcome
