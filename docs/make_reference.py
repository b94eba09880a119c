"""Write the second part of reference.md from the options' declarations and the public docstrings.

The first part, down to `MARK`, is edited by hand and kept.
"""

import inspect
from pathlib import Path

import pgcidl
from pgcidl.results.arrays import MapArrays
from pgcidl.settings import COMMANDS
from pgcidl.workflows.load import Model
from pgcidl.workflows.results import Result
from pgcidl.workflows.slide_answers import BagAnswer, SlideAnswer

PAGE = Path(__file__).with_name("reference.md")
MARK = (
    "<!-- `python docs/make_reference.py` writes all below this line. "
    "Edit only what is above it. -->\n"
)
ARRAYS = "map", "fine_map", "to_anndata"
OPTIONS = "## Commands\n\nIn Python, an option has `_` for `-`, and a flag is `True`.\n"


def command(name: str) -> str:
    lines = [f"### pgcidl {name}", "", COMMANDS[name].__doc__, ""]
    declared = COMMANDS[name].declarations()
    if declared:
        lines += ["| Option | Meaning |", "|---|---|"]
    for declaration in declared.values():
        option = declaration.option
        usage = option.metavar if option.argument else f"{declaration.flag} {option.metavar}"
        if option.is_python_only:
            usage = f"{declaration.name}="
        lines.append(f"| `{usage.strip()}` | {declaration.help} |")
    return "\n".join(lines).rstrip() + "\n"


def documented(name: str, thing: object) -> str:
    text = inspect.getdoc(thing)
    if name.removeprefix("pgcidl.") in COMMANDS:  # its parameters are the command's options
        text = text.partition("Parameters\n")[0] + "Returns\n" + text.partition("\nReturns\n")[2]
    return f"### {name}\n\n```text\n{text}\n```\n"


def reference() -> str:
    things = {f"pgcidl.{name}": getattr(pgcidl, name) for name in pgcidl.__all__} | {
        "model(...)": Model.__call__,
        "model.vectors": Model.vectors,
        "The answer": SlideAnswer,
        **{f"answer.{n}": getattr(SlideAnswer, n) for n in ("plot", *ARRAYS)},
        "A patient's answer": BagAnswer,
        "A map as arrays": MapArrays,
        "The result": Result,
        **{f"result.{n}": getattr(Result, n) for n in ("predictions", "measurements", "plot")},
        **{f"result.{n}": getattr(Result, n) for n in ARRAYS},
    }
    python = (documented(name, thing) for name, thing in things.items())
    by_hand, _ = PAGE.read_text(encoding="utf-8").split(MARK)
    return "\n".join([by_hand + MARK, OPTIONS, *map(command, COMMANDS), "## Python\n", *python])


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
