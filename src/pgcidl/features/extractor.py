"""Slide to feature file, through the cache."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from pgcidl._console import Advance
from pgcidl._errors import SlideError
from pgcidl.encoders.encoder import Encoder
from pgcidl.features.cache import Cache
from pgcidl.features.file import FeatureHeader, read_header, write_feature_file
from pgcidl.slides.grid import TiledSlide
from pgcidl.slides.reader import Pixels, SlideReader
from pgcidl.slides.stream import tile_batches

_PRECISION = "float32"
_THUMBNAIL_PX = 900


class Extractor:
    """Encodes with weights that must not change while it is in use."""

    def __init__(self, encoder: Encoder, cache: Cache, workers: int) -> None:
        self._encoder, self._cache, self._workers = encoder.eval(), cache, workers
        self.identity = encoder.identity()

    def cached(self, slide: TiledSlide) -> Path | None:
        path = self._cache.feature_path(slide, self.identity, _PRECISION)
        try:
            read_header(path)
        except SlideError:  # absent or damaged: either way it is made again
            return None
        return path

    def features_of(self, slide: TiledSlide, advance: Advance = lambda tiles: None) -> Path:
        """The slide's file in the cache. `advance` hears of the tiles that had to be encoded."""
        if path := self.cached(slide):
            return path

        def batches() -> Iterator[Pixels]:
            for tiles in tile_batches(slide, self._encoder.batch_size, self._workers):
                yield tiles
                advance(len(tiles))

        features = self._encoder.encode(batches()).cpu().numpy()
        if not np.isfinite(features).all():
            raise SlideError(
                "bad_features",
                f"{self.identity} gave values that are not finite for {slide.path.name}. "
                "Try another encoder.",
            )
        with SlideReader(slide.path) as reader:
            thumbnail = Image.fromarray(reader.thumbnail(_THUMBNAIL_PX))
        header = FeatureHeader(
            encoder=self.identity,
            precision=_PRECISION,
            tiling=slide.tiling,
            geometry=slide.geometry,
            tiles=len(slide),
            slide_sha256=self._cache.content_hash(slide.path),
            source=str(slide.path.absolute()),
            bounds_origin=reader.bounds_origin,
        )
        path = self._cache.feature_path(slide, self.identity, _PRECISION)
        write_feature_file(path, header, features, slide.coords, thumbnail)
        return path
