"""From the training slides' outlines to what a model learns from: marked tiles, and samples."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from pgcidl._console import log, progress
from pgcidl._errors import PgcidlError
from pgcidl._notices import Notices
from pgcidl._options import as_names
from pgcidl.compute.runtime import Runtime
from pgcidl.dataset.cohort import SlideInput
from pgcidl.dataset.folds import learnt_slides
from pgcidl.encoders.cells import cells_a_side
from pgcidl.encoders.encoder import Encoder
from pgcidl.models.bag import Outline
from pgcidl.models.maps import FACTORS
from pgcidl.outlines.corrections import is_corrections
from pgcidl.outlines.marks import Marks, parse_meanings, read_marks
from pgcidl.slides.stream import Tiles
from pgcidl.training.run import TrainRun

_POINTS = 12  # along a tile's side, at which its marks are looked up
_TILES_AT_ONCE = 4000
_SAMPLED_TILES = 96  # of a slide
_SAMPLES = 600  # of a slide
_MOST_SAMPLES = 40_000  # of a cohort
_CONTEXT_CELLS = 5  # a sample is the mean of a square of cells, so that it is as smooth as the map
_MARKED_TILES = 256  # of a slide, that train an encoder
_STEPS_BETWEEN_VISITS = 8


@dataclass(frozen=True)
class MarkedTiles:
    """Tiles of one slide, with each factor's marked `shares` of their cells (M, n, n, 3)."""

    tiles: Tiles
    shares: Tensor


@dataclass(frozen=True)
class _TileMarks:
    """A slide's marks, looked up by its tiles of `side_px` level-0 pixels."""

    marks: Marks
    side_px: int

    @classmethod
    def read(cls, slide: SlideInput, training: TrainRun) -> "_TileMarks":
        placed = slide.features.header if slide.features else slide.tileset
        if not placed or not placed.geometry or placed.geometry.in_microns:
            raise PgcidlError(
                f"Outlines need tiles whose positions in pixels are known, and {slide.slide_id} "
                "has none. Give the slides, alone or beside their feature files."
            )
        assert slide.outline
        marks = read_marks(
            slide.outline,
            placed.geometry,
            placed.bounds_origin,
            parse_meanings(as_names(training.settings.mask_values)),
            in_order=is_corrections(slide.outline),
            source=slide.backdrop or slide.path,
        )
        return cls(marks, placed.geometry.side_px)

    def cells(self, coords: NDArray[np.int64], side: int) -> Tensor:
        """The factor at the centre of each cell of these tiles, one-hot: (N, 3, side, side)."""
        steps = (np.arange(side) + 0.5) * self.side_px / side
        found = self.marks.at(coords[:, :1, None] + steps, coords[:, 1:, None] + steps[:, None])
        return torch.from_numpy(found[:, None] == np.arange(len(FACTORS))[:, None, None]).float()

    def shares(self, coords: NDArray[np.int64] | None) -> NDArray[np.float32]:
        """The share of each tile that each factor marks: (N, 3)."""
        assert coords is not None
        parts = np.split(coords, range(_TILES_AT_ONCE, len(coords), _TILES_AT_ONCE))
        return torch.cat([self.cells(part, _POINTS).mean((2, 3)) for part in parts]).numpy()


def check_outlines(training: TrainRun, notices: Notices) -> None:
    """Read each training slide's file before any long work, and say what the files mark."""
    target = training.splits.target
    slides = _outlined(training)
    marked = np.zeros(len(FACTORS), int)
    empty = []
    contradicted = []
    for slide in slides:
        marks = _TileMarks.read(slide, training)
        tiles = slide.tileset or (slide.features and slide.features.read())
        assert tiles
        found = marks.shares(tiles.coords).sum(0) > 0
        marked += found
        if not found.any():
            empty.append(slide.slide_id)
        if found[0] and slide.row.label == target.normal_class:
            contradicted.append(slide.slide_id)
    notices.about(
        "empty_outlines",
        empty,
        "Outlines that mark no tile",
        "Check their scale, and --mask-values.",
    )
    notices.about(
        "normal_with_outline",
        contradicted,
        "Slides that are labelled normal have tumour in their outlines",
    )
    if not marked[0] or not (target.normal_class or marked[1:].any()):
        lack = "other tissue, and no class is normal" if marked[0] else "tumour"
        raise PgcidlError(
            f"The outlines of the training slides mark no {lack}. Add some, or check --mask-values."
        )
    drawn = {slide.slide_id for slide in slides}
    folds = training.splits.folds
    without = [fold.name for fold in folds if drawn.isdisjoint(fold.train + fold.val)]
    notices.about(
        "folds_without_outlines",
        without,
        "Folds that test on all outlined slides, and so learn from none",
    )
    counts = ", ".join(f"{name} on {count}" for name, count in zip(FACTORS, marked, strict=True))
    log.info(f"The training slides' outlines mark {counts}. Other tissue is unlabelled.")


def read_outlines(training: TrainRun, runtime: Runtime) -> dict[str, Outline]:
    """What outlines say of each training bag that has any."""
    slides = _outlined(training)
    count = min(_SAMPLES, math.ceil(_MOST_SAMPLES / len(slides)))
    by_slide = {}
    with progress("Reading outlines", len(slides)) as advance:
        for slide in slides:
            marks = _TileMarks.read(slide, training)
            by_slide[slide.slide_id] = _outline(slide, marks, count, runtime)
            advance(1)
    files = training.cohort.features
    return {
        bag: _joined(names, by_slide, {name: files[name].header.tiles for name in names})
        for bag, names in training.splits.slides_of.items()
        if not by_slide.keys().isdisjoint(names)
    }


def read_marked_tiles(training: TrainRun, encoder: Encoder) -> dict[str, MarkedTiles]:
    """Some marked tiles of each outlined training slide, for training the encoder."""
    side = cells_a_side(encoder)
    found = {}
    for slide in _outlined(training):
        if not (slide.tileset and slide.features):
            continue
        marks = _TileMarks.read(slide, training)
        coords = slide.features.read_coords()  # without the damaged tiles
        tile_shares = marks.shares(coords)
        rows = _spread_over_factors(tile_shares, _MARKED_TILES, np.random.default_rng(0))
        shares = torch.from_numpy(tile_shares[rows])[:, None, None]
        if side:
            shares = marks.cells(coords[rows], side).movedim(1, 3).bool()
        is_marked = shares.flatten(1).any(1)
        if is_marked.any():
            tiles = replace(slide.tileset.tiles, coords=coords[rows[is_marked.numpy()]])
            found[slide.slide_id] = MarkedTiles(tiles, shares[is_marked])
    return found


def draw_marked(
    slides: Sequence[MarkedTiles], most: int, rng: np.random.Generator
) -> list[MarkedTiles]:
    """One step's marked tiles. A few strokes give fewer, so they are not learnt by heart."""
    sizes = np.array([len(slide.tiles) for slide in slides], np.int64)
    count = min(most, math.ceil(sizes.sum() / _STEPS_BETWEEN_VISITS))
    if not count:
        return []
    # A slide with more marks counts for more, but not in proportion.
    chances = np.sqrt(sizes) / np.sqrt(sizes).sum()
    drawn = []
    for slide, times in zip(slides, rng.multinomial(count, chances), strict=True):
        if times:
            rows = rng.integers(len(slide.tiles), size=times)
            drawn.append(MarkedTiles(slide.tiles[rows], slide.shares[rows]))
    return drawn


def _outlined(training: TrainRun) -> list[SlideInput]:
    """The outlined slides that train some fold. The others' files are never opened."""
    names = learnt_slides(training.splits.folds)
    return [slide for slide in training.cohort.only(names).usable if slide.outline]


def _outline(slide: SlideInput, marks: _TileMarks, count: int, runtime: Runtime) -> Outline:
    """The slide's marked tiles, with about `count` samples: of cells, if its map will be fine."""
    assert slide.features
    header = slide.features.header
    has_cells = header.cells and header.tiling.fine
    arrays = slide.features.read(runtime.memory)
    rng = np.random.default_rng(0)
    tile_shares = marks.shares(arrays.coords)
    tiles = min(count, _SAMPLED_TILES) if has_cells else count
    rows = _spread_over_factors(tile_shares, tiles, rng)
    vectors = torch.from_numpy(arrays.features[rows]).float()
    shares = torch.from_numpy(tile_shares[rows])
    if has_cells and arrays.coords is not None and len(rows):
        cells = torch.from_numpy(slide.features.read_cells().vectors(arrays.features, rows))
        smooth = functional.avg_pool2d(
            cells, _CONTEXT_CELLS, 1, _CONTEXT_CELLS // 2, count_include_pad=False
        )
        factors = marks.cells(arrays.coords[rows], cells.shape[-1])
        shares = factors.movedim(1, 3).flatten(0, 2)
        chosen = _spread_over_factors(shares.numpy(), count, rng)
        vectors = smooth.movedim(1, 3).flatten(0, 2)[chosen]
        shares = shares[chosen]
    return Outline(torch.from_numpy(tile_shares), vectors, shares)


def _spread_over_factors(
    shares: NDArray[np.float32], count: int, rng: np.random.Generator
) -> NDArray[np.int64]:
    """Draw marked rows evenly, but with some of each factor even if it is rare."""
    order = rng.permutation(np.flatnonzero(shares.any(1)))
    rare = [order[shares[order, factor] > 0][: count // 6] for factor in range(len(FACTORS))]
    return np.unique(np.concatenate([order[:count], *rare]))


def _joined(
    names: Sequence[str], outlines: Mapping[str, Outline], tiles: Mapping[str, int]
) -> Outline:
    """One outline for a patient's slides, of which some may have none."""
    known = [outlines[name] for name in names if name in outlines]
    unknown = {name: torch.zeros(tiles[name], len(FACTORS)) for name in names}
    return Outline(
        torch.cat([outlines[name].tiles if name in outlines else unknown[name] for name in names]),
        torch.cat([outline.vectors for outline in known]),
        torch.cat([outline.shares for outline in known]),
    )
