"""What both ways of training an encoder share: the state, its checkpoint, and validation."""

import shutil
import time
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from pgcidl._console import Advance, quietly
from pgcidl._errors import PgcidlError
from pgcidl.compute.two_pass import PLAIN, View
from pgcidl.compute.worker import Worker
from pgcidl.encoders.encoder import Encoder
from pgcidl.evaluation.calibration import LabelledLogits
from pgcidl.features.loading import as_bag, one_by_one
from pgcidl.formats import CHECKPOINT, read_tensor_record, write_tensors
from pgcidl.models.abilities import MapsTissue
from pgcidl.models.bag import Bag
from pgcidl.models.classifier import Classifier
from pgcidl.models.contract import Progress
from pgcidl.results.answers import Truth
from pgcidl.runs.run import Epoch
from pgcidl.slides.stream import Tiles
from pgcidl.targets.base import Target, Validation
from pgcidl.training import steps
from pgcidl.training.recipes import EndToEndRecipe

_MIN_INTERVAL_S = 30.0
_MAX_SHARE_OF_TIME = 0.02  # that goes into saving checkpoints
_SLIDES_OF_A_CLASS = 8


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

    def epoch_record(
        self, stage: int, validation: Validation, is_kept: bool, first_step: int = 0
    ) -> Epoch:
        """This epoch's entry in the history, with the means from `first_step` on."""
        train_loss = float(np.mean(self.losses[first_step:]))
        norm = float(np.mean(self.norms[first_step:]))
        loss, accuracy, _ = validation
        return Epoch(
            stage, self.epoch + 1, train_loss, loss, accuracy, norm, is_kept, True, self.seconds
        )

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
        self._path = folder / "checkpoint.safetensors"
        self._features = folder / "validation"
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
        self._due = ended + max(_MIN_INTERVAL_S, (ended - started) / _MAX_SHARE_OF_TIME)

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


@dataclass(kw_only=True)
class EncoderTrainer(ABC):
    """Trains end to end. It sees training and validation slides only.

    `train` and `val` map bags to their labels, and `slides` to their tiles.
    """

    classifier: Classifier
    encoder: Encoder
    target: Target
    recipe: EndToEndRecipe
    slides: Mapping[str, Sequence[Tiles]]
    train: Mapping[str, Truth]
    val: Mapping[str, Truth]
    worker: Worker
    checkpoint: Checkpoint
    seed: int
    balanced: bool = False

    def __post_init__(self) -> None:
        rates = (
            (list(self.classifier.parameters()), self.recipe.head_lr),
            (self.recipe.unfreeze(self.encoder), self.recipe.rate_for(self.encoder)),
        )
        groups = [{"params": group, "lr": rate, "peak_lr": rate} for group, rate in rates]
        self._state = State(
            Position(self.seed),
            nn.ModuleDict({"head": self.classifier, "encoder": self.encoder}),
            self.recipe.optimiser(groups),
        )

    def fit(self) -> steps.FoldResult:
        """Train, from the checkpoint if there is one, and leave the weights that are kept."""
        self._train()
        state = self._state
        state.network.load_state_dict(state.best_weights)
        self.worker.weights_changed()
        state.network.eval().zero_grad()
        at = state.position
        return steps.FoldResult(
            self.classifier, at.history, at.validation, at.inner, at.score_limit
        )

    @abstractmethod
    def _train(self) -> None: ...

    def _rng(self, *key: int) -> np.random.Generator:
        seed = self._state.position.seed
        return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))

    def _update(self, slide_ids: Sequence[str], so_far: Progress) -> None:
        """Take the optimiser's step, unless these slides gave a gradient that is not finite."""
        optimiser = self._state.optimiser
        groups = [*steps.clip_groups(self.classifier.head), self.encoder.trainable()]
        sums = [p.grad.sum() for group in groups for p in group if p.grad is not None]
        if not all(total.isfinite() for total in sums):
            raise steps.NotFiniteError("gradient", slide_ids)
        steps.clip_gradients(groups, self.recipe.max_gradient_norm)
        steps.set_rates(optimiser, self.recipe.schedule(so_far))
        optimiser.step()
        optimiser.zero_grad()
        self.worker.weights_changed()

    def _validate(self, advance: Advance) -> list[LabelledLogits]:
        """The validation slides' logits, once the head has measured itself again."""
        head = self.classifier.head
        read = one_by_one(partial(self._plain_bag, advance))
        if isinstance(head, MapsTissue):
            # Slides that trained the encoder score further apart than new ones will.
            if {*self.val.values()} == {*self.train.values()}:
                bags = steps.labelled_bags(self.classifier, read, self.val)
            else:
                uncounted = one_by_one(partial(self._plain_bag, quietly))
                bags = steps.labelled_bags(self.classifier, uncounted, self._some_of_each_class())
            head.remeasure(bags, self.balanced)
        return steps.labelled_logits(self.classifier, read, self.val)

    def _keep(self, validation: list[LabelledLogits]) -> None:
        """Make the present weights the ones that training ends with."""
        at = self._state.position
        self._state.best_weights = steps.copy_of_weights(self._state.network)
        at.validation = validation
        at.inner = None  # they were the frozen model's
        if self.val:  # their features are at hand now
            names = steps.for_score_limit(list(self.val))
            bags = (self._plain_bag(quietly, name) for name in names)
            at.score_limit = steps.score_limit(steps.top_score(self.classifier, b) for b in bags)

    def _some_of_each_class(self) -> dict[str, Truth]:
        seen = Counter[Truth]()
        chosen = {}
        for name, label in self.train.items():
            seen[label] += 1
            if seen[label] <= _SLIDES_OF_A_CLASS:
                chosen[name] = label
        return chosen

    def _plain_bag(self, advance: Advance, name: str) -> Bag:
        """Encode a bag without augmentation, as prediction will."""
        index = [*self.val, *self.train].index(name)
        encode = partial(self._encode, name, PLAIN, advance)
        features = self.checkpoint.features(self._state.position, index, encode)
        if not features.isfinite().all():
            raise steps.NotFiniteError("loss", [name])
        return self._bag(name, features.to(self.encoder.device))

    def _encode(self, name: str, view: View, advance: Advance) -> Tensor:
        slides = self.slides[name]
        return torch.cat([self.worker.encode(self.encoder, t, view, advance) for t in slides])

    def _bag(self, name: str, features: Tensor) -> Bag:
        return as_bag(features, [tiles.cells for tiles in self.slides[name]])

    def _size(self, name: str) -> int:
        return sum(map(len, self.slides[name]))
