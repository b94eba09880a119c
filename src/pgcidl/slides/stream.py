"""A slide's tiles in batches, read a little ahead of their use and never all at once."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from pgcidl.slides.grid import TiledSlide
from pgcidl.slides.reader import Pixels, SlideReader


def tile_batches(slide: TiledSlide, batch_size: int, workers: int) -> Iterator[Pixels]:
    """Yield (B, P, P, 3) RGB bytes, in the order of `slide.coords`."""
    side_px, size = slide.geometry.side_px, (slide.tiling.tile_px, slide.tiling.tile_px)
    coords = slide.coords
    with SlideReader(slide.path) as reader, ThreadPoolExecutor(workers) as pool:

        def read_batch(start: int) -> Pixels:
            corners = coords[start : start + batch_size].tolist()
            return np.stack(
                [reader.read((x, y, x + side_px, y + side_px), size) for x, y in corners]
            )

        ahead: deque[Future[Pixels]] = deque()
        for start in range(0, len(coords), batch_size):
            ahead.append(pool.submit(read_batch, start))
            if len(ahead) > workers:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
