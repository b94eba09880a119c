"""Labels from folders: `CLASS/…/slide`, with or without a folder named for the split."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from pgcidl._errors import PgcidlError
from pgcidl._names import slide_id_of, spelling_key
from pgcidl.cohort.rows import SPLITS
from pgcidl.cohort.sheet import Sheet
from pgcidl.cohort.split_files import Record


def sheet_of_folders(roots: Sequence[Path], files: Sequence[Path]) -> Sheet:
    """A slide's class is its first folder below a root, or else one of several roots itself."""
    roots = [root.absolute() for root in roots if root.is_dir()]
    below = {
        file: file.absolute().relative_to(root.parent)
        for root in roots
        for file in files
        if root in file.absolute().parents
    }
    # Roots such as normal/ and tumour/ are classes. Roots that hold the same folders are not.
    firsts = Counter(name for _, name in {path.parts[:2] for path in below.values()})
    nested = (
        all(len(path.parts) > 2 for path in below.values()) and max(firsts.values(), default=0) > 1
    )
    namesakes = Counter(spelling_key(slide_id_of(file.name)) for file in below)
    records: list[Record] = []
    for file, path in below.items():
        folders = path.parts[:-1]
        split = next((name for name in folders if name.lower() in SPLITS), "")
        candidates = folders[1:] if len(roots) == 1 or nested else folders
        label = next((name for name in candidates if name != split), "")
        slide_id = slide_id_of(file.name)
        if namesakes[spelling_key(slide_id)] > 1:
            slide_id = "-".join([*candidates, slide_id])
        cells = {"slide_id": slide_id, "label": label, "split": split, "path": str(file.absolute())}
        records.append((len(records) + 1, cells))
    if not any(cells["label"] for _, cells in records):
        raise PgcidlError(
            "There are no labels: the slides are not in a folder for each class. Give --labels "
            "a table."
        )
    return Sheet(roots[0], [], records)
