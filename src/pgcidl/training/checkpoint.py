"""Checkpoints: the state of an end-to-end fit after some step."""

import shutil
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from pgcidl._errors import PgcidlError
from pgcidl._tensor_file import read_tensor_record, write_tensors
from pgcidl.evaluation.calibration import LabelledLogits
from pgcidl.formats import CHECKPOINT
from pgcidl.runs.history import Epoch

MIN_INTERVAL_S = 30.0
_MAX_SHARE_OF_TIME = 0.02


@dataclass
class Position:
    """Where training stands. The next `epoch` and `step`, with `seed`, fix all random numbers.

    `losses`, `norms` and `seconds` are this epoch's. `validation`, `inner` and `score_limit` are
    those of the best weights so far, as in `FoldResult`.
    """

    seed: int
    epoch: int = 0
    step: int = 0
    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    history: list[Epoch] = field(default_factory=list)
    validation: list[LabelledLogits] = field(default_factory=list)
    inner: list[LabelledLogits] | None = None
    score_limit: float | None = None
    seconds: float = 0.0

    def begin_next_epoch(self) -> None:
        self.epoch += 1
        self.step = 0
        self.losses = []
        self.norms = []
        self.seconds = 0.0


@dataclass
class State:
    """All that a fit goes on from. `renewed` is that of `KeptFeatures`."""

    position: Position
    network: nn.Module
    optimiser: torch.optim.Optimizer
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    renewed: dict[str, Tensor] = field(default_factory=dict)


class Checkpoint:
    """Saves and restores the state of one fit, in a folder that holds nothing else."""

    def __init__(self, folder: Path) -> None:
        self._path, self._features = folder / "checkpoint.safetensors", folder / "validation"
        self._due = 0.0

    def save(self, state: State) -> None:
        started = time.monotonic()
        parts = {
            "now": state.network.state_dict(),
            "best": state.best_weights,
            "renewed": state.renewed,
            **state.optimiser.state_dict()["state"],
        }
        tensors = {f"{part}/{name}": t for part in parts for name, t in parts[part].items()}
        write_tensors(self._path, tensors, state.position, CHECKPOINT)
        ended = time.monotonic()
        self._due = ended + max(MIN_INTERVAL_S, (ended - started) / _MAX_SHARE_OF_TIME)

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def restore(self, state: State) -> bool:
        """Load the checkpoint into `state`, and return whether there was one."""
        if not self._path.exists():
            return False
        try:
            state.position = read_tensor_record(self._path, Position, CHECKPOINT, "a checkpoint")
        except PgcidlError as error:
            raise PgcidlError(f"{error} Deleting it starts this fold again.") from error
        parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in load_file(self._path).items():
            part, _, name = key.partition("/")
            parts[part][name] = tensor.clone()  # or it would keep the replaced file mapped
        state.network.load_state_dict(parts.pop("now"))
        state.best_weights = parts.pop("best", {})
        state.renewed = parts.pop("renewed", {})
        moments = {int(index): tensors for index, tensors in parts.items()}
        state.optimiser.load_state_dict(state.optimiser.state_dict() | {"state": moments})
        return True

    def features(self, position: Position, slide: int, encode: Callable[[], Tensor]) -> Tensor:
        """A slide's features at an epoch's end, stored so that resuming need not encode them."""
        path = self._features / f"{position.epoch}-{slide}.safetensors"
        if not path.exists():
            write_tensors(path, {"features": encode()}, Position(position.seed), CHECKPOINT)
        return load_file(path)["features"]

    def drop_features(self) -> None:
        shutil.rmtree(self._features, ignore_errors=True)
