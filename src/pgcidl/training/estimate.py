"""How long training will take, from a short trial."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from pgcidl.compute.hardware import graph_bytes
from pgcidl.compute.sampling import draws_for
from pgcidl.compute.worker import Worker
from pgcidl.encoders.encoder import Encoder
from pgcidl.models.classifier import Classifier
from pgcidl.models.contract import Recipe
from pgcidl.slides.stream import Tiles
from pgcidl.training.feeds import as_bag
from pgcidl.training.loop import Trainer
from pgcidl.training.recipes import Tuning
from pgcidl.training.tuner import view_for

_TRIAL_TILES = 2000


@dataclass(frozen=True)
class Pace:
    """Seconds a tile: encoded as for prediction, in a first pass, and in a second."""

    plain: float
    first: float
    second: float
    sampled: bool

    def of_epoch(self, train: Sequence[int], val: Sequence[int]) -> float:
        """In seconds, from each slide's number of tiles."""
        again = sum(map(draws_for, train)) if self.sampled else sum(train)
        return self.first * sum(train) + self.second * again + self.plain * sum(val)


@dataclass(frozen=True)
class HeadCost:
    """For each tile: seconds in an epoch, seconds in prediction, and bytes kept for a step."""

    step: float
    forward: float
    graph_bytes: int


def measure_pace(worker: Worker, encoder: Encoder, tiles: Tiles, tuning: Tuning) -> Pace:
    encoder, view = copy.deepcopy(encoder), view_for(tuning, 0)
    encoder.train_last(tuning.encoder_stages)

    def backward(some: Tiles) -> None:
        worker.backpropagate(encoder, some, view, encoder.mean.new_ones(len(some), encoder.width))

    return Pace(
        plain=_pace(lambda some: worker.encode(encoder, some), worker, encoder, tiles),
        first=_pace(lambda some: worker.encode(encoder, some, view), worker, encoder, tiles),
        second=_pace(backward, worker, encoder, tiles, batches=1),
        sampled=tuning.second_pass == "sampled",
    )


def measure_head(classifier: Classifier, recipe: Recipe, tiles: int) -> HeadCost:
    """On noise. It leaves `classifier` trained on that."""
    task, tiles = classifier.head.task, min(tiles, _TRIAL_TILES)
    features = torch.randn(tiles, task.in_features, device=classifier.mean.device)
    bag = as_bag(features, [np.stack(np.divmod(np.arange(tiles), 32), 1)])
    labels = {str(number): number % task.classes for number in range(max(4, task.classes))}
    history = Trainer(classifier, lambda _: bag, recipe, labels, {}, np.random.default_rng(0)).fit()
    started = time.perf_counter()
    kept = graph_bytes(lambda: classifier(bag).logits.tolist())
    forward = time.perf_counter() - started
    return HeadCost(
        (history[-1].seconds or 0) / len(labels) / tiles, forward / tiles, kept // tiles
    )


def _pace(
    job: Callable[[Tiles], object], worker: Worker, encoder: Encoder, tiles: Tiles, batches: int = 2
) -> float:
    job(tiles[: worker.processes])  # a first call loads kernels and fits the chunk
    trial, started = tiles[: batches * encoder.batch_size * worker.processes], time.perf_counter()
    job(trial)
    if encoder.device.type == "cuda":
        torch.cuda.synchronize(encoder.device)
    return (time.perf_counter() - started) / len(trial)
