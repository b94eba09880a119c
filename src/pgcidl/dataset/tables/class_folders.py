"""Labels from folders: `CLASS/…/slide`, with or without a folder named for the split."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from pgcidl._errors import PgcidlError
from pgcidl._names import slide_id_of, spelling_key
from pgcidl.dataset.tables.rows import SPLITS
from pgcidl.dataset.tables.sheet import Sheet
from pgcidl.dataset.tables.split_files import Record


def sheet_of_folders(roots: Sequence[Path], files: Sequence[Path]) -> Sheet:
    """A slide's class is its first folder below a root, or else one of several roots itself."""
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
    records: list[Record] = []
    for file, path in below.items():
        folders = path.parts[len(roots) == 1 : -1]
        split = next((name for name in folders if name.lower() in SPLITS), "")
        label = next((name for name in folders if name != split), "")
        slide_id = slide_id_of(file.name)
        if namesakes[spelling_key(slide_id)] > 1:
            slide_id = "-".join([*folders, slide_id])
        cells = {"slide_id": slide_id, "label": label, "split": split, "path": str(file.absolute())}
        records.append((len(records) + 1, cells))
    if not any(cells["label"] for _, cells in records):
        raise PgcidlError(
            "There are no labels: the slides are not in a folder for each class. Give --labels "
            "a table."
        )
    return Sheet(roots[0], [], records)


def _check_roots_are_classes(paths: Iterable[Path]) -> None:
    """Roots that hold the same folders may be two sites with classes, or classes with batches."""
    pairs = {path.parts[:2] for path in paths if len(path.parts) > 2}
    inner = Counter(
        name for root, name in pairs if not {root.lower(), name.lower()} & SPLITS.keys()
    )
    if shared := sorted(name for name, count in inner.items() if count > 1):
        raise PgcidlError(
            f"The input folders, and those inside them such as {shared[0]}, could each be the "
            "classes. Give --labels for each folder that holds class folders, or a table."
        )
