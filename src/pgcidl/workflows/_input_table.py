"""`inputs.csv`: what became of every input, also of those that were not predicted."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from pgcidl._spreadsheet import write_csv
from pgcidl.dataset.splits import Fold
from pgcidl.evaluation.predictions import OK
from pgcidl.workflows._cases import Case

INPUTS_FILE = "inputs.csv"
_COLUMNS = ("slide_id", "path", "label", "status", "message", "used_for", "tiles", "damaged_tiles")


def write_input_table(
    out: Path, everything: Sequence[Case], taking_part: Sequence[Case], folds: Sequence[Fold]
) -> None:
    uses: dict[str, dict[str, None]] = defaultdict(dict)
    for use in ("train", "val", "test"):
        for slide_id in (slide_id for fold in folds for slide_id in getattr(fold, use)):
            uses[slide_id][use] = None
    chosen = {case.slide_id for case in taking_part}
    rows = []
    for case in everything:
        status, message = (case.error.status if case.error else OK), case.message
        if status == OK and case.slide_id not in chosen:
            status, message = _why_left_out(case)
        use = " ".join(uses[case.slide_id]) if folds else "predict" if status == OK else ""
        tiles = (case.facts.tiles, case.damaged_tiles) if status == OK else ("", "")
        rows.append((case.slide_id, str(case.path), case.row.label, status, message, use, *tiles))
    write_csv(out / INPUTS_FILE, _COLUMNS, rows)


def _why_left_out(case: Case) -> tuple[str, str]:
    if case.row.label:
        return "other_class", "Its label is not among --classes."
    return "no_label", "Its label is empty." if case.row.line else "It has no row in the table."
