"""Where the trainer's bags come from: feature files, or slides and an encoder that learns."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pgcidl.encoders.encoder import Encoder
from pgcidl.features.file import read_bag, read_header
from pgcidl.models.contract import Bag
from pgcidl.slides.grid import TiledSlide
from pgcidl.slides.reader import Pixels
from pgcidl.slides.stream import tile_batches
from pgcidl.training.two_pass import TwoPass


class Feed(Protocol):
    @property
    def encoder(self) -> Encoder | None:
        """The encoder to train, if any."""

    def bag(self, slide_id: str) -> Bag:
        """For evaluation."""

    def step(self, slide_ids: Sequence[str]) -> AbstractContextManager[list[Bag]]:
        """For training. Run `backward` inside the block; leaving it completes the gradients."""


class FrozenFeed:
    """Reads a bag each time it is needed, so that a cohort need not fit in memory."""

    encoder = None

    def __init__(self, files: Mapping[str, Path], device: torch.device) -> None:
        self._files, self._device = files, device
        self._sides_px = {name: read_header(path).geometry.side_px for name, path in files.items()}

    def bag(self, slide_id: str) -> Bag:
        features, coords = read_bag(self._files[slide_id])
        return as_bag(torch.from_numpy(features).to(self._device), coords, self._sides_px[slide_id])

    @contextmanager
    def step(self, slide_ids: Sequence[str]) -> Iterator[list[Bag]]:
        yield [self.bag(slide_id) for slide_id in slide_ids]


class EndToEndFeed:
    def __init__(self, slides: Mapping[str, TiledSlide], encoder: Encoder, workers: int) -> None:
        self.encoder, self._slides, self._workers = encoder, slides, workers

    def bag(self, slide_id: str) -> Bag:
        slide = self._slides[slide_id]
        features = self.encoder.eval().encode(self._batches(slide))
        return as_bag(features, slide.coords, slide.geometry.side_px)

    @contextmanager
    def step(self, slide_ids: Sequence[str]) -> Iterator[list[Bag]]:
        slides = [self._slides[slide_id] for slide_id in slide_ids]
        passes = [TwoPass(self.encoder.train(), partial(self._batches, slide)) for slide in slides]
        yield [
            as_bag(first.features, slide.coords, slide.geometry.side_px)
            for first, slide in zip(passes, slides, strict=True)
        ]
        for first in passes:
            first.second_pass()

    def _batches(self, slide: TiledSlide) -> Iterator[Pixels]:
        return tile_batches(slide, self.encoder.batch_size, self._workers)


def as_bag(features: Tensor, coords: NDArray[np.int64], side_px: int) -> Bag:
    return Bag(features, torch.from_numpy(coords // side_px).to(features.device))
