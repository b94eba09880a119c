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
from pgcidl.compute.cell_coder import CellCoder
from pgcidl.compute.pipeline import Encoded, Pipeline
from pgcidl.compute.precision import FULL, MIN_COSINE, fidelity
from pgcidl.compute.runtime import Runtime, succeeded
from pgcidl.compute.two_pass import View
from pgcidl.compute.worker import Worker
from pgcidl.encoders.cells import CellLayout, TileCells, cell_layout
from pgcidl.encoders.encoder import Encoder
from pgcidl.encoders.spec import TUNED
from pgcidl.features.file import FeatureHeader, read_header, write_feature_file
from pgcidl.slides.reader import THUMBNAIL_PX, SlideReader
from pgcidl.slides.stream import Tiles, undamaged
from pgcidl.slides.tileset import TileSet


class Extractor:
    """An encoder that fills the cache. Its weights must not change while it is in use.

    If it has cells, it stores them for the tiles of `--fine`, or with `always_cells` for any.
    """

    def __init__(self, encoder: Encoder, runtime: Runtime, always_cells: bool = False) -> None:
        self.encoder, self._cache = encoder.to(runtime.device), runtime.cache
        self._always_cells = always_cells
        self.identity, self._stamp = encoder.identity(), encoder.code_stamp()
        is_open = runtime.precision == "auto"
        self.precision = self._choose_precision(runtime) if is_open else runtime.precision
        self._pipeline: Pipeline | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Pickle without the pipeline, because another machine has other devices."""
        return self.__dict__ | {"_pipeline": None}

    def layout_for(self, slide: TileSet) -> CellLayout | None:
        """The layout of the cells that are stored for this slide, if any are."""
        if slide.geometry and (slide.tiling.fine or self._always_cells):
            return cell_layout(self.encoder)
        return None

    def cached(self, slide: TileSet) -> Path | None:
        path = self._path(slide)
        try:
            header = read_header(path)
        except SlideError:  # absent or damaged: either way it is made again
            return None
        if not header.cells and self.layout_for(slide):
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
        layout = self.layout_for(slides[0]) if slides else None  # a cohort has one tiling
        with closing(self.encode((s.tiles for s in slides), runtime, advance, layout)) as encoded:
            for slide in slides:
                try:
                    outcome: Path | SlideError = self._store(
                        slide, *self.without_damage(slide, next(encoded), runtime)
                    )
                except SlideError as error:
                    outcome = error
                yield outcome

    def without_damage(
        self, slide: TileSet, outcome: Encoded | SlideError, runtime: Runtime
    ) -> tuple[Tiles, Encoded]:
        """The slide's readable tiles and their encoding, given the `outcome` of encoding all.

        Damage is rare, so starting again is cheaper than checking every slide first.
        """
        tiles = slide.tiles
        if isinstance(outcome, SlideError):
            tiles = undamaged(tiles, slide.damaged)
            (outcome,) = self.encode([tiles], runtime, layout=self.layout_for(slide))
        return tiles, self._finite(slide, succeeded(outcome))

    def encode(
        self,
        slides: Iterable[Tiles],
        runtime: Runtime,
        advance: Advance = quietly,
        layout: CellLayout | None = None,
    ) -> Generator[Encoded | SlideError, None, None]:
        """Yield each slide's features, and with a `layout` its cells, without storing them."""
        worker, devices = runtime.worker, runtime.devices
        if worker.processes == 1:
            if not self._pipeline:
                self._pipeline = Pipeline(self.encoder, devices, self.precision, worker.threads)
            yield from self._pipeline.encode_with_cells(slides, layout, advance)
            return
        for tiles in slides:
            try:
                yield self._on_all_ranks(tiles, layout, worker, advance)
            except SlideError as error:
                yield error

    def _on_all_ranks(
        self, tiles: Tiles, layout: CellLayout | None, worker: Worker, advance: Advance
    ) -> Encoded:
        view = View(bfloat16=self.precision == "bfloat16", for_coding=layout is not None)
        if layout is None:
            return Encoded(worker.encode(self.encoder, tiles, view, advance).cpu().numpy())
        width = self.encoder.width
        features = np.empty((len(tiles), width), np.float32)
        coder = CellCoder(layout, len(tiles), width)
        size = coder.code.shape.block_tiles
        step = size * worker.processes  # a block for each rank at a time, which bounds the memory
        for start in range(0, len(tiles), step):
            rows = worker.encode(self.encoder, tiles[start : start + step], view, advance)
            for first in range(0, len(rows), size):
                block = TileCells.of_rows(rows[first : first + size], layout, width)
                features[start + first :][:size] = block.vectors.cpu().numpy()
                coder.add(start + first, block)
        return Encoded(features, coder.code)

    def _finite(self, slide: TileSet, encoded: Encoded) -> Encoded:
        parts = [encoded.features]
        if encoded.cells:
            parts.append(encoded.cells.directions)
        if not np.isfinite([(part.min(), part.max()) for part in parts]).all():
            raise SlideError(
                "bad_features",
                f"{self.identity} gave values that are not finite for {slide.path.name}. "
                "Try --precision float32, or another encoder.",
            )
        return encoded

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

    def _store(self, slide: TileSet, tiles: Tiles, encoded: Encoded) -> Path:
        features, cells = encoded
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
            cells=cells.shape if cells else None,
        )
        path = self._path(slide)
        write_feature_file(path, header, features, tiles.coords, thumbnail, cells)
        return path
