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
from pgcidl.compute.cache import unchanged
from pgcidl.compute.devices import FULL
from pgcidl.compute.executors import HEAVY, succeeded
from pgcidl.compute.pipeline import FAILED_TRIAL, MIN_COSINE, Encoded, fidelity
from pgcidl.compute.runtime import Runtime
from pgcidl.compute.worker import EncodeSlides
from pgcidl.encoders.cells import CellLayout, cell_layout
from pgcidl.encoders.encoder import Encoder
from pgcidl.encoders.spec import TUNED
from pgcidl.features.bags import BagFile
from pgcidl.features.file import FeatureHeader, read_header, write_feature_file
from pgcidl.outlines.regions import shares_tissue
from pgcidl.slides.reader import THUMBNAIL_PX, SlideReader
from pgcidl.slides.stream import Tiles, undamaged
from pgcidl.slides.tileset import TileSet


class Extractor:
    """An encoder that fills the cache. Its weights must not change while it is in use.

    If it has cells, it stores them for the tiles of `--fine`, or with `always_cells` for any.
    """

    def __init__(self, encoder: Encoder, runtime: Runtime, always_cells: bool = False) -> None:
        self.encoder = encoder.to(runtime.device)
        self.identity = encoder.identity()
        self._stamp = encoder.code_stamp()
        self._cache = runtime.cache
        self._always_cells = always_cells
        self._pipeline: EncodeSlides | None = None
        self.precision = runtime.precision
        if self.precision == "auto":
            self.precision = self._choose_precision(runtime)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle without the pipeline, because another machine has other devices."""
        return self.__dict__ | {"_pipeline": None}

    def layout_for(self, slide: TileSet) -> CellLayout | None:
        """The layout of the cells that are stored for this slide, if any are."""
        if slide.geometry and (slide.tiling.fine or self._always_cells):
            return cell_layout(self.encoder)
        return None

    def cached(self, slide: TileSet) -> Path | None:
        """The slide's file in the cache, if that has all that is wanted of it."""
        try:
            path = self._path(slide, self._content_hash(slide))
            header = read_header(path)
        except SlideError:  # it is absent or damaged, or else encoding will report a changed slide
            return None
        if not header.cells and self.layout_for(slide):
            return None
        self._cache.note_use(path)
        return path

    def files(self, slides: Sequence[TileSet], runtime: Runtime) -> list[BagFile | SlideError]:
        """Each slide's feature file in the cache, encoding those that are not there yet.

        A slide's failure or damage is logged as soon as it is known.
        """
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
        executor = runtime.executor(HEAVY)
        with progress("Encoding", tiles) as advance:
            if executor.is_local:  # one pipeline, so that each slide overlaps with the next
                made = self._extract(pending, runtime, advance)
            else:
                made = executor.map(self._extract_one, pending, advance, len)
            with closing(made):
                pairs = zip(slides, cached, strict=True)
                return [_reported(slide, path or next(made)) for slide, path in pairs]

    def _without_damage(
        self, slide: TileSet, outcome: Encoded | SlideError, runtime: Runtime
    ) -> tuple[Tiles, Encoded]:
        """The slide's readable tiles and their encoding, given the `outcome` of encoding all.

        Damage is rare, so starting again is cheaper than checking every slide first.
        """
        tiles = slide.tiles
        if isinstance(outcome, SlideError):
            with unchanged(slide.states):
                tiles = undamaged(tiles, slide.damaged)
            (outcome,) = self.encode([tiles], runtime, layout=self.layout_for(slide))
        encoded = succeeded(outcome)
        parts = [encoded.features]
        if encoded.cells:
            parts.append(encoded.cells.directions)
        if not np.isfinite([(part.min(), part.max()) for part in parts]).all():
            raise SlideError(
                "bad_features",
                f"{self.identity} gave values that are not finite for {slide.path.name}. "
                "Try --precision float32, or another encoder.",
            )
        return tiles, encoded

    def encode(
        self,
        slides: Iterable[Tiles],
        runtime: Runtime,
        advance: Advance = quietly,
        layout: CellLayout | None = None,
    ) -> Generator[Encoded | SlideError, None, None]:
        """Yield each slide's features, and with a `layout` its cells, without storing them."""
        if not self._pipeline:
            self._pipeline = runtime.worker.pipeline(self.encoder, runtime.devices, self.precision)
        yield from self._pipeline(slides, advance, layout)

    def _extract_one(self, runtime: Runtime, slide: TileSet, advance: Advance) -> Path:
        (outcome,) = self._extract([slide], runtime, advance)
        return succeeded(outcome)

    def _extract(
        self, slides: Sequence[TileSet], runtime: Runtime, advance: Advance
    ) -> Generator[Path | SlideError, None, None]:
        """Encode each slide with this runtime, and yield its new file. `advance` counts tiles."""
        layout = self.layout_for(slides[0]) if slides else None  # a cohort has one tiling
        with closing(self.encode((s.tiles for s in slides), runtime, advance, layout)) as outcomes:
            for slide in slides:
                try:
                    yield self._store(slide, *self._without_damage(slide, next(outcomes), runtime))
                except SlideError as error:
                    yield error.without_traceback()

    def _choose_precision(self, runtime: Runtime) -> str:
        """The fastest precision whose features stay close to those of float32.

        A trained encoder or a user's module may rest on small differences, so it keeps float32.
        """
        encoder = self.encoder
        name = self.identity.name
        lower = runtime.fastest
        if lower == FULL or name.endswith(TUNED) or encoder.spec.is_module:
            return FULL

        def trial(on: Runtime, precision: str, advance: Advance) -> float:
            return fidelity(encoder, on.devices[0], precision)

        def measure() -> str:
            (cosine,) = runtime.executor(HEAVY).map(trial, [lower])
            return str(succeeded(cosine))

        device = runtime.encoding_device
        version = str(torch.__version__)
        key = formats.fidelity_key(asdict(self.identity), encoder.tile_px, lower, device, version)
        # An error in the trial may pass, so it is not remembered.
        unmeasured = "", str(FAILED_TRIAL)
        cosine = float(self._cache.remembered(key, measure, lambda text: text not in unmeasured))
        if cosine >= MIN_COSINE:
            return lower
        log.info(f"In {lower}, {name} has a cosine of {cosine:.3f} with {FULL}, so that is used.")
        return FULL

    def _content_hash(self, slide: TileSet) -> str:
        """The hash of the bytes that its tiles were chosen from, and so far have been read from."""
        with unchanged(slide.states):
            return self._cache.content_hash(slide.path)

    def _path(self, slide: TileSet, content: str) -> Path:
        tiling = asdict(slide.tiling)
        variant = self.precision + self._stamp
        key = formats.features_key(content, tiling, slide.sha256, asdict(self.identity), variant)
        return self._cache.feature_path(key)

    def _store(self, slide: TileSet, tiles: Tiles, encoded: Encoded) -> Path:
        features, cells = encoded
        thumbnail = None
        bounds_origin = (0, 0)
        if tiles.placed:
            with unchanged(slide.states), SlideReader(slide.path) as reader:
                thumbnail = Image.fromarray(reader.thumbnail(THUMBNAIL_PX))
                bounds_origin = reader.bounds_origin
        content = self._content_hash(slide)
        header = FeatureHeader(
            encoder=self.identity,
            precision=self.precision,
            tiling=slide.tiling,
            geometry=slide.geometry,
            tiles=len(tiles),
            slide_sha256=content,
            source=str(slide.path.absolute()),
            bounds_origin=bounds_origin,
            encoder_saw_slide=shares_tissue(content, self.encoder.spec.trained_on),
            tiles_sha256=slide.sha256,
            damaged_tiles=slide.damaged + len(slide) - len(tiles),
            stain=slide.stain,
            cells=cells.shape if cells else None,
        )
        path = self._path(slide, content)
        write_feature_file(path, header, features, tiles.coords, thumbnail, cells)
        return path


def _reported(slide: TileSet, outcome: Path | SlideError) -> BagFile | SlideError:
    if isinstance(outcome, SlideError):
        log.warning(outcome.message)
        return outcome
    file = BagFile.own(outcome)
    if file.header.damaged_tiles:
        log.warning(f"{slide.path.name}: Damaged tiles skipped: {file.header.damaged_tiles}.")
    return file
