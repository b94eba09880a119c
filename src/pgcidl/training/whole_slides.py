"""The paper's recipe: every step encodes all tiles of its slides, in two passes."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pgcidl._console import Advance, log, progress
from pgcidl.compute.two_pass import View, draws_for, sample_rows
from pgcidl.models.bag import Bag
from pgcidl.models.contract import Progress
from pgcidl.runs.run import Epoch
from pgcidl.slides.stream import among
from pgcidl.training import steps
from pgcidl.training.encoder_trainer import EncoderTrainer


class WholeSlideTrainer(EncoderTrainer):
    """Trains for the recipe's epochs, and keeps the one with the lowest validation loss."""

    @property
    def _epochs(self) -> int:
        assert self.recipe.epochs
        return self.recipe.epochs

    def _train(self) -> None:
        resumed = self.checkpoint.restore(self._state)
        at = self._state.position
        if resumed:
            log.info(f"Resuming after {at.epoch} epochs and {at.step} steps.")
        self.checkpoint.save(self._state)
        with progress("Training end to end", self._tiles_left()) as advance:
            while at.epoch < self._epochs:
                self._train_epoch(advance)
                self._end_epoch(advance)

    def _plan(self) -> list[list[str]]:
        rng = self._rng(self._state.position.epoch)
        size = self.recipe.slides_per_step
        return steps.epoch_plan(self.classifier.head, self.train, size, rng, self.balanced)

    def _tiles_left(self) -> int:
        at = self._state.position
        done = sum(self._size(name) for step in self._plan()[: at.step] for name in step)
        each_epoch = sum(self._size(name) for name in (*self.train, *self.val))
        return (self._epochs - at.epoch) * each_epoch - done

    def _train_epoch(self, advance: Advance) -> None:
        at = self._state.position
        plan = self._plan()
        self.classifier.train()
        while at.step < len(plan):
            done = (at.epoch + at.step / len(plan)) / self._epochs
            started = time.perf_counter()
            self._step(plan[at.step], Progress(at.epoch, self._epochs, done), advance)
            at.seconds += time.perf_counter() - started
            at.step += 1
            if self.checkpoint.is_due() or at.step == len(plan):
                self.checkpoint.save(self._state)

    def _step(self, slide_ids: Sequence[str], so_far: Progress, advance: Advance) -> None:
        at = self._state.position
        rng = self._rng(at.epoch, at.step)
        views = [self.recipe.view(int(rng.integers(2**62))) for _ in slide_ids]
        bags = [
            self._bag(name, self._encode(name, view, advance).requires_grad_())
            for name, view in zip(slide_ids, views, strict=True)
        ]
        steps.check_finite("loss", slide_ids, [bag.features for bag in bags])
        with steps.seeded(rng, self.encoder.device):
            loss = steps.checked_loss(self.classifier, slide_ids, bags, self.train, so_far)
            loss.backward()
        for name, view, bag in zip(slide_ids, views, bags, strict=True):
            self._second_pass(name, view, bag, rng)
        self._update(slide_ids, so_far)
        at.losses.append(float(loss.detach()))
        at.norms += (float(bag.stored.detach().norm(dim=1).mean()) for bag in bags)

    def _second_pass(self, name: str, view: View, bag: Bag, rng: np.random.Generator) -> None:
        gradients = bag.features.grad
        if gradients is None:
            return
        steps.check_finite("gradient", [name], [gradients])
        rows = np.arange(bag.tiles)
        if self.recipe.second_pass == "sampled":
            rows, gradients = sample_rows(gradients, draws_for(bag.tiles), rng)
        for tiles, place in among(self.slides[name], rows):
            self.worker.backpropagate(self.encoder, tiles, view, gradients[place])

    def _end_epoch(self, advance: Advance) -> None:
        at = self._state.position
        validation = self._validate(advance)
        scores = steps.validate(self.target, validation)
        lowest = steps.validate(self.target, at.validation).loss
        is_best = scores.loss is None or lowest is None or scores.loss < lowest
        if is_best:
            self._keep(validation)
            at.history = [replace(epoch, kept=False) for epoch in at.history]
        at.history.append(at.epoch_record(1, scores, is_best))
        _announce(at.history[-1], self._epochs, lowest)
        at.begin_next_epoch()
        self.checkpoint.save(self._state)
        self.checkpoint.drop_features()


def _announce(epoch: Epoch, epochs: int, lowest: float | None) -> None:
    validation = "" if epoch.val_loss is None else f", validation loss {epoch.val_loss:.3f}"
    before = "" if lowest is None else f" (the best before it: {lowest:.3f})"
    losses = f"training loss {epoch.train_loss:.3f}{validation}{before}"
    log.info(f"Epoch {epoch.epoch} of {epochs}: {losses}.")
