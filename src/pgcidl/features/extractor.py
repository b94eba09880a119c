"""Slide to feature file, through the cache."""

from pathlib import Path

import numpy as np
from PIL import Image

from pgcidl._console import Advance
from pgcidl._errors import SlideError
from pgcidl.encoders.encoder import Encoder
from pgcidl.features.cache import Cache
from pgcidl.features.file import FeatureHeader, read_header, write_feature_file
from pgcidl.passes.worker import Worker
from pgcidl.slides.grid import TiledSlide
from pgcidl.slides.reader import THUMBNAIL_PX, SlideReader
from pgcidl.slides.stream import undamaged

_PRECISION = "float32"


class Extractor:
    """Encodes with weights that must not change while it is in use."""

    def __init__(self, encoder: Encoder, cache: Cache, worker: Worker) -> None:
        self._encoder, self._cache, self._worker = encoder, cache, worker
        self.identity = encoder.identity()
        self._variant = _PRECISION + encoder.code_stamp()

    def cached(self, slide: TiledSlide) -> Path | None:
        path = self._cache.feature_path(slide, self.identity, self._variant)
        try:
            read_header(path)
        except SlideError:  # absent or damaged: either way it is made again
            return None
        self._cache.note_use(path)
        return path

    def features_of(self, slide: TiledSlide, advance: Advance = lambda tiles: None) -> Path:
        """The slide's file in the cache. `advance` hears of the tiles that had to be encoded."""
        if path := self.cached(slide):
            return path
        tiles = slide.tiles
        try:
            encoded = self._worker.encode(self._encoder, tiles, advance=advance)
        except SlideError:  # rare, so it is cheaper to start again than to check every slide first
            tiles = undamaged(tiles, slide.damaged)
            encoded = self._worker.encode(self._encoder, tiles)
        features = encoded.cpu().numpy()
        if not np.isfinite(features).all():
            raise SlideError(
                "bad_features",
                f"{self.identity} gave values that are not finite for {slide.path.name}. "
                "Try another encoder.",
            )
        thumbnail, bounds_origin = None, (0, 0)
        if tiles.placed:
            with SlideReader(slide.path) as reader:
                thumbnail = Image.fromarray(reader.thumbnail(THUMBNAIL_PX))
                bounds_origin = reader.bounds_origin
        content = self._cache.content_hash(slide.path)
        header = FeatureHeader(
            encoder=self.identity,
            precision=_PRECISION,
            tiling=slide.tiling,
            geometry=slide.geometry,
            tiles=len(tiles),
            slide_sha256=content,
            source=str(slide.path.absolute()),
            bounds_origin=bounds_origin,
            encoder_saw_slide=content in self._encoder.spec.trained_on,
            tiles_sha256=slide.sha256,
            damaged_tiles=slide.damaged + len(slide) - len(tiles),
            stain=slide.stain,
        )
        path = self._cache.feature_path(slide, self.identity, self._variant)
        write_feature_file(path, header, features, tiles.coords, thumbnail)
        return path
