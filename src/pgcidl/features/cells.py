"""Extracting a slide's features and, in the same pass, its cells' evidence for a fine map."""

import dataclasses
from collections.abc import Generator, Iterable, Mapping
from pathlib import Path

import numpy as np
from torch import Tensor

from pgcidl._atomic import atomic_path
from pgcidl._console import Advance, quietly
from pgcidl._errors import SlideError
from pgcidl.compute.pipeline import Features
from pgcidl.compute.runtime import Runtime
from pgcidl.compute.worker import Worker
from pgcidl.encoders.cells import CellEvidence
from pgcidl.encoders.encoder import Encoder
from pgcidl.features.extractor import Extractor
from pgcidl.slides.stream import Tiles
from pgcidl.slides.tileset import TileSet


class CellExtractor(Extractor):
    """Fills the cache as `plain` does, and also writes planes (N, R + 1, n, n) for `rows` (R, D).

    `wanted` has the file for each slide that needs them, by the slide's path.
    """

    def __init__(self, plain: Extractor, rows: Tensor, wanted: Mapping[Path, Path]) -> None:
        vars(self).update(vars(plain), _pipeline=None)
        encoder, self._wanted = plain.encoder, wanted
        network = CellEvidence(encoder, rows).cpu()
        self.side = network.side
        self.encoder = Encoder(encoder.spec, network, encoder.tile_px).to(encoder.device)

    def cached(self, slide: TileSet) -> Path | None:
        is_missing = slide.path in self._wanted and not self._wanted[slide.path].is_file()
        return None if is_missing else super().cached(slide)

    def encode(
        self, slides: Iterable[Tiles], runtime: Runtime, advance: Advance = quietly
    ) -> Generator[Features | SlideError, None, None]:
        """Encode in this process. The other ranks of torchrun could not build this network."""
        return super().encode(
            slides, dataclasses.replace(runtime, worker=Worker(runtime.workers)), advance
        )

    def split(self, outputs: Features) -> tuple[Features, Features]:
        """The tiles' vectors (N, D) and their planes (N, R + 1, n, n)."""
        vectors, planes = np.hsplit(outputs, [self.identity.width])
        return vectors, planes.reshape(len(outputs), -1, self.side, self.side)

    def _store(self, slide: TileSet, tiles: Tiles, features: Features) -> Path:
        vectors, planes = self.split(features)
        path = super()._store(slide, tiles, vectors)
        if slide.path in self._wanted:
            with atomic_path(self._wanted[slide.path]) as partial, partial.open("wb") as file:
                np.save(file, planes)
        return path
