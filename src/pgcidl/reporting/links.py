"""Links between the summary of several runs and each run's own report.

A report may be mailed alone, and a page cannot see what is beside it, except by loading an image.
So a hidden image marks each folder, and `links.js` makes a link once that has loaded.
"""

from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from pgcidl._atomic import write_text
from pgcidl.runs.layout import RUN_FILE, TARGETS_FOLDER

_MARK_FILE = ".report.svg"
_MARK = '<svg xmlns="http://www.w3.org/2000/svg" width="1" height="1"/>\n'


def link_runs(summary: Path, runs: Mapping[str, Path]) -> dict[str, str]:
    """Mark a summary's folder, and return the address of each run's folder from it."""
    write_text(summary / _MARK_FILE, _MARK)
    return {name: quote(run.relative_to(summary).as_posix()) for name, run in runs.items()}


def link_summary(run: Path) -> str:
    """If a run may be one of several, mark its folder and return the address of their summary's."""
    parent = run.resolve().parent
    is_target = parent.name == TARGETS_FOLDER
    if not (is_target or (parent / RUN_FILE).is_file()):
        return ""
    write_text(run / _MARK_FILE, _MARK)
    return "../.." if is_target else ".."
