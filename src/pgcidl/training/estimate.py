"""How long training end to end will take, from a short trial on real tiles."""

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from pgcidl.encoders.encoder import Encoder
from pgcidl.passes.sampling import draws_for
from pgcidl.passes.worker import Worker
from pgcidl.slides.stream import Tiles
from pgcidl.training.recipes import Tuning
from pgcidl.training.tuner import view_for

_TRIAL_BATCHES = 2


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


def measure_pace(worker: Worker, encoder: Encoder, tiles: Tiles, tuning: Tuning) -> Pace:
    encoder, view = copy.deepcopy(encoder), view_for(tuning, 0)
    encoder.train_last(tuning.encoder_stages)
    batch = encoder.batch_size * worker.processes

    def pace(job: Callable[[Tiles], object], count: int) -> float:
        job(tiles[: worker.processes])  # a first call loads kernels and fits the chunk
        started = time.perf_counter()
        job(tiles[:count])
        if encoder.device.type == "cuda":
            torch.cuda.synchronize(encoder.device)
        return (time.perf_counter() - started) / len(tiles[:count])

    def backward(some: Tiles) -> None:
        worker.backpropagate(encoder, some, view, encoder.mean.new_ones(len(some), encoder.width))

    return Pace(
        plain=pace(lambda some: worker.encode(encoder, some), _TRIAL_BATCHES * batch),
        first=pace(lambda some: worker.encode(encoder, some, view), _TRIAL_BATCHES * batch),
        second=pace(backward, batch),
        sampled=tuning.second_pass == "sampled",
    )
