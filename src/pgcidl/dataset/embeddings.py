"""Telling files with one vector for a whole slide from files of tile features."""

from dataclasses import replace

from pgcidl._errors import PgcidlError
from pgcidl._names import some_of
from pgcidl._notices import Notices
from pgcidl.dataset.cohort import Cohort

_RARE = 0.15  # of a cohort's files: so many slides may have a single tile
_FEW_TILES = 4


def with_embeddings(cohort: Cohort, are_wanted: bool | None, notices: Notices) -> Cohort:
    """Decide what the files of one row and no position are, as each might also be a single tile.

    A model says whether they `are_wanted`. Without one, they are tiles if they are rare, or no
    commoner than bags of a few tiles.
    """
    files = cohort.features
    unsure = {name: file for name, file in files.items() if file.may_be_embedding}
    small = sum(1 < file.header.tiles <= _FEW_TILES for file in files.values())
    has_embeddings = any(file.header.encoder.is_embedding for file in files.values())
    if are_wanted is None:
        are_wanted = has_embeddings or len(unsure) > max(1, _RARE * len(files), small)
    if are_wanted:
        return cohort.updated(
            replace(cohort.by_id[name], features=file.as_embedding())
            for name, file in unsure.items()
        )
    notices.about(
        "one_row",
        list(unsure) if len(unsure) > small else [],
        "Feature files with one row and no position are taken for a single tile",
        "If one is a slide embedding, leave it out.",
    )
    return cohort


def refuse_mixed(cohort: Cohort) -> None:
    files = cohort.features.values()
    embeddings = [file.path.name for file in files if file.header.encoder.is_embedding]
    bags = [file.path.name for file in files if not file.header.encoder.is_embedding]
    if embeddings and bags:
        raise PgcidlError(
            f"The input mixes slide embeddings, with one vector for a slide "
            f"({some_of(embeddings, 3)}), and tile features ({some_of(bags, 3)}). A model takes "
            "one kind. Give only the files of one."
        )
