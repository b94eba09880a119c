"""Tile filter that keeps the tiles in a user's mask, which replaces the tissue detector."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import shapely
from PIL import Image, ImageChops
from shapely.geometry.base import BaseGeometry

from pgcidl._errors import PgcidlError, SlideError
from pgcidl._names import TILE_SUFFIXES
from pgcidl._notices import Notice
from pgcidl.outlines.files import SUFFIXES, find_by_slide, read_shapes
from pgcidl.outlines.lesions import all_that_is_drawn, lone_exclusions
from pgcidl.outlines.marks import open_mask
from pgcidl.slides.filters.overview import Overview
from pgcidl.slides.pyramid import Mask

_NOTICE = Notice(
    "mask_on_glass",
    "Slides whose mask covers mostly glass",
    "In a mask, tissue must be white on black.",
)


def find_masks(folder: Path, slides: Mapping[str, Path]) -> dict[str, Path]:
    """Find each slide's mask file, by slide id. The folder may hold the slides themselves too."""
    inputs = {path.resolve() for path in slides.values()}
    suffixes = (*SUFFIXES, *TILE_SUFFIXES)
    return find_by_slide(folder, slides, suffixes, "--masks", "mask", inputs, with_regions=False)


def keep_masked(overview: Overview) -> None:
    """Keep the tiles in the mask. It runs before the filters that a mask replaces."""
    if not overview.mask:
        return
    try:
        if overview.mask.suffix.lower() in SUFFIXES:
            tiles = _from_outline(overview.mask, overview)
        else:
            tiles = _covered(_from_image(overview.mask, overview), overview)
    except PgcidlError as error:
        raise SlideError("bad_mask", str(error)) from error
    overview.layers["mask"] = tiles
    overview.kept &= tiles


def warn_of_glass(overview: Overview) -> None:
    """Warn if the detector found no tissue in most of the mask's readable tiles."""
    if not overview.mask:
        return
    readable = overview.kept & (overview.share(overview.unreadable) == 0)
    if (readable & ~overview.layers["tissue"]).sum() > readable.sum() / 2:
        overview.notices.append(_NOTICE)


def _covered(pixels: Mask, overview: Overview) -> Mask:
    return overview.share(overview.mirrored(pixels)) >= overview.least_share


def _from_outline(path: Path, overview: Overview) -> Mask:
    """The tiles that an outline file allows: (rows, columns)."""
    shapes = read_shapes(path, overview.reader.bounds_origin, overview.reader.path)
    excluded = lone_exclusions(shapes)
    if excluded is None:
        return _covered(_rasterised(all_that_is_drawn(shapes), path, overview), overview)
    # Exclusions alone do not say where the tissue is, so the other filters run as without a mask.
    overview.mask = None
    return overview.share(overview.mirrored(_rasterised(excluded, path, overview))) == 0


def _rasterised(area: BaseGeometry, path: Path, overview: Overview) -> Mask:
    """Draw an area of the mask file `path` at the overview's size: (H, W)."""
    slide = overview.geometry
    if area.intersection(shapely.box(0, 0, slide.width_px, slide.height_px)).area < area.area / 2:
        raise PgcidlError(
            f"The mask {path.name} lies mostly outside its slide of {slide.width_px} × "
            f"{slide.height_px}. Check that it is this slide's, and spans all of it."
        )
    shapely.prepare(area)
    step = overview.extent_px[0] / overview.covered[0]
    across, down = ((np.arange(count) + 0.5) * step for count in overview.covered)
    return shapely.contains_xy(area, across[None], down[:, None])


def _from_image(path: Path, overview: Overview) -> Mask:
    """Resize a mask image to the overview: (H, W). It may have any size, but spans the slide."""
    marked = _marked(open_mask(path, overview.geometry))
    right = marked.width * overview.extent_px[0] / overview.geometry.width_px
    bottom = marked.height * overview.extent_px[1] / overview.geometry.height_px
    resized = marked.resize(overview.covered, Image.Resampling.BOX, (0, 0, right, bottom))
    return np.asarray(resized) >= 128


def _marked(image: Image.Image) -> Image.Image:
    """Binarise a mask: 0 where it is black or transparent, and 255 for tissue."""
    floor = 48 if image.format in ("JPEG", "WEBP") else 0  # a lossless mask may be 0 and 1
    if len(image.getbands()) == 1 and image.mode != "P":
        return Image.fromarray(np.asarray(image) > floor).convert("L")
    red, green, blue, alpha = image.convert("RGBA").split()
    brightest = ImageChops.lighter(ImageChops.lighter(red, green), blue)
    marked = ImageChops.darker(brightest, alpha).point(lambda value: 255 if value > floor else 0)
    if marked.getextrema() != (255, 255):
        return marked
    # Nothing is black, as in QuPath's label images: the ground is label 0, or else white.
    darkest = np.asarray(ImageChops.darker(ImageChops.darker(red, green), blue))
    labelled = np.asarray(image) > 0 if image.mode == "P" else darkest < 255 - floor
    return Image.fromarray(labelled).convert("L") if labelled.any() else marked
