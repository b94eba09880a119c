"""Rehearsal: a few tiles of many slides, which join every step of the warm recipe.

One slide's gradient says little but "raise all" or "lower all", and a small lesion is met once an
epoch. So the warm head marks where each lesion probably is, and each step also learns to tell a few
of those tiles from other tissue. The marks are made once, or errors would confirm themselves.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from pgcidl.compute.two_pass import View, first_pass, second_pass
from pgcidl.compute.worker import Worker
from pgcidl.encoders.encoder import Encoder
from pgcidl.features.loading import BagLoader
from pgcidl.models.bag import Bag
from pgcidl.models.classifier import Classifier
from pgcidl.slides.stream import Tiles, among
from pgcidl.targets.base import Truth

LESION_TILES, OTHER_TILES = 8, 24  # in each step
MAX_BYTES = 256 * 2**20
_ENCODER_WEIGHT = 10  # against the slide's gradient, which is far noisier


@dataclass(frozen=True)
class Pool:
    """The tiles to rehearse, each as (training slide's number, tile's row), with repeats."""

    lesion: list[tuple[int, int]]
    other: list[tuple[int, int]]


def draw_pool(
    classifier: Classifier,
    load: BagLoader,
    train: Mapping[str, Truth],
    steps: int,
    tile_px: int,
    rng: np.random.Generator,
) -> Pool | None:
    """Draw the tiles that the steps will use, up to `MAX_BYTES`, if the model marks lesions."""
    if classifier.head.task.is_number:
        return None
    rounds = min(steps, max(1, MAX_BYTES // (3 * tile_px**2 * (LESION_TILES + OTHER_TILES))))
    labels, normal = np.array(list(train.values())), classifier.head.task.normal_class
    lesioned = np.flatnonzero(labels != normal)
    # Where all lesions are of one class, its slides have no tile that is known to lack one.
    others = np.flatnonzero((labels == normal) | (len(set(labels[lesioned])) > 1))
    in_lesion = Counter(np.resize(rng.permutation(lesioned), rounds * LESION_TILES).tolist())
    anywhere = Counter(np.resize(rng.permutation(others), rounds * OTHER_TILES).tolist())
    pool = Pool([], [])
    for number, (slide_id, label) in enumerate(train.items()):
        chances = classifier.head.lesion_chances(classifier.standardised(load(slide_id)), label)
        if chances is None:
            return None
        shares = chances.double().cpu().numpy()
        if count := in_lesion[number]:
            rows = rng.choice(len(shares), count, p=shares / shares.sum())
            pool.lesion.extend((number, row) for row in rows.tolist())
        rows = rng.integers(len(shares), size=anywhere[number])
        pool.other.extend((number, row) for row in rows.tolist())
    return pool


class Rehearsal:
    """Holds the pool's pixels. `slides` and `labels` are by the training slides' numbers."""

    def __init__(
        self, pool: Pool, slides: Sequence[Sequence[Tiles]], labels: Sequence[int], worker: Worker
    ) -> None:
        self._pool, self._labels, self._worker = pool, labels, worker
        rows_by_slide = defaultdict(list)
        for number, row in sorted({*pool.lesion, *pool.other}):
            rows_by_slide[number].append(row)
        self._pixels = {
            (number, row): tile
            for number, rows in rows_by_slide.items()
            for tiles, place in among(slides[number], np.array(rows))
            for row, tile in zip(rows[place], worker.read(tiles), strict=True)
        }

    def add_gradients(
        self, classifier: Classifier, encoder: Encoder, view: View, rng: np.random.Generator
    ) -> None:
        parts = (self._pool.lesion, LESION_TILES), (self._pool.other, OTHER_TILES)
        drawn = [part[n] for part, count in parts for n in rng.integers(len(part), size=count)]
        pixels = np.stack([self._pixels[key] for key in drawn])
        size = self._worker.chunk(encoder, view)
        batches = [pixels[start : start + size] for start in range(0, len(pixels), size)]
        # A tile that is drawn twice is augmented in two ways.
        places, view = np.arange(2 * len(drawn)).reshape(-1, 2), replace(view, seed=view.seed + 1)
        features = first_pass(encoder, batches, places, view).requires_grad_()
        labels = torch.tensor([self._labels[number] for number, _ in drawn], device=encoder.device)
        in_lesion = torch.arange(len(drawn), device=encoder.device) < LESION_TILES
        tiles = classifier.standardised(Bag(features)).features
        classifier.head.rehearsal_loss(tiles, labels, in_lesion).backward()
        if features.grad is not None:
            second_pass(encoder, batches, places, view, _ENCODER_WEIGHT * features.grad)
