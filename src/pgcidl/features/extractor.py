"""Slides to feature files, through the cache."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from pgcidl._console import Advance, quietly
from pgcidl._errors import SlideError
from pgcidl.compute.pipeline import Features, Pipeline
from pgcidl.compute.two_pass import View
from pgcidl.compute.worker import Worker
from pgcidl.encoders.encoder import Encoder
from pgcidl.features.cache import Cache
from pgcidl.features.file import FeatureHeader, read_header, write_feature_file
from pgcidl.slides.reader import THUMBNAIL_PX, SlideReader
from pgcidl.slides.stream import Tiles, undamaged
from pgcidl.slides.tileset import TileSet


class Extractor:
    """Encodes with weights that must not change while it is in use."""

    def __init__(self, encoder: Encoder, cache: Cache, precision: str) -> None:
        self._encoder, self._cache, self.precision = encoder, cache, precision
        self.identity, self._stamp = encoder.identity(), encoder.code_stamp()
        self._pipeline: Pipeline | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Another machine has other devices."""
        return self.__dict__ | {"_pipeline": None}

    def cached(self, slide: TileSet) -> Path | None:
        try:
            read_header(path := self._path(slide))
        except SlideError:  # absent or damaged: either way it is made again
            return None
        self._cache.note_use(path)
        return path

    def extract(
        self,
        slides: Sequence[TileSet],
        worker: Worker,
        devices: Sequence[torch.device],
        advance: Advance = quietly,
    ) -> Generator[Path | SlideError, None, None]:
        """Each slide's new file in the cache, in turn. `advance` hears of the tiles."""
        with closing(self.encode((s.tiles for s in slides), worker, devices, advance)) as encoded:
            for slide in slides:
                tiles, features = slide.tiles, next(encoded)
                try:
                    # Damage is rare, so starting again is cheaper than checking every slide first.
                    if isinstance(features, SlideError):
                        tiles = undamaged(tiles, slide.damaged)
                        (features,) = self.encode([tiles], worker, devices)
                    if isinstance(features, SlideError):
                        raise features
                    outcome: Path | SlideError = self._store(slide, tiles, features)
                except SlideError as error:
                    outcome = error
                del features
                yield outcome

    def encode(
        self,
        slides: Iterable[Tiles],
        worker: Worker,
        devices: Sequence[torch.device],
        advance: Advance = quietly,
    ) -> Generator[Features | SlideError, None, None]:
        if worker.processes == 1:
            if not self._pipeline:
                self._pipeline = Pipeline(self._encoder, devices, self.precision, worker.threads)
            yield from self._pipeline.encode(slides, advance)
            return
        view = View(bfloat16=self.precision == "bfloat16")
        for tiles in slides:
            try:
                yield worker.encode(self._encoder, tiles, view, advance).cpu().numpy()
            except SlideError as error:
                yield error

    def _path(self, slide: TileSet) -> Path:
        return self._cache.feature_path(slide, self.identity, self.precision + self._stamp)

    def _store(self, slide: TileSet, tiles: Tiles, features: Features) -> Path:
        if not np.isfinite([features.min(), features.max()]).all():
            raise SlideError(
                "bad_features",
                f"{self.identity} gave values that are not finite for {slide.path.name}. "
                "Try --precision float32, or another encoder.",
            )
        thumbnail, bounds_origin = None, (0, 0)
        if tiles.placed:
            with SlideReader(slide.path) as reader:
                thumbnail = Image.fromarray(reader.thumbnail(THUMBNAIL_PX))
                bounds_origin = reader.bounds_origin
        content = self._cache.content_hash(slide.path)
        header = FeatureHeader(
            encoder=self.identity,
            precision=self.precision,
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
        write_feature_file(path := self._path(slide), header, features, tiles.coords, thumbnail)
        return path
