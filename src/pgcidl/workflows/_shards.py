"""`--shard I/N`: one job's part of the slides."""

import re
from collections.abc import Sequence

from pgcidl._errors import PgcidlError
from pgcidl.workflows._cases import Case


def shard_of(cases: Sequence[Case], shard: str | None) -> list[Case]:
    """Patients stay whole. Part 0 is part N, so that an array may count from 0 or from 1."""
    if shard is None:
        return list(cases)
    found = re.fullmatch(r"([0-9]{1,9})/([1-9][0-9]{0,8})", shard.strip())
    if not found or int(found[1]) > int(found[2]):
        raise PgcidlError(f"--shard cannot be {shard!r}. Write it as 3/10: part 3 of 10.")
    part, parts = int(found[1]), int(found[2])
    own = set(sorted({case.row.patient for case in cases})[(part - 1) % parts :: parts])
    return [case for case in cases if case.row.patient in own]
