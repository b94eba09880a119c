"""A few of a slide's tiles for a reader to look at, and the strip that holds their pixels."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from pgcidl._atomic import atomic_path
from pgcidl._units import TilePx
from pgcidl.models.contract import FACTORS
from pgcidl.reporting.layout import EXAMPLES_FILE
from pgcidl.reporting.slide_result import SlideResult
from pgcidl.slides.pyramid import Pixels

EXAMPLE_PX = TilePx(160)
HIGHEST, LOWEST = "highest", "lowest"
_EXTREMES, _TYPICAL = 4, (0.5, 0.25, 0.75)


@dataclass(frozen=True)
class Example:
    """`role` is `HIGHEST`, `LOWEST` or a factor, and `tile` a row of `tiles.csv`, from 0."""

    role: str
    tile: int


def choose_examples(result: SlideResult) -> list[Example]:
    """The heatmap's extremes, and each factor's tiles at the quartiles of its scores."""
    scores, factor_map = result.scores, result.explanation.factor_map
    falling = np.argsort(-scores, kind="stable")
    high = scores > 0 if result.explanation.scores_are_signed else scores >= np.median(scores)
    rows = {
        HIGHEST: falling[high[falling]][:_EXTREMES],
        LOWEST: falling[~high[falling]][::-1][:_EXTREMES],
    }
    for index, name in enumerate(FACTORS):
        if factor_map and len(own := falling[factor_map.factors[falling] == index]):
            rows[name] = own[list(dict.fromkeys(int(share * len(own)) for share in _TYPICAL))]
    return [Example(role, tile) for role, tiles in rows.items() for tile in tiles.tolist()]


def example_titles(score_class: str, signed: bool) -> dict[str, str]:
    """Attention says where a model looked, and not which way a tile argued."""
    if signed:
        words = {HIGHEST: "for", LOWEST: "against"}
        return {role: f"Argue most {word} {score_class}" for role, word in words.items()}
    return {HIGHEST: "Highest in the heatmap", LOWEST: "Lowest in the heatmap"}


def write_example_strip(folder: Path, tiles: Pixels) -> None:
    with atomic_path(folder / EXAMPLES_FILE) as partial:
        Image.fromarray(np.hstack(list(tiles))).save(partial, "JPEG", quality=88)


def read_example_strip(folder: Path) -> list[Image.Image]:
    """In the order of the slide's examples. Empty where the slide's pixels were not at hand."""
    if not (folder / EXAMPLES_FILE).is_file():
        return []
    with Image.open(folder / EXAMPLES_FILE, formats=["JPEG"]) as strip:
        side = strip.height
        return [strip.crop((left, 0, left + side, side)) for left in range(0, strip.width, side)]
