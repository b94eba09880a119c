"""`pgcidl-v2`: PG-CIDL with regions, a stated rate of false alarms, and a microenvironment."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl.models.bag import Bag, padded, project
from pgcidl.models.contract import CellRows, LabelledBags, Progress, Recipe, SlideOutput, Task
from pgcidl.models.options import checked, non_negative, one_of
from pgcidl.models.origin import Origin
from pgcidl.models.pgcidl.decision import Decision, by_class, grade_count
from pgcidl.models.pgcidl.hospitals import site_covariance, site_weights
from pgcidl.models.pgcidl.losses import order_losses, rehearsal_loss
from pgcidl.models.pgcidl.out_of_fold import INNER_FOLDS, WHOLE, OutOfFold
from pgcidl.models.pgcidl.outlined import fit_outlined
from pgcidl.models.pgcidl.reading import Member, Reading, Rules, heatmaps, read_together
from pgcidl.models.pgcidl.regions import GROWTH
from pgcidl.models.pgcidl.scoring import Scorer, grid_of, grids_of, has_marks, smoothed
from pgcidl.models.pgcidl.smoothing import GAIN, KERNEL_TILES, stacked_cells
from pgcidl.models.pgcidl.smoothing_choice import SmoothingModel
from pgcidl.models.pgcidl.tissue import outline_losses
from pgcidl.models.pgcidl.whitening import partial_whitening, sampled_tiles, second_moment

_BIAS_GAIN = 10  # Adam moves all parameters alike, and a bias has much further to go than a weight
_OUTLINE_WEIGHT = 4.0  # of a slide's outlines, against its label
_SMOOTHED_PEAK = 0.5  # what smoothing leaves of a small lesion, so rows must be that much longer
_OUTLINED_CAVEAT = (
    "The model learnt its map from the slides' labels and from the outlines that it was given. "
    "Tissue of a kind that those did not cover may get the wrong colour."
)


@dataclass(frozen=True, kw_only=True)
class V2Output(SlideOutput):
    """One fold's output, with all that an ensemble or a part of the slide is read from."""

    member: Member


class PgcidlV2(SmoothingModel):
    """PG-CIDL that maps any lesion as regions, and tells grades apart within them.

    A *mark* is what the map shows: any lesion against the normal class or, without one, each class
    against the others. Training learns a row of `weight` for each mark and grade, in several
    copies. `finish` then fits all else to out-of-fold scores. docs/method.md has the equations.
    """

    @dataclass(frozen=True)
    class Options:
        smoothing: str = one_of("auto", "on", "off", default="auto")
        penalty: float = non_negative(0.05)
        order_weight: float = non_negative(4.0)
        false_alarms: float = checked(0.04, lambda share: 0 < share < 1, "between 0 and 1")
        site_penalty: float = non_negative(3.0)

    options: Options
    score_name = "Evidence for {label} (tissue without it scores about 0)"
    map_caveat = (
        "Red regions score beyond the normal slides or, if there are none, beyond the other "
        "classes. Blue is tissue that joins them and looks like what surrounded them in training. "
        "The model learnt both from slide labels alone: it marks whatever goes with the label."
    )
    scores_tiles_alone = True
    needs_classes = has_cell_rows = learns_outlines = measures_held_out = True
    default_recipe = Recipe(
        epochs=10,
        optimiser=partial(torch.optim.Adam, fused=True),
        learning_rate=2e-2,
        slides_per_step=4,
        joins_small_bags=True,
        schedule=lambda progress: 1 - progress.done,
        chooses_from=1.0,  # the penalty does what stopping early would do
    )
    whitening: Tensor
    is_finished: Tensor
    microenvironment: Tensor
    offsets: Tensor
    spread: Tensor
    drift: Tensor
    level: Tensor
    rise: Tensor
    decision: Tensor
    tissue_rows: Tensor
    tissue: Tensor

    def __init__(self, task: Task, options: Options) -> None:
        super().__init__(task, options)
        if task.is_outlined:
            self.map_caveat = _OUTLINED_CAVEAT
        self._marks = marks = task.classes if task.normal_class is None else 1
        rows, width = marks + grade_count(task), task.in_features
        self.weight = nn.Parameter(torch.empty(INNER_FOLDS + 1, rows, width))
        self.bias = nn.Parameter(torch.empty(INNER_FOLDS + 1, rows))
        self._start()
        self.register_buffer("whitening", torch.eye(width))
        self.register_buffer("is_finished", torch.tensor(True))
        self.register_buffer("microenvironment", torch.zeros(width))
        self.register_buffer("offsets", torch.zeros(marks + 1))
        self.register_buffer("spread", torch.ones(marks))
        self.register_buffer("drift", torch.ones(marks))  # of the spread, as the encoder trains
        self.register_buffer("level", torch.full((marks,), 4.0))
        self.register_buffer("rise", torch.zeros(marks))
        self.register_buffer("decision", torch.zeros(Decision.size(task)))
        self.register_buffer("tissue_rows", torch.zeros(3 * task.is_outlined, width))
        self.register_buffer("tissue", torch.zeros(4 * task.is_outlined))
        self._copies: dict[str, int] = {}  # by patient
        self._weights: dict[tuple[int, str], float] = {}  # by class and site

    @torch.no_grad()
    def _start(self) -> None:
        self.weight.copy_(torch.randn(self.weight.shape[1:]) * 1e-3)
        self.bias.zero_()

    @classmethod
    def ignores_sites(cls, options: Options) -> bool:
        return options.site_penalty > 0

    @property
    def false_alarms(self) -> float | None:
        return None if self._rules.paints else self.options.false_alarms

    def forward(self, features: Tensor, cells: Tensor | None = None) -> V2Output:
        self.check_bag(features)
        features = features.to(torch.promote_types(features.dtype, torch.float32))
        grid = grid_of(cells, features.dtype) if self.smooths else None
        with torch.autocast(features.device.type, enabled=False):
            plain = features @ self._scorer().rows[0].T
            member = Member(plain, self.offsets, self._rules, grid)
            reading = read_together([member], self.task)
            vector = reading.shares[0].to(features.dtype) @ features
            return V2Output(**vars(replace(reading.output(), vector=vector)), member=member)

    def combine(self, outputs: Sequence[Any]) -> SlideOutput:
        """Average the scores and rules and group once, so the joint map is the joint decision."""
        return read_together([output.member for output in outputs], self.task).output()

    def logits_of_parts(
        self, outputs: Sequence[Any], cells: Tensor | None, kept: Tensor
    ) -> Tensor | None:
        members = [output.member for output in outputs]
        if any(member.grid and member.grid.has_shared_cells for member in members):
            return None
        return read_together(members, self.task, kept).logits()

    def logits(self, bags: Sequence[Bag]) -> Tensor:
        if not self.is_finished:
            return self._learning_logits(*self._pooled(bags, slice(WHOLE, None))[:2])[:, 0]
        grids = grids_of(bags, self.uses_cells)
        return Reading(*self._scorer().columns(bags, grids), grids, self._rules, self.task).logits()

    def cell_rows(self) -> CellRows:
        (rows,), marks = self._scorer().rows, self._marks
        grades = rows[len(rows) - grade_count(self.task) :]
        offsets = heatmaps(self.offsets[:marks], self.task), 0 * grades[:, 0], self.tissue[:3]
        rows = torch.cat([heatmaps(rows[:marks].T, self.task).T, grades, self.tissue_rows])
        return CellRows(rows, torch.cat(offsets), self._rules.paints)

    @property
    def _rules(self) -> Rules:
        return Rules(self.spread, self.level, self.rise, self.decision, self.tissue)

    def _scorer(self, copies: slice = slice(WHOLE, None)) -> Scorer:
        marks, grades = (self.weight[copies] @ self.whitening).tensor_split([self._marks], 1)
        around = torch.cat([self.microenvironment[None], self.tissue_rows]).expand(
            len(marks), -1, -1
        )
        rows = torch.cat([marks / (self.spread * self.drift)[:, None], around, grades], 1)
        return Scorer(rows, self.offsets, self.uses_cells)

    @torch.no_grad()
    def prepare(self, training: LabelledBags) -> None:
        """Fit the metric, deal the patients to inner folds, and see if slides have positions."""
        self.is_finished.fill_(False)
        means, labels, origins, sizes = [], [], [], []

        def samples() -> Iterable[Tensor]:
            for bag, label in training:
                self._stop_smoothing_if_unplaced(bag)
                yield (tiles := sampled_tiles(bag))
                means.append(tiles.mean(0))
                labels.append(label)
                sizes.append(bag.tiles)
                origins.append(bag.origin or Origin(""))

        moment, sites = second_moment(samples()), [origin.site for origin in origins]
        # Slides that fit within the kernel cannot show that their lesions are scattered.
        self._choosing &= max(sizes) > KERNEL_TILES
        by_site = self.options.site_penalty * site_covariance(torch.stack(means), labels, sites)
        self.whitening.copy_(partial_whitening(moment, by_site))
        self._weights = site_weights(labels, sites) if self.options.site_penalty else {}
        by_label = sorted(zip(labels, (origin.patient for origin in origins), strict=True))
        patients = dict.fromkeys(patient for _, patient in by_label)
        self._copies = {patient: n % INNER_FOLDS for n, patient in enumerate(patients)}

    def loss(self, bags: Sequence[Bag], labels: Tensor, progress: Progress) -> Tensor:
        """Each copy's loss on the slides that it may learn from. No groups exist yet."""
        copies = slice(0 if self._copies and bags[0].origin else WHOLE, None)
        marks, grades, tiles = self._pooled(bags, copies)
        wanted = has_marks(labels, self.task)[:, None].expand_as(marks).to(marks.dtype)
        losses = functional.binary_cross_entropy_with_logits(marks, wanted, reduction="none").sum(2)
        truth = functional.one_hot(labels, self.task.classes)[:, None]
        if grade_count(self.task):
            losses = losses - (truth * by_class(grades.log_softmax(2), self.task)).sum(2)
        if self.task.ordinal and self.task.classes > 2:
            logits = self._learning_logits(marks, grades)
            losses = losses + self.options.order_weight * order_losses(logits, truth)
        for row, bag in enumerate(bags if self.task.normal_class is not None else ()):
            if bag.outline and bag.outline.is_drawn:
                own = outline_losses(tiles[row, : bag.tiles, :, 0], bag.outline.tiles.to(tiles))
                losses[row] += _OUTLINE_WEIGHT * own
        weights = losses.new_tensor([*map(self._copy_weights, bags, labels.tolist())])[:, copies]
        rows = self.weight[copies] * (_SMOOTHED_PEAK if self.smooths else 1)
        return (weights * losses).sum() / len(bags) + self.options.penalty * rows.square().sum()

    def _pooled(self, bags: Sequence[Bag], copies: slice) -> tuple[Tensor, Tensor, Tensor]:
        """Each copy's log-odds of the marks (B, copies, K), of the grades, and by tile (B, N, ...).

        A mark's odds are the mean of its tiles' odds. Grades are read where the mark is highest.
        """
        with torch.autocast(self.weight.device.type, enabled=False):
            rows = self.weight[copies] @ self.whitening
            values = project(bags, rows.flatten(0, 1)).unflatten(1, rows.shape[:2])
            marks, grades = (part.flatten(1) for part in values.tensor_split([self._marks], 2))
            if self.smooths and any(bag.cells is not None for bag in bags):
                marks = smoothed(marks, grid_of(stacked_cells(bags), marks.dtype))
        (marks, grades), present = padded(bags, marks, grades)
        marks = marks.masked_fill(~present[..., None], -torch.inf).unflatten(2, (len(rows), -1))
        bias, grade_bias = (_BIAS_GAIN * self.bias[copies]).tensor_split([self._marks], 1)
        odds = bias + marks.logsumexp(1) - present.sum(1).to(marks.dtype).log()[:, None, None]
        if not grade_count(self.task):
            return odds, grade_bias, marks + bias
        peaks = marks.detach().amax(1, keepdim=True)
        high = marks.detach() >= peaks.minimum(GROWTH * peaks)
        by_grade = (high * grades.unflatten(2, (len(rows), -1))).sum(1) / high.sum(1)
        return odds, grade_bias + by_grade, marks + bias

    def _learning_logits(self, marks: Tensor, grades: Tensor) -> Tensor:
        by_lesion = marks + grades.log_softmax(2) if grade_count(self.task) else marks
        return by_class(by_lesion, self.task)

    def _copy_of(self, bag: Bag) -> int:
        """The copy that does not learn from this slide."""
        return self._copies.get(bag.origin.patient, WHOLE) if bag.origin else WHOLE

    def _copy_weights(self, bag: Bag, label: int) -> list[float]:
        weight = self._weights.get((label, bag.origin.site), 1.0) if bag.origin else 1.0
        # With fewer slides against the same penalty, a copy's scores would come out smaller.
        inner, denied = weight * INNER_FOLDS / (INNER_FOLDS - 1), self._copy_of(bag)
        return [*(inner * (copy != denied) for copy in range(INNER_FOLDS)), weight]

    @torch.no_grad()
    def finish(self, training: Callable[[], LabelledBags], balanced: bool) -> None:
        scorer = self._scorer(slice(None))
        fitting = OutOfFold(training, self._copy_of, scorer, self._rules, self.task)
        fitting.fit_levels(self.options.false_alarms)
        if self.smooths:
            fitting.fit_microenvironment(self.whitening @ self.whitening)
        if self.task.is_outlined:
            fit_outlined(fitting)
        self.microenvironment.copy_(scorer.rows[WHOLE, self._marks])
        self.tissue_rows.copy_(scorer.rows[WHOLE, self._marks + 1 :][: len(self.tissue_rows)])
        fitting.fit_decision(balanced)
        self.is_finished.fill_(True)

    @torch.no_grad()
    def end_epoch(self, plain: LabelledBags | None = None) -> None:
        """Follow a changing encoder, by measuring normal tissue again.

        The levels and the decision of a warm start are for scores in its SDs, so they stay. The
        slides must be held out: those that trained the encoder score lower than new ones will.
        """
        if plain is not None:
            is_warm = bool(self.decision.any())
            rules = self._rules._replace(spread=self.drift) if is_warm else self._rules
            fitting = OutOfFold(lambda: plain, lambda _: 0, self._scorer(), rules, self.task)
            fitting.fit_levels(None if is_warm else self.options.false_alarms)

    @torch.no_grad()
    def lesion_chances(self, bag: Bag, label: int) -> Tensor:
        (grid,) = grids_of([bag], self.uses_cells)
        values = smoothed(project([bag], self._mark_rows()), grid)
        return values.softmax(0)[:, self._marks_of(label)].sum(1)

    def rehearsal_loss(self, features: Tensor, labels: Tensor, in_lesion: Tensor) -> Tensor:
        # A lone tile is noisier than a smoothed one, and the loss must not punish that.
        values = features @ self._mark_rows().T / (GAIN if self.smooths else 1)
        return rehearsal_loss(values, has_marks(labels, self.task), in_lesion)

    def _mark_rows(self) -> Tensor:
        return self.weight[WHOLE, : self._marks] @ self.whitening

    def _marks_of(self, label: int) -> Tensor:
        return has_marks(torch.tensor([label], device=self.weight.device), self.task)[0]
