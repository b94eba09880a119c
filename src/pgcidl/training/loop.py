"""Fitting one classifier. The trainer is given training and validation slides, and no others."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl._console import Advance
from pgcidl._errors import PgcidlError
from pgcidl.models.classifier import Classifier
from pgcidl.models.contract import LabelledBags, Moment, Recipe
from pgcidl.training.feeds import Feed
from pgcidl.training.history import Epoch


@dataclass
class Trainer:
    """`train` and `val` map slide ids to class indices. `advance` counts epochs in slides."""

    classifier: Classifier
    feed: Feed
    recipe: Recipe
    train: Mapping[str, int]
    val: Mapping[str, int]
    rng: np.random.Generator
    advance: Advance = lambda slides: None

    def fit(self) -> list[Epoch]:
        """Leave the classifier and the encoder at the epoch of lowest validation loss."""
        if self.recipe.standardise:
            self.classifier.fit_standardisation(map(self.feed.bag, self.train))
        history = self._fit_stage(1)
        while self.classifier.head.begin_next_stage(self._bags(self.train), self._bags(self.val)):
            self.advance(-self.recipe.epochs * len(self.train))  # it was not in the estimate
            history += self._fit_stage(history[-1].stage + 1)
        return history

    def refit(self, untrained: Classifier, slides: Mapping[str, int], history: list[Epoch]) -> None:
        """Fit `untrained` on `slides`, for as many epochs as validation chose in `history`."""
        untrained.head.inherit(self.classifier.head)
        epochs = max(epoch.epoch for epoch in history if epoch.kept)
        recipe = dataclasses.replace(self.recipe, epochs=epochs)
        dataclasses.replace(self, classifier=untrained, recipe=recipe, train=slides, val={}).fit()
        self.advance((self.recipe.epochs - epochs) * len(slides))

    def _fit_stage(self, stage: int) -> list[Epoch]:
        parts: list[tuple[nn.Module, float]] = [(self.classifier, self.recipe.learning_rate)]
        if self.feed.encoder is not None:
            parts.append((self.feed.encoder, self.recipe.encoder_learning_rate))
        trained = nn.ModuleList(module for module, _ in parts)
        optimiser = self.recipe.optimiser(
            [{"params": module.parameters(), "lr": rate, "peak_lr": rate} for module, rate in parts]
        )
        history: list[Epoch] = []
        best, best_loss, best_weights = 0, math.inf, {}
        for epoch in range(self.recipe.epochs):
            train_loss, feature_norm = self._train_epoch(optimiser, epoch)
            val_loss, val_accuracy = self._validate()
            history.append(
                Epoch(stage, epoch + 1, train_loss, val_loss, val_accuracy, feature_norm)
            )
            if val_loss is None or not self.recipe.chooses_epoch or val_loss < best_loss:
                best, best_loss = epoch, val_loss or 0.0
                best_weights = {
                    name: tensor.to("cpu", copy=True)
                    for name, tensor in trained.state_dict().items()
                }
        trained.load_state_dict(best_weights)
        trained.eval().zero_grad()
        history[best] = dataclasses.replace(history[best], kept=True)
        return history

    def _train_epoch(self, optimiser: torch.optim.Optimizer, epoch: int) -> tuple[float, float]:
        head = self.classifier.train().head
        slide_ids, epochs = list(self.train), self.recipe.epochs
        steps = head.steps(list(self.train.values()), self.rng)
        losses, norms = [], []
        for number, step in enumerate(steps):
            moment = Moment(epoch, epochs, (epoch + number / len(steps)) / epochs)
            for group in optimiser.param_groups:
                group["lr"] = group["peak_lr"] * self.recipe.schedule(moment)
            optimiser.zero_grad()
            chosen = [slide_ids[index] for index in step]
            with self.feed.step(chosen) as bags:
                labels = self._tensor([self.train[slide_id] for slide_id in chosen])
                loss = head.loss([self.classifier.standardised(b) for b in bags], labels, moment)
                losses.append(_finite(loss, chosen))
                norms += [float(bag.features.detach().norm(dim=1).mean()) for bag in bags]
                loss.backward()
            self._clip_gradients()
            optimiser.step()
            self.advance(len(slide_ids) / len(steps))
        head.end_epoch()
        return float(np.mean(losses)), float(np.mean(norms))

    def _clip_gradients(self) -> None:
        if self.recipe.max_gradient_norm is None:
            return
        groups = self.classifier.head.clip_groups()
        if self.feed.encoder is not None:
            groups = [*groups, list(self.feed.encoder.parameters())]
        for group in groups:
            nn.utils.clip_grad_norm_(group, self.recipe.max_gradient_norm)

    @torch.no_grad()
    def _validate(self) -> tuple[float | None, float | None]:
        if not self.val:
            return None, None
        self.classifier.eval()
        losses, hits = [], []
        for slide_id, label in self.val.items():
            logits = self.classifier(self.feed.bag(slide_id)).logits
            loss = functional.cross_entropy(logits[None].double(), self._tensor([label]))
            losses.append(_finite(loss, [slide_id]))
            hits.append(int(logits.argmax()) == label)
        return float(np.mean(losses)), float(np.mean(hits))

    def _bags(self, labels: Mapping[str, int]) -> LabelledBags:
        for slide_id, label in labels.items():
            yield self.classifier.standardised(self.feed.bag(slide_id)), label

    def _tensor(self, labels: list[int]) -> Tensor:
        return torch.tensor(labels, device=self.classifier.mean.device)


def _finite(loss: Tensor, slide_ids: list[str]) -> float:
    if not math.isfinite(value := float(loss.detach())):
        raise PgcidlError(
            f"The loss is not finite on {' and '.join(slide_ids)}. "
            "Leave that slide out, or try another --seed."
        )
    return value
