"""Everything that a user's program can rely on, as one line of text for each fact."""

import dataclasses
import inspect
import re
from pathlib import Path

import typer

import pgcidl
from pgcidl.cli.app import app
from pgcidl.comparison.specs import GROUPS
from pgcidl.encoders import presets
from pgcidl.inference.answer import SlideAnswer
from pgcidl.models.registry import MODELS
from pgcidl.runs.result import Result
from pgcidl.viewer.routes import Routes
from pgcidl.workflows.load import Model
from pgcidl.workflows.results import Results


def python_names():
    for name in pgcidl.__all__:
        yield f"python {name}"
        if inspect.isclass(function := getattr(pgcidl, name)):
            continue
        for position, parameter in enumerate(inspect.signature(function).parameters.values()):
            fact = f"python {name} parameter {parameter.name}"
            yield fact
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                yield f"{fact} at position {position}"
            if parameter.default is not parameter.empty:
                yield f"{fact} defaults to {parameter.default!r}"
    yield from (f"python result has {field.name}" for field in dataclasses.fields(Result))
    for name, kind in (("result", Results), ("model", Model), ("answer", SlideAnswer)):
        assigned = re.findall(r"self\.([a-z]\w*):", inspect.getsource(kind))
        public = (own for own in (*vars(kind), *assigned) if not own.startswith("_"))
        yield from (f"python {name} has {own}" for own in public)
    for method in (Model.__call__, Model.vectors):
        names = list(inspect.signature(method).parameters)[1:]
        yield from (f"python model {method.__name__} parameter {name}" for name in names)


def commands():
    group = typer.main.get_command(app)
    yield from (f"command {flag}" for option in group.params for flag in option.opts)
    for name, command in group.commands.items():
        yield f"command {name}"
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        for position, argument in enumerate(arguments):
            many = " and the rest" * (argument.nargs == -1)
            yield f"command {name} argument {argument.name} at position {position}{many}"
        for option in (p for p in command.params if p not in arguments):
            for flag in (*option.opts, *option.secondary_opts):
                yield f"command {name} {flag}{'' if option.is_flag else ' VALUE'}"
                if option.multiple:
                    yield f"command {name} {flag} may be repeated"
                if not option.required:
                    yield f"command {name} {flag} may be left out"


def routes():
    (mount,) = Routes(Path(), [], None, None).app("").routes
    for route in mount.routes:
        for method in sorted(getattr(route, "methods", ["GET"])):
            yield f"route {method} {route.path or '/'}"


def choices():
    yield from (f"model {name}" for name in pgcidl.list_models())
    for name, model in MODELS.items():
        yield from (f"model {name} option {option}" for option in vars(model.Options()))
    yield from (f"group of models {name}" for name in GROUPS)
    yield from (f"encoder {spec.name}" for spec in presets.ALL)


def surface():
    return [*python_names(), *commands(), *routes(), *choices()]


if __name__ == "__main__":
    print(*surface(), sep="\n")
