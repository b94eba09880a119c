"""Finding a slide's scale in µm/px: stated by the file or given by the user, never guessed."""

import math

from pgcidl._errors import SlideError
from pgcidl._units import MAX_MPP, MIN_MPP

_SQUARE_TOLERANCE = 0.02
_REMEDY = "Give the true value with --slide-mpp or an mpp column."


def resolve_mpp(
    name: str, stated: tuple[float, float] | None, override: float | None, fallback: float | None
) -> float:
    """Return `override` if given, else the `stated` µm/px if plausible, else `fallback`."""
    if override is not None:
        return override
    if stated is not None and all(MIN_MPP <= value <= MAX_MPP for value in stated):
        x, y = stated
        if not math.isclose(x, y, rel_tol=_SQUARE_TOLERANCE):
            raise SlideError(
                "bad_scale",
                f"{name} states {x:.4g} µm/px across and {y:.4g} down. Export it with square "
                "pixels or, if one figure is wrong, give the true value in an mpp column.",
            )
        return (x + y) / 2
    if fallback is not None:
        return fallback
    if stated is None:
        raise SlideError("no_scale", f"{name} does not state its µm/px. {_REMEDY}")
    value = next(value for value in stated if not MIN_MPP <= value <= MAX_MPP)
    kind = "a print resolution" if value > MAX_MPP else "finer than any light microscope"
    raise SlideError("bad_scale", f"{name} states {value:.4g} µm/px, which is {kind}. {_REMEDY}")
