"""`pgcidl list`."""

import inspect

from pgcidl._options import command
from pgcidl.encoders.registry import PRESETS
from pgcidl.models.registry import MODELS
from pgcidl.settings import ListSettings

Rows = tuple[tuple[str, ...], ...]


@command(ListSettings)
def list(settings: ListSettings) -> tuple[Rows, Rows]:
    """A table of the models, and one of the encoders."""
    models = (
        (name, (inspect.getdoc(kind) or "").partition("\n")[0]) for name, kind in MODELS.items()
    )
    encoders = ((name, str(spec.tiling), spec.licence) for name, spec in PRESETS.items())
    return (("--model", "What it is"), *models), (("--encoder", "Tiles", "Licence"), *encoders)
