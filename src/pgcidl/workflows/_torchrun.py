"""Under torchrun, the first process runs a workflow and the others encode for it."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

from pgcidl._errors import LeaderError
from pgcidl._launch import ranks
from pgcidl.compute.distributed import release, serve
from pgcidl.workflows._result import Result
from pgcidl.workflows._runtime import Machine, running_on

P = ParamSpec("P")


def shared(workflow: Callable[P, Result]) -> Callable[P, Result]:
    """Every process returns the first one's result."""

    @functools.wraps(workflow)
    def call(*args: P.args, **kwargs: P.kwargs) -> Result:
        if ranks().world_size == 1:
            return workflow(*args, **kwargs)
        if ranks().rank != 0:
            return _follow(kwargs)
        try:
            result = workflow(*args, **kwargs)
        except Exception as error:
            release(LeaderError(str(error)))
            raise
        release(result)
        return result

    return call


def _follow(settings: dict[str, Any]) -> Result:
    machine = Machine(settings.get("device", "auto"), settings.get("workers"))
    with running_on(machine) as runtime:
        outcome = serve(runtime.device, runtime.workers)
    if isinstance(outcome, LeaderError):
        raise outcome
    assert isinstance(outcome, Result)
    return outcome
