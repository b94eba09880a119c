"""`pgcidl cache`."""

import math
from dataclasses import dataclass
from pathlib import Path

from pgcidl._errors import PgcidlError
from pgcidl.features.cache import Cache
from pgcidl.workflows._arguments import Amount, PathLike, as_path, checked


@dataclass(frozen=True)
class Usage:
    folder: Path
    files: int
    size: int
    freed: int


@checked
def cache(
    *,
    prune: bool = False,
    keep_days: Amount | None = None,
    keep_gb: Amount | None = None,
    cache: PathLike | None = None,
) -> Usage:
    """The cache's size in bytes, after pruning if that is asked for. With no limit, all goes."""
    limited = keep_days is not None or keep_gb is not None
    if limited and not prune:
        raise PgcidlError("--keep-days and --keep-gb say what --prune keeps. Add --prune.")
    store = Cache(as_path(cache) if cache else None)
    before = files = store.feature_files()
    if prune and store.folder.is_dir():
        keep_bytes = keep_gb * 1e9 if keep_gb is not None else math.inf if limited else 0
        store.prune(math.inf if keep_days is None else keep_days, keep_bytes)
        files = store.feature_files()
    size, earlier = (sum(stat.st_size for stat in part.values()) for part in (files, before))
    return Usage(store.root, len(files), size, earlier - size)
