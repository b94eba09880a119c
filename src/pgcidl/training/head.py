"""Training one classifier on frozen features. It is given training and validation slides only."""

import copy
import dataclasses
import math
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch

from pgcidl._console import Advance
from pgcidl.evaluation.calibration import LabelledLogits
from pgcidl.features.loading import BagLoader, BagReader, one_by_one
from pgcidl.models.classifier import Classifier
from pgcidl.models.contract import LabelledBags, Progress, Recipe
from pgcidl.models.training_set import BagSummary, real_imbalance
from pgcidl.results.answers import Truth
from pgcidl.runs.run import Epoch
from pgcidl.targets.base import Target
from pgcidl.training import steps

_USUAL_SLIDES = 80  # joining bags leaves an epoch at least the steps of a cohort of this size
_JOINED_TILES = 320  # beyond this, a step's arithmetic outweighs its fixed cost
_TINY_CLASS = 4  # bags, so that holding one out changes the class's share by a fifth or more


@dataclass
class HeadTrainer:
    """Trains a classifier. `train` and `val` map bags to labels, and `advance` counts bags.

    It is what the model's `fit` is given. `summaries` is filled with those of the training bags, so
    trainers can share it. Whole passes go through `shared`, if other trainers make them too.
    """

    classifier: Classifier
    load: BagLoader
    target: Target
    recipe: Recipe | None
    train: Mapping[str, Truth]
    val: Mapping[str, Truth]
    rng: np.random.Generator
    advance: Advance = lambda slides: None
    summaries: dict[str, BagSummary] = field(default_factory=dict)
    balanced: bool = False
    shared: BagReader | None = None
    wants_map: bool = True

    def __post_init__(self) -> None:
        self.read = self.shared or one_by_one(self.load)
        if self.recipe is None:
            self.train = dict(sorted(self.train.items()))  # the order of shared passes
        self.history: list[Epoch] = []
        self.inner: dict[str, LabelledLogits] = {}  # if the model cross-validates itself
        self.validation: list[LabelledLogits] = []  # by the weights that are kept
        self._unused_rng = copy.deepcopy(self.rng)

    def fit(self) -> list[Epoch]:
        """Fit the classifier. One that solves for its weights has a history of one entry."""
        for name in self.train.keys() - self.summaries.keys():
            self.summaries[name] = BagSummary.of(self.load(name).stored.cpu().numpy())
        self.classifier.fit_standardisation(self.summaries[name] for name in self.train)
        started = time.perf_counter()
        inner = self.classifier.head.fit(self)
        if inner is not None:
            labelled = map(LabelledLogits, inner.tolist(), self.train.values())
            self.inner = dict(zip(self.train, labelled, strict=True))
        if not self.history:
            self.history.append(self._as_one_epoch(time.perf_counter() - started))
            self.advance(len(self.train))
        self.classifier.eval()
        return self.history

    def refit(self, untrained: Classifier, slides: Mapping[str, Truth]) -> "HeadTrainer":
        """The trainer that fitted `untrained` on `slides`, for the epochs that validation chose."""
        final = dataclasses.replace(self, classifier=untrained, train=slides, val={})
        if self.recipe:
            epochs = max(epoch.epoch for epoch in self.history if epoch.kept)
            self.advance((self.recipe.epochs - epochs) * len(slides))
            final.recipe = dataclasses.replace(self.recipe, epochs=epochs)
        else:
            final.rng = self._unused_rng  # for the very fit that it has without validation
        final.fit()
        return final

    @property
    def sizes(self) -> list[int]:
        return [self.summaries[name].tiles for name in self.train]

    def bags(self) -> LabelledBags:
        return steps.labelled_bags(self.classifier, self.read, self.train)

    def descend(self) -> None:
        assert self.recipe
        stage = 1
        if self.history:
            stage += self.history[-1].stage
            self.advance(-self.recipe.epochs * len(self.train))  # it was not in the estimate
        self.history += self._fit_stage(self.recipe, stage)

    def _as_one_epoch(self, seconds: float) -> Epoch:
        """The record of a fit without epochs. Its training loss is not worth another pass."""
        self.validation = steps.labelled_logits(self.classifier, self.read, self.val)
        loss, accuracy, _ = steps.validate(self.target, self.validation)
        norm = float(np.mean([self.summaries[name].norm for name in self.train]))
        return Epoch(1, 1, None, loss, accuracy, norm, True, seconds=seconds)

    def _fit_stage(self, recipe: Recipe, stage: int) -> list[Epoch]:
        rate = recipe.learning_rate
        optimiser = recipe.optimiser(
            [{"params": list(self.classifier.parameters()), "lr": rate, "peak_lr": rate}]
        )
        history: list[Epoch] = []
        first_choice = min(int(recipe.chooses_from * recipe.epochs), recipe.epochs - 1)
        best = 0
        best_merit = -math.inf, -math.inf
        best_weights = {}
        for epoch in range(recipe.epochs):
            started = time.perf_counter()
            train_loss, norm = self._train_epoch(recipe, optimiser, epoch)
            seconds = time.perf_counter() - started
            validation = steps.labelled_logits(self.classifier, self.read, self.val)
            loss, accuracy, score = steps.validate(self.target, validation, recipe.criterion)
            history.append(
                Epoch(stage, epoch + 1, train_loss, loss, accuracy, norm, seconds=seconds)
            )
            merit = score, epoch if loss is None else -loss
            if epoch <= first_choice or merit > best_merit:
                best = epoch
                best_merit = merit
                self.validation = validation
                best_weights = steps.copy_of_weights(self.classifier)
            if epoch - best >= (recipe.patience or math.inf) and epoch + 1 >= recipe.min_epochs:
                break
        self.advance((recipe.epochs - len(history)) * len(self.train))
        self.classifier.load_state_dict(best_weights)
        self.classifier.eval().zero_grad()
        history[best] = dataclasses.replace(history[best], kept=True)
        return history

    def _train_epoch(
        self, recipe: Recipe, optimiser: torch.optim.Optimizer, epoch: int
    ) -> tuple[float, float]:
        head = self.classifier.train().head
        size = recipe.slides_per_step * (self._joining() if recipe.joins_small_bags else 1)
        plan = steps.epoch_plan(head, self.train, size, self.rng, self._draws_classes_evenly())
        losses: list[float] = []
        norms: list[float] = []
        for number, chosen in enumerate(plan):
            progress = Progress(epoch, recipe.epochs, (epoch + number / len(plan)) / recipe.epochs)
            steps.set_rates(optimiser, recipe.schedule(progress))
            optimiser.zero_grad()
            bags = [self.load(slide_id) for slide_id in chosen]
            loss = steps.checked_loss(self.classifier, chosen, bags, self.train, progress)
            loss.backward()
            losses.append(float(loss.detach()))
            norms += (self.summaries[name].norm for name in chosen)
            steps.clip_gradients(steps.clip_groups(head), recipe.max_gradient_norm)
            optimiser.step()
            self.advance(len(self.train) / len(plan))
        return float(np.mean(losses)), float(np.mean(norms))

    def _draws_classes_evenly(self) -> bool:
        """Whether asked to, or tiny classes differ only by chance. `shrunk_shares` says why."""
        if self.balanced or self.target.is_number:
            return self.balanced
        counts = list(Counter(self.train.values()).values())
        return min(counts) <= _TINY_CLASS and len(set(counts)) > 1 and not real_imbalance(counts)

    def _joining(self) -> int:
        """How many of the recipe's steps become one. A step on a small bag is mostly overhead."""
        slides = len(self.train)
        tiles = sum(self.sizes)
        return max(1, min(slides // _USUAL_SLIDES, _JOINED_TILES * slides // tiles))
