"""Splitting each slide's tiles between the processes that torchrun started.

Rank 0 does all that a single process would, and it alone holds the head, the optimiser and the
output folder. The other ranks only run its encoder, on an equal share of every slide. Messages are
pickled, as in all of torch.distributed's object collectives, so the network must be a trusted one.
"""

import atexit
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from pgcidl._console import Advance
from pgcidl._errors import PgcidlError, SlideError
from pgcidl.compute.two_pass import PLAIN, View
from pgcidl.compute.worker import AnyTiles, Worker
from pgcidl.encoders.encoder import Encoder
from pgcidl.encoders.registry import untrained_encoder
from pgcidl.slides.stream import Tiles

# The other ranks wait while rank 0 checks slides or fits a head. A process that dies is noticed
# at once, by its closed connection.
_TIMEOUT = timedelta(days=7)


class _Group:
    """A gloo process group of all ranks, whose collectives start or end at rank 0."""

    def __init__(self) -> None:
        self._handle: Any = None
        if distributed.is_initialized():  # the caller's own group may not be gloo
            self._handle = distributed.new_group(backend="gloo", timeout=_TIMEOUT)
        else:
            distributed.init_process_group("gloo", timeout=_TIMEOUT)
            atexit.register(distributed.destroy_process_group)
        self.size = distributed.get_world_size()
        self.mid_exchange = False  # if true, the other ranks are not waiting for a message

    def run(self, collective: Callable[..., object], *arguments: object) -> None:
        try:
            collective(*arguments, 0, group=self._handle)
        except RuntimeError as error:
            raise PgcidlError(
                "Another process of this job has stopped. Run the same command again to go on."
            ) from error

    def scatter(self, messages: Sequence[object] | None = None) -> Any:
        """Return this rank's message. Only rank 0 gives `messages`, one for each rank."""
        self.run(distributed.scatter_object_list, received := [None], messages)
        return received[0]


# One group for the life of the process, because torchrun's store serves only one.
_group = functools.cache(_Group)


class DistributedWorker(Worker):
    """Rank 0's worker, which splits both passes between all ranks. The others run `serve`."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.processes = _group().size
        self._sent: Encoder | None = None

    def encode(
        self, encoder: Encoder, tiles: AnyTiles, view: View = PLAIN, advance: Advance | None = None
    ) -> Tensor:
        shares = self._exchange(encoder, tiles, view, None, advance)
        return torch.from_numpy(np.concatenate(shares)).to(encoder.device)

    def backpropagate(
        self, encoder: Encoder, tiles: AnyTiles, view: View, gradients: Tensor
    ) -> None:
        self._exchange(encoder, tiles, view, gradients.detach().cpu().numpy(), None)

    def weights_changed(self) -> None:
        self._sent = None

    def _exchange(
        self, encoder: Encoder, tiles: AnyTiles, view: View, gradients: Any, advance: Advance | None
    ) -> list[Any]:
        """Run one pass on all ranks. A damaged slide is raised only once they are all in step."""
        _group().mid_exchange = True
        if encoder is not self._sent:
            spec, trainable = encoder.spec, [p.requires_grad for p in encoder.parameters()]
            architecture = spec.name, encoder.description, spec.mean, spec.std, encoder.tile_px
            _group().scatter([("encoder", architecture, trainable)] * self.processes)
            _broadcast_weights(encoder)
            self._sent = encoder
        edges = (-(-len(tiles) * n // self.processes) for n in range(self.processes + 1))
        absolute = replace(tiles, path=tiles.path.absolute()) if isinstance(tiles, Tiles) else tiles
        messages = [
            ("tiles", absolute[rows], view, None if gradients is None else gradients[rows])
            for rows in starmap(slice, pairwise(edges))
        ]
        _, own, _, own_gradients = _group().scatter(messages)
        scale = len(tiles) / max(1, len(own))
        progress = (lambda done: advance(done * scale)) if advance else None
        results: list[Any] = [None] * self.processes
        _run_share(self, encoder, tiles[: len(own)], view, own_gradients, progress, results)
        _group().mid_exchange = False
        if errors := [result for result in results if isinstance(result, SlideError)]:
            raise errors[0]
        return results


def serve(device: torch.device, threads: int) -> object:
    """Compute this rank's share of each pass until rank 0 calls `release`; return its outcome."""
    worker, built = Worker(threads), None
    while True:
        match _group().scatter():
            case "release", outcome:
                return outcome
            case "encoder", architecture, trainable:
                if architecture != built:
                    encoder, built = untrained_encoder(*architecture).to(device), architecture
                for parameter, trains in zip(encoder.parameters(), trainable, strict=True):
                    parameter.requires_grad_(trains)
                _broadcast_weights(encoder)
            case "tiles", tiles, view, gradients:
                encoder.zero_grad()
                _run_share(worker, encoder, tiles, view, gradients)


def release(outcome: object) -> None:
    """On rank 0, make `serve` return `outcome`, which must be picklable, on all other ranks.

    After an exchange that was cut off this does nothing: they stop when this process ends.
    """
    if not _group().mid_exchange:
        _group().scatter([("release", outcome)] * _group().size)


def _run_share(
    worker: Worker,
    encoder: Encoder,
    tiles: AnyTiles,
    view: View,
    gradients: Any,
    advance: Advance | None = None,
    results: list[Any] | None = None,
) -> None:
    """Encode this rank's tiles, or backpropagate `gradients` (a NumPy array) through them.

    Rank 0 gets each rank's features or `SlideError` in `results`, and the sum of all gradients.
    """
    result: object = None
    try:
        if gradients is None:
            result = Worker.encode(worker, encoder, tiles, view, advance).cpu().numpy()
        else:
            on_device = torch.tensor(gradients, device=encoder.device)
            Worker.backpropagate(worker, encoder, tiles, view, on_device)
    except SlideError as error:
        result = error
    _group().run(distributed.gather_object, result, results)
    if gradients is not None:
        parameters = encoder.trainable()
        own = [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters]
        _group().run(distributed.reduce, total := torch.cat(own).cpu())
        parts = total.to(encoder.device).split([p.numel() for p in parameters])
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.grad = part.view_as(parameter)


def _broadcast_weights(encoder: Encoder) -> None:
    for tensor in encoder.network.state_dict().values():
        _group().run(distributed.broadcast, staged := tensor.cpu().contiguous())
        tensor.copy_(staged)
