import re
import runpy
import shlex
import tomllib

import nbformat
import pytest
import typer
from nbclient import NotebookClient
from support import ROOT

from pgcidl.cli.app import app
from pgcidl.settings import COMMANDS

DOCS = ROOT / "docs"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.glob("*.md"))]


def test_the_reference_is_current():
    wanted = runpy.run_path(DOCS / "make_reference.py")["reference"]()
    assert (DOCS / "reference.md").read_text() == wanted, "run python docs/make_reference.py"


def anchors_of(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_one_place(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            assert anchors_of(target).count(anchor) == 1, f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    listed = re.findall(
        r"^\| \[.*?\]\(docs/(.*?)\)", (ROOT / "README.md").read_text(), re.MULTILINE
    )
    assert sorted(listed) == sorted(page.name for page in DOCS.glob("*.md"))


def test_every_page_that_the_code_names_exists():
    sources = [*ROOT.glob("src/**/*.py"), *ROOT.glob("benchmarks/*.py"), *ROOT.glob("recipes/*")]
    named = {name for path in sources for name in re.findall(r"docs/(\S+\.md)", path.read_text())}
    assert named
    assert named <= {page.name for page in DOCS.glob("*.md")}


def test_the_changelog_and_the_citation_have_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == version
    assert f"\nversion: {version}\n" in (ROOT / "CITATION.cff").read_text()


def documented_commands():
    for page in PAGES:
        for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
            yield from re.findall(r"^pgcidl (.*)", block, re.MULTILINE)


def test_every_command_in_the_manual_gives_its_workflow_the_values_as_typed():
    commands = typer.main.get_command(app).commands
    lines = [*documented_commands()]
    assert len(lines) > 30
    for name, *words in (shlex.split(line, comments=True) for line in lines):
        given = commands[name].make_context(name, list(words)).params
        for option, declared in COMMANDS[name].declarations().items():
            if isinstance(given.get(option), list | tuple) and len(given[option]) > 1:
                assert declared.option.repeats, option


def test_the_tutorial_notebook_runs_and_draws(tmp_path):
    notebook = nbformat.read(DOCS / "tutorial.ipynb", 4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())
    ]
    assert sum("image/png" in data for data in shown) == 2
