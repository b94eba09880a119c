import re
import runpy

import nbformat
import pytest
from nbclient import NotebookClient
from support import ROOT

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


def test_the_tutorial_notebook_runs_and_draws(tmp_path):
    notebook = nbformat.read(DOCS / "tutorial.ipynb", 4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())
    ]
    assert sum("image/png" in data for data in shown) == 2
