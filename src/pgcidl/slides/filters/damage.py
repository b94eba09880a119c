"""Tile filter that leaves out what is damaged in the file."""

from pgcidl.slides.filters.overview import Overview
from pgcidl.slides.reader import check_damage, damaged


def leave_out_damage(overview: Overview) -> None:
    """Leave out the tiles with undecodable pixels, and fail a slide with too many."""
    tiles = overview.share(overview.unreadable) > 0
    if overview.mask:  # without one, nothing says which of them held tissue, so all count
        tiles &= overview.kept
    overview.leave_out("damage", tiles)
    lost = int(tiles.sum())
    if lost and not overview.kept.any():
        raise damaged(overview.reader.path.name, "wherever it may have tissue")
    check_damage(overview.reader.path.name, lost, int(overview.kept.sum()) + lost)
