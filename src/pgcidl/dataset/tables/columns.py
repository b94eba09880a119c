"""Finding a table's header, and the columns that hold the slide, the label and so on."""

import re
from collections.abc import Mapping
from itertools import chain, islice

from pgcidl._errors import PgcidlError

Chosen = Mapping[str, str]  # from --label-column and the like: our name -> the table's name
Lines = dict[int, list[str]]  # a file's non-empty rows: line number -> cells

EXTRA = "+"  # before the name of a column that has none of ours, such as a covariate's
LIKE_SPLIT = "?"  # before the name of a column that may hold the split, under another name
HEADER_WITHIN = 50  # non-empty rows; those above the header are titles
# Each column's own name, then what other tools call it; compared without case or punctuation.
SPELLINGS = {
    "slide_id": (
        *("slideid", "slide", "slidename", "filename", "file"),
        *("image", "imageid", "imagename", "wsi"),
    ),
    "label": ("label", "class", "type"),
    "patient_id": ("patientid", "patient", "caseid", "case"),
    "site": ("site", "centre", "center"),
    "path": ("path", "filepath", "slidepath"),
    "mpp": ("mpp", "micronsperpixel"),
    "split": ("split",),
    "fold": ("fold",),
}
OPTIONS = {
    "slide_id": "--slide-column",
    "label": "--label-column",
    "patient_id": "--patient-column",
    "site": "--site-column",
    "split": "--split-column",
}
_ASCII_MARKS = {code: None for code in range(1, 128) if not chr(code).isalnum()}


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _all_plain(cells: list[str]) -> list[str]:
    """`plain` of each cell. One call on all their text is many times faster for a wide table."""
    text = "\0".join(cells).lower()
    if not text.isascii() or text.count("\0") != len(cells) - 1:
        return list(map(plain, cells))
    return text.translate(_ASCII_MARKS).split("\0")


def find_header(lines: Lines, chosen: Chosen) -> tuple[int, int]:
    """Score and line number of the first row that names the most known columns; 0, 0 if none."""
    best, known = (0, 0), {"train", *map(plain, chosen.values()), *chain(*SPELLINGS.values())}
    for line, cells in islice(lines.items(), HEADER_WITHIN):
        if known.isdisjoint(_all_plain(cells)):
            continue
        found = _positions(cells, chosen).keys()
        score = len(found) if found & {"slide_id", "patient_id", "path"} else 0
        if is_split_header(cells):
            score = 2  # as good as slide_id and label
        best = (score, line) if score > best[0] else best
    return best


def is_split_header(header: list[str]) -> bool:
    """Whether this heads a CLAM or TransMIL split file: a column for each split, and no label."""
    names = set(_all_plain(header))
    is_ours = any(names.intersection(SPELLINGS[c]) for c in SPELLINGS if c != "slide_id")
    return "train" in names and bool(names & {"val", "test"}) and not is_ours


def find_columns(table: str, header: list[str], chosen: Chosen) -> dict[str, int]:
    """Position of each known column in the header. Two candidates for one column are an error."""
    found, doubts = _positions(header, chosen), []
    for name, positions in found.items():
        if len(positions) > 1:
            both = " and ".join(repr(header[at]) for at in positions)
            differ = name in OPTIONS and len({header[at] for at in positions}) > 1
            remedy = f"Choose with {OPTIONS[name]}" if differ else "Rename all but one"
            column = name.removeprefix(EXTRA)
            doubts.append(f"In {table}, {both} could each be the {column} column. {remedy}.")
    if doubts:
        raise PgcidlError("\n".join(doubts))
    return {name: positions[0] for name, positions in found.items()}


def _positions(header: list[str], chosen: Chosen) -> dict[str, list[int]]:
    """Candidate positions of each column: by its chosen or own name, or else by other spellings."""
    names, found = _all_plain(header), {}
    taken = {plain(name) for column, name in chosen.items() if column in SPELLINGS}
    for column in {**SPELLINGS, **chosen}:
        wanted = chosen.get(column)
        # The option names the patients' column in one table. Another may have a usual name for it.
        if wanted and (column != "patient_id" or plain(wanted) in names):
            exact = [at for at, cell in enumerate(header) if cell == wanted.strip()]
            similar = {plain(wanted)} - {""}
        else:
            own, *others = SPELLINGS[column]
            exact = [at for at, name in enumerate(names) if name == own]
            similar = set(others) - taken
        found[column] = exact or [at for at, name in enumerate(names) if name in similar]
    return {column: positions for column, positions in found.items() if positions}
