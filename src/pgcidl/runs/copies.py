"""A copy of a run's results, which `evaluate --out` scores in place of the run itself."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pgcidl._errors import PgcidlError
from pgcidl.runs import layout
from pgcidl.runs.run import FinishedRun

_STAYS_WITH_THE_RUN = layout.MODEL_FOLDER, "reviews", "reviews.csv", "corrections", ".lock"


@contextmanager
def copy_of_results(folder: Path, out: Path) -> Iterator[Path]:
    """Yield a copy without the model and the readers' work. It is `out` if the block succeeds.

    Where `out` already is such a copy, that is used.
    """
    records = _records(folder)
    if not (folder / layout.TARGETS_FILE).is_file():
        FinishedRun.open(folder)
    if out.resolve().is_relative_to(folder.resolve()):
        raise PgcidlError(f"--out is to leave {folder} as it is. Name a folder outside it.")
    has_model = any((out / path).with_name(layout.MODEL_FOLDER).exists() for path in records)
    if _records(out) == records and not has_model:
        yield out
        return
    if out.is_file() or any(out.glob("*")):
        raise PgcidlError(f"{out} already holds other files. Give --out a new or empty folder.")
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".", out.parent) as staging:
        copy = Path(staging, out.name)  # the report is named after its folder
        _copy(folder, copy)
        yield copy
        if out.exists():
            out.rmdir()
        copy.rename(out)


def _copy(folder: Path, copy: Path) -> None:
    """Permissions are not copied, because the run may be read-only."""
    copy.mkdir()
    is_run = (folder / layout.RUN_FILE).is_file()
    for path in folder.iterdir():
        if is_run and (
            path.name in _STAYS_WITH_THE_RUN or path.name.startswith(layout.BEFORE_RETRY)
        ):
            continue
        (_copy if path.is_dir() else shutil.copyfile)(path, copy / path.name)


def _records(folder: Path) -> dict[Path, bytes]:
    """The content of `run.json`, or of each target's, by its path in the folder."""
    paths = (
        folder.glob(layout.RUN_FILE),
        folder.glob(f"{layout.TARGETS_FOLDER}/*/{layout.RUN_FILE}"),
    )
    return {path.relative_to(folder): path.read_bytes() for found in paths for path in found}
