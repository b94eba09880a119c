"""A slide's tiles in batches, read a little ahead of their use and never all at once."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pgcidl._units import SlidePx, TilePx
from pgcidl.slides.grid import TiledSlide
from pgcidl.slides.reader import Pixels, SlideReader


@dataclass(frozen=True, eq=False)
class Tiles:
    """Some or all of a slide's tiles, by their top-left corners (N, 2) in level-0 pixels."""

    path: Path
    side_px: SlidePx
    tile_px: TilePx
    coords: NDArray[np.int64]

    @classmethod
    def of(cls, slide: TiledSlide) -> "Tiles":
        return cls(slide.path, slide.geometry.side_px, slide.tiling.tile_px, slide.coords)

    def __len__(self) -> int:
        return len(self.coords)

    def __getitem__(self, rows: slice | NDArray[np.int64]) -> "Tiles":
        return replace(self, coords=self.coords[rows])


def tile_batches(tiles: Tiles, batch_size: int, workers: int) -> Iterator[Pixels]:
    """Yield (B, P, P, 3) RGB bytes, in the order of `tiles.coords`."""
    side_px, size = tiles.side_px, (tiles.tile_px, tiles.tile_px)
    with SlideReader(tiles.path) as reader, ThreadPoolExecutor(workers) as pool:

        def read_batch(start: int) -> Pixels:
            corners = tiles.coords[start : start + batch_size].tolist()
            return np.stack(
                [reader.read((x, y, x + side_px, y + side_px), size) for x, y in corners]
            )

        ahead: deque[Future[Pixels]] = deque()
        for start in range(0, len(tiles), batch_size):
            ahead.append(pool.submit(read_batch, start))
            if len(ahead) > workers:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
