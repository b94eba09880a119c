"""Reading labels from folder names: `CLASS/…/slide`, with or without a folder for the split."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from pgcidl._errors import PgcidlError
from pgcidl._names import slide_id_of, spelling_key
from pgcidl.dataset.tables.rows import SPLITS
from pgcidl.dataset.tables.sheet import Sheet


def sheet_of_folders(roots: Sequence[Path], files: Sequence[Path]) -> Sheet:
    """Label each file with its first folder below the root or, of several roots, with its root."""
    roots = [root.absolute() for root in roots if root.is_dir()]
    below = {
        file: file.absolute().relative_to(root.parent)
        for root in roots
        for file in files
        if root in file.absolute().parents
    }
    if len(roots) > 1:
        _check_roots_are_classes(below.values())
    namesakes = Counter(spelling_key(slide_id_of(file.name)) for file in below)
    rows = []
    for file, path in below.items():
        folders = path.parts[len(roots) == 1 : -1]
        split = next((name for name in folders if name.lower() in SPLITS), "")
        label = next((name for name in folders if name != split), "")
        slide_id = slide_id_of(file.name)
        if namesakes[spelling_key(slide_id)] > 1:
            slide_id = "-".join([*folders, slide_id])
        rows.append((slide_id, label, split, str(file.absolute())))
    columns = ["slide_id", "label", "split", "path"]
    cells = pd.DataFrame(rows, range(1, len(rows) + 1), columns, dtype=object)
    if cells["label"].eq("").all():
        raise PgcidlError(
            "There are no labels: the slides are not in a folder for each class. Give --labels "
            "a table."
        )
    return Sheet(roots[0], cells)


def _check_roots_are_classes(paths: Iterable[Path]) -> None:
    """Refuse roots that share subfolder names, as either level could then be the classes."""
    pairs = {path.parts[:2] for path in paths if len(path.parts) > 2}
    inner = Counter(
        name for root, name in pairs if not {root.lower(), name.lower()} & SPLITS.keys()
    )
    if shared := sorted(name for name, count in inner.items() if count > 1):
        raise PgcidlError(
            f"The input folders, and those inside them such as {shared[0]}, could each be the "
            "classes. Give --labels for each folder that holds class folders, or a table."
        )
