"""Training a classifier and its encoder together, on training and validation slides only."""

import dataclasses
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from pgcidl._console import Advance, log, progress, quietly
from pgcidl.compute.sampling import draws_for, sample_rows
from pgcidl.compute.two_pass import PLAIN, View
from pgcidl.compute.worker import Worker
from pgcidl.encoders.encoder import Encoder
from pgcidl.features.loading import as_bag
from pgcidl.models.abilities import Remeasures
from pgcidl.models.bag import Bag
from pgcidl.models.classifier import BagSummary, Classifier
from pgcidl.models.contract import Progress
from pgcidl.runs.history import Epoch
from pgcidl.slides.stream import Tiles, among
from pgcidl.targets.base import Target, Truth
from pgcidl.training import steps
from pgcidl.training.checkpoint import Checkpoint, Position, State
from pgcidl.training.recipes import EndToEndRecipe

_SAMPLED_SLIDES = 16


@dataclass
class EndToEndTrainer:
    """Trains end to end. `train` and `val` map bags to labels, and `slides` has each bag's tiles.

    Call `resume`, then `start_from` if nothing was resumed and the recipe starts warm, then `fit`.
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
        recipe = self.recipe
        self.encoder.train_last(recipe.encoder_stages)
        groups = (
            (list(self.classifier.parameters()), recipe.head_lr),
            (self.encoder.trainable(), recipe.encoder_lr),
        )
        self._state = State(
            Position(self.seed),
            nn.ModuleDict({"head": self.classifier, "encoder": self.encoder}),
            recipe.optimiser([{"params": p, "lr": lr, "peak_lr": lr} for p, lr in groups]),
        )

    def resume(self) -> bool:
        if found := self.checkpoint.restore(self._state):
            at = self._state.position
            log.info(f"Resuming after {at.epoch} epochs and {at.step} steps.")
        return found

    def start_from(self, validated: Classifier, frozen: steps.FoldResult) -> None:
        """Warm-start from `validated`, which never saw `val`. `frozen` is the model to beat."""
        state = self._state
        self.classifier.load_state_dict(frozen.classifier.state_dict())
        state.best_weights = steps.copy_of_weights(state.network)
        self.classifier.load_state_dict(validated.state_dict())
        state.position.history = list(frozen.history)
        state.position.validation = frozen.validation
        state.position.inner = frozen.inner

    def fit(self) -> steps.FoldResult:
        """Train, and leave the classifier and encoder at the epoch of lowest validation loss."""
        state, at = self._state, self._state.position
        self.checkpoint.save(state)
        with progress("Training end to end", self._tiles_left()) as advance:
            while at.epoch < self.recipe.epochs:
                self._train_epoch(advance)
                self._end_epoch(advance)
        state.network.load_state_dict(state.best_weights)
        self.worker.weights_changed()
        state.network.eval().zero_grad()
        return steps.FoldResult(
            self.classifier, at.history, at.validation, at.inner, at.score_limit
        )

    def _plan(self) -> list[list[str]]:
        head, size = self.classifier.head, self.recipe.slides_per_step
        plan = steps.epoch_plan(head, self.train, size, self._rng(), self.balanced)
        if self.recipe.alternates_classes:
            plan = [plan[n] for n in _classes_in_turn([self.train[step[0]] for step in plan])]
        return plan

    def _rng(self, *step: int) -> np.random.Generator:
        at = self._state.position
        return np.random.default_rng(np.random.SeedSequence(at.seed, spawn_key=(at.epoch, *step)))

    def _tiles_left(self) -> int:
        at = self._state.position
        done = sum(self._size(name) for step in self._plan()[: at.step] for name in step)
        each_epoch = sum(self._size(name) for name in (*self.train, *self.val))
        return (self.recipe.epochs - at.epoch) * each_epoch - done

    def _train_epoch(self, advance: Advance) -> None:
        state, at = self._state, self._state.position
        plan, epochs = self._plan(), self.recipe.epochs
        self.classifier.train()
        while at.step < len(plan):
            so_far = Progress(at.epoch, epochs, (at.epoch + at.step / len(plan)) / epochs)
            started = time.perf_counter()
            self._step(plan[at.step], so_far, advance)
            at.seconds += time.perf_counter() - started
            at.step += 1
            if self.checkpoint.is_due() or at.step == len(plan):
                self.checkpoint.save(state)

    def _step(self, slide_ids: Sequence[str], so_far: Progress, advance: Advance) -> None:
        at, optimiser, recipe = self._state.position, self._state.optimiser, self.recipe
        rng = self._rng(at.step)
        views = [view_for(self.recipe, int(rng.integers(2**62))) for _ in slide_ids]
        bags = [
            self._bag(name, self._encode(name, view, advance).requires_grad_())
            for name, view in zip(slide_ids, views, strict=True)
        ]
        totals = zip(slide_ids, (bag.features.detach().sum() for bag in bags), strict=True)
        if broken := [name for name, total in totals if not total.isfinite()]:
            raise steps.NotFiniteError("loss", broken)
        with steps.seeded(rng, self.encoder.device):
            loss = steps.checked_loss(self.classifier, slide_ids, bags, self.train, so_far)
            loss.backward()
        for name, view, bag in zip(slide_ids, views, bags, strict=True):
            self._second_pass(name, view, bag, rng)
        groups = [*steps.clip_groups(self.classifier.head), self.encoder.trainable()]
        if not all(p.grad.isfinite().all() for g in groups for p in g if p.grad is not None):
            raise steps.NotFiniteError("gradient", slide_ids)
        steps.clip_gradients(groups, recipe.max_gradient_norm)
        steps.set_rates(optimiser, recipe.schedule(so_far))
        optimiser.step()
        optimiser.zero_grad()
        self.worker.weights_changed()
        at.losses.append(float(loss.detach()))
        at.norms += (BagSummary.of(bag).norm for bag in bags)

    def _second_pass(self, name: str, view: View, bag: Bag, rng: np.random.Generator) -> None:
        rows, gradients = np.arange(self._size(name)), bag.features.grad
        if gradients is None:
            return
        if not gradients.isfinite().all():
            raise steps.NotFiniteError("gradient", [name])
        if self.recipe.second_pass == "sampled":
            rows, gradients = sample_rows(gradients, draws_for(len(rows)), rng)
        for tiles, place in among(self.slides[name], rows):
            self.worker.backpropagate(self.encoder, tiles, view, gradients[place])

    def _end_epoch(self, advance: Advance) -> None:
        state, at = self._state, self._state.position
        head, load = self.classifier.head, partial(self._plain_bag, advance)
        if isinstance(head, Remeasures):
            # Slides that trained the encoder score further apart than new ones will.
            has_every_class = {*self.val.values()} == {*self.train.values()}
            if has_every_class:
                head.remeasure(steps.labelled_bags(self.classifier, load, self.val))
            else:
                uncounted = partial(self._plain_bag, quietly)
                head.remeasure(steps.labelled_bags(self.classifier, uncounted, self._sample))
        validation = steps.labelled_logits(self.classifier, load, self.val)
        loss, accuracy, _ = steps.validate(self.target, validation)
        lowest = steps.validate(self.target, at.validation).loss
        if is_best := loss is None or lowest is None or loss < lowest:
            state.best_weights, at.validation = steps.copy_of_weights(state.network), validation
            at.inner = None  # they were the frozen model's
            at.score_limit = self._score_limit()
            at.history = [
                dataclasses.replace(e, kept=False) if e.end_to_end else e for e in at.history
            ]
        stage = 1 + max((e.stage for e in at.history if not e.end_to_end), default=0)
        train_loss, norm = float(np.mean(at.losses)), float(np.mean(at.norms))
        at.history.append(
            Epoch(stage, at.epoch + 1, train_loss, loss, accuracy, norm, is_best, True, at.seconds)
        )
        _announce(at.history[-1], self.recipe.epochs, lowest)
        at.epoch, at.step, at.losses, at.norms, at.seconds = at.epoch + 1, 0, [], [], 0.0
        self.checkpoint.save(state)
        self.checkpoint.drop_features()

    def _score_limit(self) -> float | None:
        """Measure the colour scale while the validation slides' features are at hand."""
        if not self.val:
            return None
        bags = (self._plain_bag(quietly, name) for name in steps.for_score_limit(list(self.val)))
        return steps.score_limit(self.classifier, bags)

    @cached_property
    def _sample(self) -> dict[str, Truth]:
        """A few training slides of each class, for a head that measures normal tissue again."""
        by_class = defaultdict(list)
        for name in self.train:
            by_class[self.train[name]].append(name)
        each = max(2, _SAMPLED_SLIDES // max(1, len(by_class)))
        return {name: label for label, names in by_class.items() for name in names[:each]}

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


def view_for(recipe: EndToEndRecipe, seed: int) -> View:
    return View(seed, recipe.augment, recipe.noisy_layers, recipe.precision == "bfloat16")


def _classes_in_turn(labels: Sequence[int]) -> list[int]:
    """An order that spreads each class evenly. A run of one class would drag all vectors along."""
    sizes, seen, places = Counter(labels), Counter[int](), []
    for label in labels:
        seen[label] += 1
        places.append((seen[label] - 0.5) / sizes[label])
    return np.lexsort((labels, places)).tolist()


def _announce(epoch: Epoch, epochs: int, lowest: float | None) -> None:
    validation = "" if epoch.val_loss is None else f", validation loss {epoch.val_loss:.3f}"
    before = "" if lowest is None else f" (the best before it: {lowest:.3f})"
    losses = f"training loss {epoch.train_loss:.3f}{validation}{before}"
    log.info(f"Epoch {epoch.epoch} of {epochs}: {losses}.")
