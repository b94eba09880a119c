"""The warm recipe: a fixed number of small steps from the frozen model, which anchors the encoder.

A step encodes a few tiles of several slides. Each slide's loss is taken over its kept features, so
no step costs more encoding on a larger slide or cohort.
"""

import copy
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, islice

import numpy as np
import torch
from torch import Tensor

from pgcidl._console import Advance, log, progress
from pgcidl.compute.two_pass import View, draw_rows
from pgcidl.compute.worker import HeldTiles, Worker
from pgcidl.encoders.cells import cells_a_side
from pgcidl.encoders.encoder import Encoder
from pgcidl.evaluation.calibration import LabelledLogits
from pgcidl.features.loading import BagLoader
from pgcidl.models.abilities import MapsTissue
from pgcidl.models.bag import Bag
from pgcidl.models.classifier import Classifier
from pgcidl.models.contract import Progress
from pgcidl.results.answers import Truth
from pgcidl.slides.stream import among
from pgcidl.targets.base import Target
from pgcidl.training import steps
from pgcidl.training.encoder_trainer import EncoderTrainer
from pgcidl.training.outlines import MarkedTiles, draw_marked
from pgcidl.training.recipes import TILES_OF_A_SLIDE

_WEIGHT_OF_LABELS = 0.25  # beside the anchor loss. A few hundred labels are soon memorised.
_HARM_CONFIDENCE = 0.9


@dataclass(frozen=True)
class Draw:
    """The `rows` of a bag that a step encodes, their `chances`, and their `place` in its batch."""

    name: str
    rows: Tensor
    chances: Tensor
    place: slice


@dataclass(frozen=True)
class KeptFeatures:
    """The training bags while the encoder changes: `frozen`, but for the rows steps `renewed`."""

    frozen: BagLoader
    renewed: dict[str, Tensor]

    def bag(self, name: str) -> Bag:
        bag = self.frozen(name)
        if f"{name}/rows" not in self.renewed:
            return bag
        rows = self.renewed[f"{name}/rows"].to(bag.stored.device)
        vectors = self.renewed[f"{name}/vectors"].to(bag.stored)
        return replace(bag, stored=bag.stored.index_copy(0, rows, vectors))

    def renew(self, name: str, rows: Tensor, vectors: Tensor) -> None:
        rows = rows.cpu()
        vectors = vectors.detach().cpu()
        earlier = self.renewed.get(f"{name}/rows", rows[:0])
        stays = ~torch.isin(earlier, rows)
        kept = self.renewed.get(f"{name}/vectors", vectors[:0])[stays]
        self.renewed[f"{name}/rows"] = torch.cat([earlier[stays], rows])
        self.renewed[f"{name}/vectors"] = torch.cat([kept, vectors])


def brought_up_to_date(bag: Bag, rows: Tensor, vectors: Tensor, chances: Tensor) -> Bag:
    """The bag with new `vectors` in these `rows`, which were drawn with these `chances`.

    The other tiles move as those did on average. Otherwise the loss of a large slide would never
    show what the encoder has learnt, and would go on pushing it the same way.
    """
    stands_for = (1 / chances) / (1 / chances).sum()
    moved = bag.stored + stands_for @ (vectors - bag.stored[rows])
    return replace(bag, stored=moved.index_copy_(0, rows, vectors))


@dataclass(kw_only=True)
class FineTuner(EncoderTrainer):
    """Fine-tunes a copy of the `pretrained` encoder, whose features are the `frozen` bags.

    `warm_start` gives a classifier that never saw the validation slides, and the frozen result.
    """

    pretrained: Encoder
    frozen: BagLoader
    warm_start: Callable[[], tuple[Classifier, steps.FoldResult]]
    marked: Sequence[MarkedTiles] = ()

    def _train(self) -> None:
        if self.checkpoint.restore(self._state):
            log.info(f"Resuming after {self._state.position.step} steps.")
        else:
            self._start()
        at = self._state.position
        if at.epoch:  # it was stopped after its validation
            return
        total = self.recipe.steps_for(len(self.train))
        self.classifier.train()
        with progress("Training end to end", total - at.step) as advance:
            for groups in islice(self._plan(), at.step, total):
                started = time.perf_counter()
                self._step(groups, Progress(0, 1, at.step / total))
                at.seconds += time.perf_counter() - started
                at.step += 1
                advance(1)
                if self.checkpoint.is_due() or at.step == total:
                    self.checkpoint.save(self._state)
        with progress("Validating", sum(map(self._size, self.val))) as advance:
            self._finish(advance)

    def _start(self) -> None:
        state = self._state
        validated, frozen = self.warm_start()
        self.classifier.load_state_dict(frozen.classifier.state_dict())
        state.best_weights = steps.copy_of_weights(state.network)
        self.classifier.load_state_dict(validated.state_dict())
        state.position.history = list(frozen.history)
        state.position.validation = frozen.validation
        state.position.inner = frozen.inner
        self.checkpoint.save(state)

    @cached_property
    def _teacher(self) -> Classifier:
        """The frozen model, which is the best so far until training ends."""
        weights = self._state.best_weights
        teacher = copy.deepcopy(self.classifier)
        teacher.load_state_dict({name: weights[f"head.{name}"] for name in teacher.state_dict()})
        return teacher.eval()

    @property
    def _kept(self) -> KeptFeatures:
        return KeptFeatures(self.frozen, self._state.renewed)

    def _plan(self) -> Iterator[list[list[str]]]:
        """Each step's slides, in the groups that share a loss. The classes take turns."""
        has_classes = not self.target.is_number
        step: list[list[str]] = []
        for number in count():
            rng = self._rng(0, number)
            groups = steps.epoch_plan(self.classifier.head, self.train, 1, rng, has_classes)
            if has_classes:
                turns = _classes_in_turn([self.train[group[0]] for group in groups])
                groups = [groups[turn] for turn in turns]
            for group in groups:
                step.append(group)
                if sum(map(len, step)) >= self.recipe.slides_per_step:
                    yield step
                    step = []

    def _step(self, groups: Sequence[Sequence[str]], so_far: Progress) -> None:
        at = self._state.position
        rng = self._rng(1, at.step)
        names = [name for group in groups for name in group]
        draws = list(self._draws(names, rng))
        parts = []
        for draw in draws:
            parts += [tiles for tiles, _ in among(self.slides[draw.name], draw.rows.cpu().numpy())]
        marked = draw_marked(self.marked, len(names) * TILES_OF_A_SLIDE, rng)
        tiles = self.worker.read(parts + [slide.tiles for slide in marked])
        view = replace(self.recipe.view(int(rng.integers(2**62))), cells=self._anchors_cells)
        encoded = self.worker.encode(self.encoder, tiles, view).requires_grad_()
        cells = encoded if view.cells else encoded[:, None, None]
        steps.check_finite("loss", names, [cells[draw.place] for draw in draws])

        drawn = draws[-1].place.stop
        loss = self._anchor_loss(draws, tiles[:drawn], cells[:drawn], view)
        if marked:
            head = self.classifier.head
            assert isinstance(head, MapsTissue)
            shares = torch.cat([slide.shares for slide in marked]).to(cells)
            loss = loss + head.outline_loss(self.classifier.scaled(cells[drawn:]), shares)
        vectors = cells.mean((1, 2))
        remaining = iter(draws)
        with steps.seeded(rng, self.encoder.device):
            for group in groups:
                group_draws = list(islice(remaining, len(group)))
                loss = loss + self._label_loss(group_draws, vectors, so_far, len(groups))
        loss.backward()

        assert encoded.grad is not None
        self.worker.backpropagate(self.encoder, tiles, view, encoded.grad)
        self._update(names, so_far)
        for draw in draws:
            self._kept.renew(draw.name, draw.rows, vectors[draw.place])
        at.losses.append(float(loss.detach()))
        at.norms.append(float(vectors.detach().norm(dim=1).mean()))

    def _draws(self, names: Sequence[str], rng: np.random.Generator) -> Iterator[Draw]:
        """Half of a tile's chance follows its effect on the loss, so a small lesion is drawn."""
        start = 0
        for name in names:
            effects = self._effects(name)
            sizes = effects / effects.sum().clamp(min=1e-30) + 1 / len(effects)
            rows, chances = draw_rows(sizes, TILES_OF_A_SLIDE, rng)
            place = slice(start, start + len(rows))
            yield Draw(name, torch.from_numpy(rows).to(chances.device), chances, place)
            start = place.stop

    def _effects(self, name: str) -> Tensor:
        """The size of the loss's gradient for each tile's kept features."""
        bag = self._kept.bag(name)
        features = bag.stored.detach().requires_grad_()
        logits = self.classifier.eval().logits([replace(bag, stored=features)])
        self.classifier.train()
        label = torch.tensor([self.train[name]], device=logits.device)
        (gradients,) = torch.autograd.grad(self.classifier.head.task.loss(logits, label), features)
        steps.check_finite("gradient", [name], [gradients])
        return gradients.norm(dim=1)

    @cached_property
    def _anchors_cells(self) -> bool:
        return isinstance(self.classifier.head, MapsTissue) and bool(cells_a_side(self.encoder))

    def _anchor_loss(
        self, draws: Sequence[Draw], tiles: HeldTiles, cells: Tensor, view: View
    ) -> Tensor:
        """How far the changed tiles are from the frozen model's map, or else from its features."""
        head = self.classifier.head
        teacher = self._teacher
        now = self.classifier.scaled(cells)
        if view.cells:
            plain = View(bfloat16=view.bfloat16, cells=True)
            before = Worker(self.worker.threads).encode(self.pretrained, tiles, plain)
        else:
            before = torch.cat([self.frozen(d.name).stored[d.rows] for d in draws])[:, None, None]
        if not (isinstance(head, MapsTissue) and isinstance(teacher.head, MapsTissue)):
            return (now - self.classifier.scaled(before)).square().mean()
        targets = [
            teacher.head.map_targets(
                teacher.standardised(self.frozen(draw.name)),
                self.train[draw.name],
                draw.rows,
                teacher.scaled(before[draw.place]),
            )
            for draw in draws
        ]
        return head.map_loss(now, torch.cat(targets))

    def _label_loss(
        self, draws: Sequence[Draw], vectors: Tensor, so_far: Progress, groups: int
    ) -> Tensor:
        """One group's part of the loss. The head gets its gradient here, so its bags are let go.

        The result has that value, and an unbiased estimate of its gradient for the drawn `vectors`.
        """
        names = [draw.name for draw in draws]
        bags: list[Bag] = []
        for draw in draws:
            fresh = vectors[draw.place].detach()
            bag = brought_up_to_date(self._kept.bag(draw.name), draw.rows, fresh, draw.chances)
            bag.stored.requires_grad_()
            bags.append(bag)
        weight = _WEIGHT_OF_LABELS * np.mean([self._weight_of(name) for name in names]) / groups
        loss = weight * steps.checked_loss(self.classifier, names, bags, self.train, so_far)
        loss.backward()
        total = loss.detach()
        for draw, bag in zip(draws, bags, strict=True):
            if bag.stored.grad is not None:
                gradients = bag.stored.grad[draw.rows] / draw.chances[:, None]
                linear = (gradients * vectors[draw.place]).sum()
                total = total + linear - linear.detach()
        return total

    def _weight_of(self, name: str) -> float:
        """What gives the classes their true shares again, after they have taken turns."""
        if self.balanced or self.target.is_number:
            return 1.0
        return self._class_sizes[self.train[name]] * len(self._class_sizes) / len(self.train)

    @cached_property
    def _class_sizes(self) -> Counter[Truth]:
        return Counter(self.train.values())

    def _finish(self, advance: Advance) -> None:
        at = self._state.position
        validation = self._validate(advance)
        if isinstance(self.classifier.head, MapsTissue):
            self.classifier.head.take_learnt_edge()
        scores = steps.validate(self.target, validation)
        frozen_loss = steps.validate(self.target, at.validation).loss
        is_kept = not is_clearly_worse(self.target, validation, at.validation)
        if is_kept:
            self._keep(validation)
        stage = at.history[-1].stage + 1
        at.history.append(at.epoch_record(stage, scores, is_kept, first_step=3 * at.step // 4))
        if scores.loss is not None:
            change = f"{scores.loss:.3f}, from {frozen_loss:.3f}"
            log.info(f"After {at.step} steps: validation loss {change}.")
        at.begin_next_epoch()
        self.checkpoint.save(self._state)


def is_clearly_worse(
    target: Target, tuned: Sequence[LabelledLogits], frozen: Sequence[LabelledLogits]
) -> bool:
    """Whether the same slides' losses have risen by more than chance explains, by a paired test.

    A few slides cannot show a usual gain, so only harm needs proof.
    """
    from scipy import stats  # slow to import, and most runs never come here

    if len(tuned) < 2:
        return False
    after = [target.objective.validate([slide], ()).loss for slide in tuned]
    before = [target.objective.validate([slide], ()).loss for slide in frozen]
    rises = np.array(after) - np.array(before)
    error = rises.std(ddof=1) / np.sqrt(len(rises))
    return bool(rises.mean() > error * stats.t.ppf(_HARM_CONFIDENCE, len(rises) - 1))


def _classes_in_turn(labels: Sequence[int]) -> list[int]:
    """An order that spreads each class evenly. A run of one class would drag all vectors along."""
    sizes = Counter(labels)
    seen = Counter[int]()
    places = []
    for label in labels:
        seen[label] += 1
        places.append((seen[label] - 0.5) / sizes[label])
    return np.lexsort((labels, places)).tolist()
