"""Which column of a header holds what."""

import re
from collections.abc import Mapping

from pgcidl._errors import PgcidlError

# A column's name in the table, by our name for it, where the user has said so.
Chosen = Mapping[str, str]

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
}


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def known_columns(header: list[str], chosen: Chosen) -> int:
    """How many it has; none unless one of them says whose row it is."""
    found = [name for name in SPELLINGS if _positions(header, name, chosen)]
    return len(found) if {"slide_id", "patient_id", "path"}.intersection(found) else 0


def find_columns(table: str, header: list[str], chosen: Chosen) -> dict[str, int]:
    columns, doubts = {}, []
    for name in SPELLINGS:
        if len(positions := _positions(header, name, chosen)) > 1:
            both = " and ".join(repr(header[at]) for at in positions)
            differ = name in OPTIONS and len({header[at] for at in positions}) > 1
            remedy = f"Choose with {OPTIONS[name]}" if differ else "Rename all but one"
            doubts.append(f"In {table}, {both} could each be the {name} column. {remedy}.")
        elif positions:
            columns[name] = positions[0]
    if doubts:
        raise PgcidlError("\n".join(doubts))
    return columns


def _positions(header: list[str], column: str, chosen: Chosen) -> list[int]:
    """Where the column's own name stands or, failing that, any of its other spellings."""
    names = [plain(cell) for cell in header]
    if wanted := chosen.get(column):
        exact = [at for at, cell in enumerate(header) if cell == wanted.strip()]
        return exact or [at for at, name in enumerate(names) if name and name == plain(wanted)]
    own, *others = SPELLINGS[column]
    taken = set(map(plain, chosen.values()))
    exact = [at for at, name in enumerate(names) if name == own]
    return exact or [at for at, name in enumerate(names) if name in others and name not in taken]
