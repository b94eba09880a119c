"""The tiling of an encoder that is no preset. No config.json states a scale, so it is a guess."""

import re

from pgcidl._units import Microns, TilePx, Tiling
from pgcidl.encoders.spec import Rgb, tiling_at_10x

_AT_20X = 0.5  # µm/px
_PATHOLOGY = re.compile(
    r"patholog|histolog|histopath|whole[ -]slide|\bH&E\b|tcga|mahmoodlab|paige-ai|bioptimus|owkin"
    r"|kaiko|histai|lunit|virchow|phikon|hibou|gigapath|optimus|conch",
    re.IGNORECASE,
)
_PINK = 0.6  # the mean red and blue of stained tissue are above it, and those of photographs below


def guessed_tiling(name: str, side_px: int, mean: Rgb, text: str = "") -> tuple[Tiling, str]:
    """A tiling, and a note that tells the user of it. `text` has the model's names and card."""
    red, _, blue = mean
    if _PATHOLOGY.search(text) or min(red, blue) > _PINK:
        note = (
            f"{name} states no scale. It seems to be a pathology model, so its tiles are "
            f"{side_px * _AT_20X:g} µm, as at 20×. Set another size with --tile-um."
        )
        return Tiling(Microns(side_px * _AT_20X), TilePx(side_px)), note
    note = (
        f"{name} states no scale, so its tiles are {side_px} µm, as at 10×. Most pathology models "
        f"expect 20×: for that, give --tile-um {side_px * _AT_20X:g}."
    )
    return tiling_at_10x(side_px), note
