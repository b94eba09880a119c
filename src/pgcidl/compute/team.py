"""Sharing each slide's tiles between processes.

The leader does all that a single process would, and it alone holds the head, the optimiser and the
output folder. Followers only run its encoder, on their equal share of every slide.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pgcidl._console import Advance
from pgcidl._errors import SlideError
from pgcidl.compute.link import LEADER, Link
from pgcidl.compute.two_pass import PLAIN, View
from pgcidl.compute.worker import Worker
from pgcidl.encoders.encoder import Encoder
from pgcidl.encoders.registry import untrained_encoder
from pgcidl.slides.stain import StainMap
from pgcidl.slides.stream import Tiles


class Leader(Worker):
    def __init__(self, readers: int, link: Link) -> None:
        super().__init__(readers)
        self._link, self.processes = link, link.processes
        self._shared: Encoder | None = None

    def encode(
        self, encoder: Encoder, tiles: Tiles, view: View = PLAIN, advance: Advance | None = None
    ) -> Tensor:
        with self._exchange(encoder, tiles, view, None) as (own, faults):
            scale = len(tiles) / max(1, len(tiles[own]))
            with _noting(faults):
                tell = (lambda done: advance(done * scale)) if advance else None
                first = super().encode(encoder, tiles[own], view, tell)
            replies = self._replies(faults)
        return torch.cat([first, *(reply["features"].to(first.device) for reply in replies)])

    def backpropagate(self, encoder: Encoder, tiles: Tiles, view: View, gradients: Tensor) -> None:
        with self._exchange(encoder, tiles, view, gradients) as (own, faults):
            with _noting(faults):
                super().backpropagate(encoder, tiles[own], view, gradients[own])
            self._replies(faults)
            _sum_gradients(encoder, self._link)

    def weights_changed(self) -> None:
        self._shared = None

    @contextmanager
    def _exchange(
        self, encoder: Encoder, tiles: Tiles, view: View, gradients: Tensor | None
    ) -> Iterator[tuple[slice, list[SlideError]]]:
        """Yield the leader's own rows. A damaged slide is raised only once all are in step."""
        self._link.mid_exchange = True
        self._share(encoder)
        edges = (-(-len(tiles) * n // self.processes) for n in range(self.processes + 1))
        own, *shares = (slice(*ends) for ends in pairwise(edges))
        order = {
            "slide": [str(tiles.path.absolute()), tiles.side_px, tiles.tile_px, tiles.placed],
            "view": dataclasses.asdict(view),
            "stain": tiles.stain and dataclasses.asdict(tiles.stain),
        }
        for follower, rows in zip(self._link.followers, shares, strict=True):
            extra = {} if gradients is None else {"gradients": gradients[rows]}
            self._link.send(follower, order, coords=torch.tensor(tiles.coords[rows]), **extra)
        faults: list[SlideError] = []
        yield own, faults
        self._link.mid_exchange = False
        if faults:
            raise faults[0]

    def _share(self, encoder: Encoder) -> None:
        if encoder is self._shared:
            return
        spec = encoder.spec
        order = {
            "encoder": [spec.name, encoder.description, spec.mean, spec.std, encoder.tile_px],
            "trainable": [parameter.requires_grad for parameter in encoder.parameters()],
        }
        for follower in self._link.followers:
            self._link.send(follower, order)
        _copy_weights(encoder, self._link)
        self._shared = encoder

    def _replies(self, faults: list[SlideError]) -> list[dict[str, Tensor]]:
        replies = [self._link.receive(follower) for follower in self._link.followers]
        faults += [SlideError(*fault) for header, _ in replies for fault in header["faults"]]
        return [tensors for _, tensors in replies]


def dismiss(link: Link, outcome: dict[str, Any]) -> None:
    for follower in link.followers:
        link.send(follower, {"outcome": outcome})


def follow(link: Link, device: torch.device, readers: int) -> dict[str, Any]:
    """Carry out the leader's orders, and return the outcome that it dismisses with."""
    worker, described = Worker(readers), None
    while True:
        order, tensors = link.receive(LEADER)
        if "outcome" in order:
            return order["outcome"]
        if "encoder" in order:
            if order["encoder"] != described:
                described = order["encoder"]
                encoder = untrained_encoder(*described).to(device)
            for parameter, trains in zip(encoder.parameters(), order["trainable"], strict=True):
                parameter.requires_grad_(trains)
            _copy_weights(encoder, link)
        else:
            _do_share(worker, encoder, order, tensors, link)


def _do_share(
    worker: Worker, encoder: Encoder, order: dict[str, Any], tensors: dict[str, Tensor], link: Link
) -> None:
    path, side_px, tile_px, placed = order["slide"]
    stain = order["stain"] and StainMap(**order["stain"])
    tiles = Tiles(Path(path), side_px, tile_px, placed, tensors["coords"].numpy(), stain)
    view, gradients = View(**order["view"]), tensors.get("gradients")
    faults: list[SlideError] = []
    reply = {}
    with _noting(faults):
        if gradients is None:
            reply["features"] = worker.encode(encoder, tiles, view)
        else:
            encoder.zero_grad()
            worker.backpropagate(encoder, tiles, view, gradients.to(encoder.device))
    link.send(LEADER, {"faults": [[fault.status, fault.message] for fault in faults]}, **reply)
    if gradients is not None:
        _sum_gradients(encoder, link)


def _copy_weights(encoder: Encoder, link: Link) -> None:
    for tensor in encoder.network.state_dict().values():
        link.copy_from_leader(tensor)


def _sum_gradients(encoder: Encoder, link: Link) -> None:
    parameters = encoder.trainable()
    own = [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in parameters]
    totals = link.sum_at_leader(torch.cat(own)).split([p.numel() for p in parameters])
    for parameter, total in zip(parameters, totals, strict=True):
        parameter.grad = total.view_as(parameter)


@contextmanager
def _noting(faults: list[SlideError]) -> Iterator[None]:
    try:
        yield
    except SlideError as error:
        faults.append(error)
