"""Encoding slides into feature files, through the cache."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from pgcidl import formats
from pgcidl._console import Advance, log, progress, quietly
from pgcidl._errors import SlideError
from pgcidl.compute.pipeline import Features, Pipeline
from pgcidl.compute.precision import FULL, MIN_COSINE, fidelity
from pgcidl.compute.runtime import Runtime, succeeded
from pgcidl.compute.two_pass import View
from pgcidl.encoders.encoder import Encoder
from pgcidl.encoders.spec import TUNED
from pgcidl.features.file import FeatureHeader, read_header, write_feature_file
from pgcidl.slides.reader import THUMBNAIL_PX, SlideReader
from pgcidl.slides.stream import Tiles, undamaged
from pgcidl.slides.tileset import TileSet


class Extractor:
    """An encoder that fills the cache. Its weights must not change while it is in use."""

    def __init__(self, encoder: Encoder, runtime: Runtime) -> None:
        self.encoder, self._cache = encoder.to(runtime.device), runtime.cache
        self.identity, self._stamp = encoder.identity(), encoder.code_stamp()
        is_open = runtime.precision == "auto"
        self.precision = self._choose_precision(runtime) if is_open else runtime.precision
        self._pipeline: Pipeline | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Pickle without the pipeline, because another machine has other devices."""
        return self.__dict__ | {"_pipeline": None}

    def cached(self, slide: TileSet) -> Path | None:
        try:
            read_header(path := self._path(slide))
        except SlideError:  # absent or damaged: either way it is made again
            return None
        self._cache.note_use(path)
        return path

    def files(
        self, slides: Sequence[TileSet], runtime: Runtime
    ) -> Generator[Path | SlideError, None, None]:
        """Yield each slide's feature file in the cache, encoding those that are not there yet."""
        cached = []
        with progress("Searching the cache", len(slides)) as advance:
            for slide in slides:
                cached.append(self.cached(slide))
                advance(1)
        pending = [slide for slide, path in zip(slides, cached, strict=True) if not path]
        tiles = sum(map(len, pending))
        log.info(
            f"Features in {self.precision}: {len(slides) - len(pending)} slides cached, "
            f"{len(pending)} to encode ({tiles:,} tiles)."
        )
        with progress("Encoding", tiles) as advance:
            if runtime.cluster:
                made = runtime.each(self._extract_one, pending, advance, len)
            else:
                made = self.extract(pending, runtime, advance)
            with closing(made):
                yield from (path or next(made) for path in cached)

    def _extract_one(self, runtime: Runtime, slide: TileSet, advance: Advance) -> Path:
        (outcome,) = self.extract([slide], runtime, advance)
        return succeeded(outcome)

    def extract(
        self, slides: Sequence[TileSet], runtime: Runtime, advance: Advance = quietly
    ) -> Generator[Path | SlideError, None, None]:
        """Encode each slide in this process, and yield its new file. `advance` counts tiles."""
        with closing(self.encode((s.tiles for s in slides), runtime, advance)) as encoded:
            for slide in slides:
                try:
                    outcome: Path | SlideError = self._store(
                        slide, *self.without_damage(slide, next(encoded), runtime)
                    )
                except SlideError as error:
                    outcome = error
                yield outcome

    def without_damage(
        self, slide: TileSet, outcome: Features | SlideError, runtime: Runtime
    ) -> tuple[Tiles, Features]:
        """The slide's readable tiles and their features, given the `outcome` of encoding all.

        Damage is rare, so starting again is cheaper than checking every slide first.
        """
        tiles = slide.tiles
        if isinstance(outcome, SlideError):
            (outcome,) = self.encode([tiles := undamaged(tiles, slide.damaged)], runtime)
        return tiles, succeeded(outcome)

    def encode(
        self, slides: Iterable[Tiles], runtime: Runtime, advance: Advance = quietly
    ) -> Generator[Features | SlideError, None, None]:
        """Yield each slide's features (N, D), without storing them."""
        worker, devices = runtime.worker, runtime.devices
        if worker.processes == 1:
            if not self._pipeline:
                self._pipeline = Pipeline(self.encoder, devices, self.precision, worker.threads)
            yield from self._pipeline.encode(slides, advance)
            return
        view = View(bfloat16=self.precision == "bfloat16")
        for tiles in slides:
            try:
                yield worker.encode(self.encoder, tiles, view, advance).cpu().numpy()
            except SlideError as error:
                yield error

    def _choose_precision(self, runtime: Runtime) -> str:
        """The fastest precision whose features stay close to those of float32.

        A trained encoder or a user's module may rest on small differences, so it keeps float32.
        """
        encoder, name, lower = self.encoder, self.identity.name, runtime.fastest
        if lower == FULL or name.endswith(TUNED) or encoder.spec.is_module:
            return FULL

        def measure() -> str:
            (cosine,) = runtime.each(lambda on, *_: fidelity(encoder, on.devices[0], lower), [name])
            return str(succeeded(cosine))

        device = runtime.cluster.device if runtime.cluster else runtime.devices[0].type
        identity, version = asdict(self.identity), str(torch.__version__)
        key = formats.fidelity_key(identity, encoder.tile_px, lower, device, version)
        if (cosine := float(self._cache.remembered(key, measure))) >= MIN_COSINE:
            return lower
        log.info(f"In {lower}, {name} has a cosine of {cosine:.3f} with {FULL}, so that is used.")
        return FULL

    def _path(self, slide: TileSet) -> Path:
        content, variant = self._cache.content_hash(slide.path), self.precision + self._stamp
        tiling, encoder = asdict(slide.tiling), asdict(self.identity)
        key = formats.features_key(content, tiling, slide.sha256, encoder, variant)
        return self._cache.feature_path(key)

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
            encoder_saw_slide=content in self.encoder.spec.trained_on,
            tiles_sha256=slide.sha256,
            damaged_tiles=slide.damaged + len(slide) - len(tiles),
            stain=slide.stain,
        )
        write_feature_file(path := self._path(slide), header, features, tiles.coords, thumbnail)
        return path
