import re
import runpy
import shlex

import nbformat
import pytest
import typer
from nbclient import NotebookClient
from support import ROOT

from pgcidl.cli.app import app
from pgcidl.settings import COMMANDS

DOCS = ROOT / "docs"


def test_the_reference_is_current():
    wanted = runpy.run_path(DOCS / "make_reference.py")["reference"]()
    assert (DOCS / "reference.md").read_text() == wanted, "run python docs/make_reference.py"


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda p: p.name
)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", own).replace(" ", "-").lower() for own in headings
            ]


def documented_commands():
    for page in (ROOT / "README.md", *DOCS.glob("*.md")):
        for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
            yield from re.findall(r"^pgcidl (.*)", block, re.MULTILINE)


def test_every_command_in_the_manual_gives_its_workflow_the_values_as_typed():
    commands = typer.main.get_command(app).commands
    lines = [*documented_commands()]
    assert len(lines) > 30
    for name, *words in (shlex.split(line, comments=True) for line in lines):
        given = commands[name].make_context(name, list(words)).params
        for option, declared in COMMANDS[name].declarations().items():
            if isinstance(given[option], list | tuple) and given[option]:
                assert declared.option.repeats, option


def test_the_tutorial_notebook_runs_and_draws(tmp_path):
    notebook = nbformat.read(DOCS / "tutorial.ipynb", 4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())
    ]
    assert sum("image/png" in data for data in shown) == 2
