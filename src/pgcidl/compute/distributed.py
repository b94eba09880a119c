"""Splitting each slide's tiles between the processes that torchrun started.

Rank 0 does all that a single process would, and it alone holds the head, the optimiser and the
output folder. The other ranks only run its encoder, on an equal share of every slide. Messages are
pickled, as in all of torch.distributed's object collectives, so the network must be a trusted one.
"""

import atexit
import functools
import math
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import replace
from datetime import timedelta
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from pgcidl._console import Advance, quietly
from pgcidl._errors import PgcidlError, SlideError
from pgcidl.compute.cell_coder import CellCoder
from pgcidl.compute.pipeline import Encoded
from pgcidl.compute.two_pass import PLAIN, View
from pgcidl.compute.worker import AnyTiles, EncodeSlides, Worker
from pgcidl.encoders.cells import CellLayout, TileCells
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
        received = [None]
        self.run(distributed.scatter_object_list, received, messages)
        return received[0]


# One group for the life of the process, because torchrun's store serves only one.
_group = functools.cache(_Group)


class DistributedWorker(Worker):
    """Rank 0's worker, which splits both passes between all ranks. The others run `serve`."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.processes = _group().size
        self._local = Worker(threads)
        self._sent: Encoder | None = None

    def pipeline(
        self, encoder: Encoder, devices: Sequence[torch.device], precision: str
    ) -> EncodeSlides:
        def encode_slides(
            slides: Iterable[Tiles], advance: Advance, layout: CellLayout | None
        ) -> Generator[Encoded | SlideError, None, None]:
            view = View(bfloat16=precision == "bfloat16", for_coding=layout is not None)
            for tiles in slides:
                try:
                    if layout:
                        yield self._with_cells(encoder, tiles, view, advance, layout)
                    else:
                        yield Encoded(self.encode(encoder, tiles, view, advance).cpu().numpy())
                except SlideError as error:
                    yield error

        return encode_slides

    def encode(
        self, encoder: Encoder, tiles: AnyTiles, view: View = PLAIN, advance: Advance = quietly
    ) -> Tensor:
        shares = self._exchange(encoder, tiles, view, None, advance)
        return torch.cat([torch.from_numpy(share) for share in shares]).to(encoder.device)

    def backpropagate(
        self, encoder: Encoder, tiles: AnyTiles, view: View, gradients: Tensor
    ) -> None:
        self._exchange(encoder, tiles, view, gradients.detach().cpu().numpy(), quietly)

    def weights_changed(self) -> None:
        self._sent = None

    def _with_cells(
        self, encoder: Encoder, tiles: Tiles, view: View, advance: Advance, layout: CellLayout
    ) -> Encoded:
        features = np.empty((len(tiles), encoder.width), np.float32)
        coder = CellCoder(layout, len(tiles), encoder.width)
        size = coder.code.shape.block_tiles
        step = size * self.processes  # a block for each rank at a time, which bounds the memory
        for start in range(0, len(tiles), step):
            rows = self.encode(encoder, tiles[start : start + step], view, advance)
            for first in range(0, len(rows), size):
                block = TileCells.of_rows(rows[first : first + size], layout, encoder.width)
                features[start + first :][:size] = block.vectors.cpu().numpy()
                coder.add(start + first, block)
        return Encoded(features, coder.code)

    def _exchange(
        self, encoder: Encoder, tiles: AnyTiles, view: View, gradients: Any, advance: Advance
    ) -> list[Any]:
        """Run one pass on all ranks. A damaged slide is raised only once they are all in step."""
        if encoder.spec.is_module:
            raise PgcidlError(
                "A module cannot be sent to torchrun's other processes. Use one process, or save "
                "the model in timm's or transformers' layout and give its folder."
            )
        _group().mid_exchange = True
        if encoder is not self._sent:
            self._send(encoder)
        absolute = replace(tiles, path=tiles.path.absolute()) if isinstance(tiles, Tiles) else tiles
        edges = [math.ceil(len(tiles) * n / self.processes) for n in range(self.processes + 1)]
        messages = []
        for start, stop in pairwise(edges):
            their_gradients = None if gradients is None else gradients[start:stop]
            messages.append(("tiles", absolute[start:stop], view, their_gradients))
        _, _, _, our_gradients = _group().scatter(messages)
        ours = tiles[: edges[1]]

        def advance_all(done: float) -> None:
            advance(done * len(tiles) / len(ours))

        results: list[Any] = [None] * self.processes
        _run_share(self._local, encoder, ours, view, our_gradients, advance_all, results)
        _group().mid_exchange = False
        for result in results:
            if isinstance(result, SlideError):
                raise result
        return results

    def _send(self, encoder: Encoder) -> None:
        spec = encoder.spec
        architecture = spec.name, encoder.description, spec.mean, spec.std, encoder.tile_px
        trainable = [parameter.requires_grad for parameter in encoder.parameters()]
        _group().scatter([("encoder", architecture, trainable)] * self.processes)
        _broadcast_weights(encoder)
        self._sent = encoder


def serve(device: torch.device, threads: int) -> object:
    """Compute this rank's share of each pass until rank 0 calls `release`; return its outcome."""
    worker = Worker(threads)
    built = None
    while True:
        match _group().scatter():
            case "release", outcome:
                return outcome
            case "encoder", architecture, trainable:
                if architecture != built:
                    encoder = untrained_encoder(*architecture).to(device)
                    built = architecture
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
    advance: Advance = quietly,
    results: list[Any] | None = None,
) -> None:
    """Encode this rank's tiles, or backpropagate `gradients` (a NumPy array) through them.

    Rank 0 gets each rank's features or `SlideError` in `results`, and the sum of all gradients.
    """
    result: object = None
    try:
        if gradients is None:
            result = worker.encode(encoder, tiles, view, advance).cpu().numpy()
        else:
            on_device = torch.tensor(gradients, device=encoder.device)
            worker.backpropagate(encoder, tiles, view, on_device)
    except SlideError as error:
        result = error
    _group().run(distributed.gather_object, result, results)
    if gradients is not None:
        parameters = encoder.trainable()
        flat = [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters]
        total = torch.cat(flat).cpu()
        _group().run(distributed.reduce, total)
        parts = total.to(encoder.device).split([p.numel() for p in parameters])
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.grad = part.view_as(parameter)


def _broadcast_weights(encoder: Encoder) -> None:
    for tensor in encoder.network.state_dict().values():
        staged = tensor.cpu().contiguous()
        _group().run(distributed.broadcast, staged)
        tensor.copy_(staged)
