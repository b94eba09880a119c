"""Under torchrun, the first process runs a workflow and the others encode for it."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

from pydantic import TypeAdapter

from pgcidl._errors import LeaderError
from pgcidl._launch import place
from pgcidl.compute.link import LEADER, connect
from pgcidl.compute.team import dismiss, follow
from pgcidl.workflows._result import Result
from pgcidl.workflows._runtime import Machine, running_on

P = ParamSpec("P")


def shared(workflow: Callable[P, Result]) -> Callable[P, Result]:
    """Every process returns the first one's result."""

    @functools.wraps(workflow)
    def call(*args: P.args, **kwargs: P.kwargs) -> Result:
        if place().processes == 1:
            return workflow(*args, **kwargs)
        if place().rank != LEADER:
            return _follow(kwargs)
        link = connect()
        try:
            result = workflow(*args, **kwargs)
        except Exception as error:
            if not link.mid_exchange:  # otherwise they learn of it when this process ends
                dismiss(link, {"error": str(error)})
            raise
        dismiss(link, {"result": TypeAdapter(Result).dump_python(result, mode="json")})
        return result

    return call


def _follow(settings: dict[str, Any]) -> Result:
    machine = Machine(settings.get("device", "auto"), settings.get("workers"))
    with running_on(machine) as runtime:
        outcome = follow(connect(), runtime.device, runtime.workers)
    if "error" in outcome:
        raise LeaderError(outcome["error"])
    return TypeAdapter(Result).validate_python(outcome["result"])
