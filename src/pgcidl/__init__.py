"""Whole-slide images and one label per slide in; a classifier, held-out metrics and maps out.

The names in `__all__` are the whole public interface. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from pgcidl._errors import PgcidlError
from pgcidl._launch import let_idle_threads_sleep as _let_idle_threads_sleep

if TYPE_CHECKING:
    from pgcidl.models.registry import create_model, list_models
    from pgcidl.workflows.compare import compare
    from pgcidl.workflows.evaluate import evaluate
    from pgcidl.workflows.explore import explore
    from pgcidl.workflows.extract import extract
    from pgcidl.workflows.inspect import inspect
    from pgcidl.workflows.load import load
    from pgcidl.workflows.predict import predict
    from pgcidl.workflows.train import train

__all__ = [
    "PgcidlError",
    "compare",
    "create_model",
    "evaluate",
    "explore",
    "extract",
    "inspect",
    "list_models",
    "load",
    "predict",
    "train",
]

_let_idle_threads_sleep()


def __getattr__(name: str) -> Any:
    """Import on first use, so that `pgcidl --help` does not wait for PyTorch."""
    if name not in __all__:
        raise AttributeError(f"module 'pgcidl' has no attribute {name!r}")
    module = "models.registry" if name in ("create_model", "list_models") else f"workflows.{name}"
    return getattr(importlib.import_module(f"pgcidl.{module}"), name)


def __dir__() -> list[str]:
    return __all__
