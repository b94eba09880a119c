"""Tiling a slide: lay a grid of one physical tile size over it, and run the filters on it."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from pgcidl._errors import SlideError
from pgcidl._notices import Notice
from pgcidl._units import FIRST_FILTERS, MAX_TILES, NEWEST_FILTERS, Geometry, SlidePx, Tiling
from pgcidl.slides.colour import profile_notices
from pgcidl.slides.filters import tissue
from pgcidl.slides.filters.damage import leave_out_damage
from pgcidl.slides.filters.mask import keep_masked, warn_of_glass
from pgcidl.slides.filters.overview import Overview
from pgcidl.slides.filters.pen import leave_out_pen, leave_out_pen_by_hue
from pgcidl.slides.pyramid import not_brightfield
from pgcidl.slides.reader import SlideReader
from pgcidl.slides.stream import TileFolder
from pgcidl.slides.tileset import TileSet

_MIN_SIDE_PX = 4
_MUCH = 0.25
_MUCH_LEFT_OUT = Notice(
    "much_left_out",
    f"Slides that lose over {_MUCH:.0%} of their tissue to pen",
    "Look at them with `inspect --preview`. --keep-ink keeps it.",
)
# In their order. Ink goes before the tissue detector, which would take it for stain. Damage is
# last, because its limit is a share of the tiles that the others keep.
_FILTERS = {
    NEWEST_FILTERS: (
        keep_masked,
        tissue.clear_glass,
        leave_out_pen,
        tissue.keep,
        warn_of_glass,
        leave_out_damage,
    ),
    # Only for the stored models that were trained with them.
    FIRST_FILTERS: (
        keep_masked,
        leave_out_pen_by_hue,
        tissue.keep_by_colour,
        warn_of_glass,
        leave_out_damage,
    ),
}


def tile_slide(
    reader: SlideReader, mpp: float, tiling: Tiling, mask: Path | None = None
) -> TileSet:
    """Choose a slide's tiles by running the filters. `mask` is the user's file."""
    name = reader.path.name
    # The scale is part of the digest, so it must be a plain float and not an int or NumPy's.
    geometry = _geometry(reader, float(mpp), tiling)
    overview = Overview(reader, geometry, tiling, mask)
    if _is_fluorescence(overview):
        raise not_brightfield(name, "is mostly black")
    for apply in _FILTERS[tiling.filters]:
        apply(overview)
    if not overview.kept.any():
        cause = "has no whole tile in its mask" if mask else "shows no stained tissue"
        raise SlideError("no_tissue", f"{name} {cause}. Check it with `inspect --preview`.")
    layers = overview.layers | {"kept": overview.kept}
    bits = {layer: np.packbits(tiles).tobytes() for layer, tiles in layers.items()}
    tiles = TileSet(reader.path, tiling, geometry, geometry.side_px, bits)
    if sum(entry.share for entry in tiles.left_out.values()) > _MUCH:
        overview.notices.append(_MUCH_LEFT_OUT)
    notices = (*overview.notices, *profile_notices(reader.icc_profile, tiling.icc, name))
    origin = reader.bounds_origin
    return replace(tiles, notices=notices, bounds_origin=origin, reading=reader.reading)


def tile_folder(path: Path, tiling: Tiling) -> TileSet:
    """Take every image in a folder as one of a slide's tiles. No filter runs."""
    folder = TileFolder(path)
    if len(folder) > MAX_TILES:
        raise SlideError(
            "too_large", f"{path.name} holds over {MAX_TILES:,} images. Give each slide a folder."
        )
    bits = np.packbits(np.ones(len(folder), bool)).tobytes()
    return TileSet(path, tiling, None, folder.side_px(), {"kept": bits})


def _is_fluorescence(overview: Overview) -> bool:
    if not tissue.is_dark_field(overview.image):
        return False
    # The first filters would take a dense stain for pen.
    return overview.tiling.filters == FIRST_FILTERS or not tissue.is_dense_stain(overview.image)


def _geometry(reader: SlideReader, mpp: float, tiling: Tiling) -> Geometry:
    """Lay out the grid of tiles, and refuse one that is empty, too coarse or too large."""
    name = reader.path.name
    if tiling.tile_um is None:
        raise SlideError(
            "no_scale",
            f"{name} cannot be cut into tiles, because the model learnt from tile images of "
            "unstated size. Give tile folders, or train again with --tile-um.",
        )
    side_px = SlidePx(round(tiling.tile_um / mpp))
    geometry = Geometry(reader.width_px, reader.height_px, mpp, side_px, False, tiling.fine)
    size = f"{name} ({geometry.width_px} × {geometry.height_px} px at {mpp:.4g} µm/px)"
    tile = f"{tiling.tile_um:g} µm"
    if side_px < _MIN_SIDE_PX:
        raise SlideError(
            "too_coarse",
            f"{size} has under {_MIN_SIDE_PX} pixels to a tile of {tile}. Raise --tile-um.",
        )
    rows, columns = geometry.grid_shape
    if rows * columns == 0:
        raise SlideError(
            "too_small", f"{size} is smaller than a tile of {tile}. Check its scale, or add --fine."
        )
    if rows * columns > MAX_TILES:
        raise SlideError(
            "too_large",
            f"{size} spans {rows * columns:,} tiles of {tile}, and the limit is "
            f"{MAX_TILES:,}. Check its scale, or raise --tile-um.",
        )
    return geometry
