"""`pgcidl cache`."""

import math
from dataclasses import dataclass
from pathlib import Path

from pgcidl._errors import PgcidlError
from pgcidl._options import command
from pgcidl.compute.cache import Cache
from pgcidl.settings import CacheSettings


@dataclass(frozen=True)
class Usage:
    """The cache's feature files and their bytes. `freed` is None unless it was pruned."""

    folder: Path
    files: int
    size: int
    freed: int | None


@command(CacheSettings)
def cache(settings: CacheSettings) -> Usage:
    """Measure the cache, after pruning it if that is asked for. With no limit, everything goes."""
    keep_days = settings.keep_days
    keep_gb = settings.keep_gb
    limited = keep_days is not None or keep_gb is not None
    if limited and not settings.prune:
        raise PgcidlError("--keep-days and --keep-gb say what --prune keeps. Add --prune.")
    store = Cache(settings.cache)
    before = files = store.feature_files()
    if settings.prune and store.folder.is_dir():
        keep_bytes = math.inf if limited else 0
        if keep_gb is not None:
            keep_bytes = keep_gb * 1e9
        store.prune(math.inf if keep_days is None else keep_days, keep_bytes)
        files = store.feature_files()
    size, earlier = (sum(stat.st_size for stat in part.values()) for part in (files, before))
    return Usage(store.root, len(files), size, earlier - size if settings.prune else None)
