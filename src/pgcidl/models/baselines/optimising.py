"""Optimisers and learning-rate schedules of the baselines' recipes."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from pgcidl.models.contract import OptimiserFactory, Progress

_LOOKAHEAD_STEPS, _LOOKAHEAD_SHARE = 6, 0.5


def adam(weight_decay: float, **settings: Any) -> OptimiserFactory:
    """Make fused Adam optimisers: with one slide a step, the update can outweigh the gradient."""
    return partial(torch.optim.Adam, weight_decay=weight_decay, fused=True, **settings)


def with_lookahead(optimiser: Optimizer) -> Optimizer:
    """Add Lookahead (Zhang, Lucas, Hinton and Ba, NeurIPS 2019): every 6 steps, go halfway back."""
    fast = [parameter.detach() for group in optimiser.param_groups for parameter in group["params"]]
    slow, steps = [weights.clone() for weights in fast], itertools.count(1)

    def pull_back(*_: object) -> None:
        if next(steps) % _LOOKAHEAD_STEPS == 0:
            for kept, current in zip(slow, fast, strict=True):
                current.copy_(kept.lerp_(current, _LOOKAHEAD_SHARE))

    optimiser.register_step_post_hook(pull_back)
    return optimiser


def cosine(done: float, floor: float = 0.0) -> float:
    """The factor on the learning rate in cosine decay, from 1 to `floor` as `done` goes to 1."""
    return floor + (1 - floor) * (1 + math.cos(math.pi * done)) / 2


def cosine_by_epoch(floor: float = 0.0) -> Callable[[Progress], float]:
    return lambda progress: cosine(progress.epoch / progress.epochs, floor)


def drop_halfway(factor: float) -> Callable[[Progress], float]:
    return lambda progress: 1.0 if progress.epoch < progress.epochs / 2 else factor
