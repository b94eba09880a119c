"""`pgcidl list`."""

import inspect

from pgcidl._options import command
from pgcidl.encoders.registry import DEFAULT_ENCODER, PRESETS
from pgcidl.models.registry import ALIASES, MODELS
from pgcidl.settings import ListSettings

Rows = tuple[tuple[str, ...], ...]


@command(ListSettings)
def list(settings: ListSettings) -> tuple[Rows, Rows]:
    """A table of the models, and one of the encoders."""
    defaults = ALIASES["pgcidl"], DEFAULT_ENCODER

    def marked(name: str) -> str:
        return f"{name} (default)" if name in defaults else name

    def summary(kind: type) -> str:
        return (inspect.getdoc(kind) or "").partition("\n")[0]

    models = ((marked(name), summary(kind)) for name, kind in MODELS.items())
    encoders = ((marked(name), str(spec.tiling), spec.licence) for name, spec in PRESETS.items())
    return (("--model", "What it is"), *models), (("--encoder", "Tiles", "Licence"), *encoders)
