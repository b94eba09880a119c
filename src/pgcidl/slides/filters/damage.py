"""Tile filter that leaves out tiles with undecodable pixels, and fails a slide with too many."""

from pgcidl.slides.overview import Overview
from pgcidl.slides.reader import check_damage, damaged


def apply(overview: Overview) -> None:
    tiles = overview.share(overview.unreadable) > 0
    # Without a mask, nothing says whether an unreadable tile held tissue, so all of them count.
    overview.leave_out("damage", tiles & overview.kept if overview.mask else tiles)
    name, lost = overview.reader.path.name, int(overview.layers["damage"].sum())
    if lost and not overview.kept.any():
        raise damaged(name, "wherever it may have tissue")
    check_damage(name, lost, int(overview.kept.sum()) + lost)
