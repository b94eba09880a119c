"""The simplest rival of a slide model: a ridge model of each bag's mean features."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pgcidl.compute.devices import torch_threads
from pgcidl.compute.runtime import Runtime
from pgcidl.dataset.folds import Fold
from pgcidl.evaluation.calibration import HeldOut, LabelledLogits, OperatingPoint
from pgcidl.evaluation.intervals import Values
from pgcidl.models.contract import Task
from pgcidl.models.minimising import minimised
from pgcidl.models.training_set import BagSummary, folds_by_patient, folds_by_site
from pgcidl.results.answers import Answer
from pgcidl.training.run import TrainRun

PENALTIES = 4.0 ** torch.arange(-5, 4, dtype=torch.float64)  # from 0.001 to 64
_ROUGH_TOLERANCE = 1e-4  # enough to rank the penalties
_TOLERANCE = 1e-7
_LOGISTIC_CURVATURE = 0.15  # about that of the cross-entropy; the other losses' is about 1
_LEAST_SHARE_OF_MEAN_SD = 0.01  # so that an all but constant feature is not blown up


def mean_feature_answers(training: TrainRun, runtime: Runtime) -> dict[str, Answer]:
    """Each test slide's answer, by ridge models of the folds that test it.

    There are none if test slides lack frozen features, as a test split does end to end.
    """
    splits = training.splits
    files = training.cohort.features
    testing = [fold for fold in splits.folds if fold.test]
    if not files.keys() >= splits.bag_of.keys():
        return {}
    means = {}
    for bag, slides in splits.slides_of.items():
        whole = BagSummary.joined([files[s].statistics(runtime.memory).summary for s in slides])
        means[bag] = whole.sums[0] / whole.tiles
    by_slide = defaultdict(list)
    with torch_threads(1):  # more would gain little, and change the rounding
        fits = [_fit_fold(training, fold, means) for fold in testing]
    for index, fold in enumerate(testing):
        for slide_id in fold.test:
            by_slide[slide_id].append(index)
    objective = splits.target.objective
    calibrators = {}
    for together in set(map(tuple, by_slide.values())):
        learnt = [bag for index in together for bag in fits[index].training]
        held_out = HeldOut([], training=learnt)
        error_rate = training.settings.error_rate
        calibrators[together] = objective.calibrate(held_out, error_rate, OperatingPoint())
    answers = {}
    for slide_id, indices in sorted(by_slide.items()):
        logits = np.mean([fits[index].logits[splits.bag_of[slide_id]] for index in indices], axis=0)
        calibrator = calibrators[tuple(indices)]
        answers[slide_id] = calibrator.answer(calibrator.shifted(logits))
    return answers


@dataclass(frozen=True)
class _FoldFit:
    """Every bag's `logits` by one fold's model, and what calibration needs of its `training`."""

    logits: dict[str, Values]
    training: list[LabelledLogits]


def _fit_fold(training: TrainRun, fold: Fold, means: dict[str, Values]) -> _FoldFit:
    splits = training.splits
    objective = splits.target.objective
    truths = splits.truths_of(fold.train + fold.val)
    labels = splits.for_loss(fold).truths_of(fold.train + fold.val)
    origins = [splits.origins[bag] for bag in labels]
    classes = [0 if splits.target.is_number else label for label in labels.values()]
    inner = folds_by_patient(origins, classes)
    if training.settings.split.split_by != "patient":
        inner = folds_by_site(origins, classes) or inner
    inputs = np.array([means[bag] for bag in labels])
    centre = inputs.mean(0)
    spread = inputs.std(0)
    spread = spread.clip(min=_LEAST_SHARE_OF_MEAN_SD * spread.mean() or 1.0)
    ridge = Ridge(
        torch.from_numpy((inputs - centre) / spread),
        torch.from_numpy(np.array([*labels.values()])),
        objective.task(inputs.shape[1]),
    )
    weights, bias = ridge.fit(ridge.best_penalty(torch.tensor(inner)))
    outputs = (np.array([*means.values()]) - centre) / spread @ weights.numpy() + bias.numpy()
    logits = dict(zip(means, outputs, strict=True))
    learnt = objective.training_logits(
        [*truths.values()], lambda: [logits[bag].tolist() for bag in truths]
    )
    return _FoldFit(logits, learnt)


class Ridge:
    """Minimises a task's mean loss on centred `inputs` (n, D), plus penalty × |weights|² / 2.

    All classes count equally. Otherwise a fold's shares of them would shift its answers against
    those of the other folds, and lower the pooled score.
    """

    def __init__(self, inputs: Tensor, labels: Tensor, task: Task) -> None:
        left, sizes, self._axes = torch.linalg.svd(inputs, full_matrices=False)
        self._rotated = (left * sizes).float()
        self._variances = (sizes.square() / len(inputs)).float()
        self._labels = labels
        self._task = task

    def best_penalty(self, folds: Tensor) -> float:
        """The penalty with the lowest loss on the inner `folds` (n,), each left out in turn."""
        learns = folds != folds.unique()[:, None]
        penalties = PENALTIES.float()
        weights, biases = self._solved(penalties, learns, _ROUGH_TOLERANCE)
        held_out = (self._losses(weights, biases) * ~learns).sum(1)
        totals = held_out @ self._shares(torch.ones_like(learns[:1]))[0]
        return float(PENALTIES[totals.argmin()])

    def fit(self, penalty: float) -> tuple[Tensor, Tensor]:
        """The weights (D, C) and the bias (C,), from all inputs."""
        learns = torch.ones(1, len(self._labels), dtype=torch.bool)
        weights, biases = self._solved(torch.tensor([penalty]), learns, _TOLERANCE)
        return (weights[0, 0].double() @ self._axes).T, biases[0, 0, :, 0].double()

    def _solved(self, penalties: Tensor, learns: Tensor, tolerance: float) -> tuple[Tensor, Tensor]:
        """The rotated weights (P, copies, C, rank) and the biases, for each penalty and copy.

        A copy `learns` (copies, n) from some of the inputs.
        """
        curvature = 1.0 if self._task.is_number else _LOGISTIC_CURVATURE
        # In these units every direction has about the same curvature, so a few steps are enough.
        units = (curvature * self._variances + penalties[:, None, None, None]).rsqrt()
        shares = self._shares(learns)

        def unpacked(values: Tensor) -> tuple[Tensor, Tensor]:
            return values[..., 1:] * units, values[..., :1] / curvature**0.5

        def cost(values: Tensor) -> Tensor:
            weights, biases = unpacked(values)
            loss = (self._losses(weights, biases) * shares).sum(2)
            return loss + penalties[:, None] * weights.square().sum((2, 3)) / 2

        shape = len(penalties), len(learns), self._task.classes, 1 + len(self._variances)
        return unpacked(minimised(cost, torch.zeros(shape), tolerance=tolerance))

    def _losses(self, weights: Tensor, biases: Tensor) -> Tensor:
        """Each input's loss: (P, copies, n)."""
        logits = weights @ self._rotated.T + biases
        if self._task.number_losses:
            return self._task.number_losses(logits[:, :, 0], self._labels.float())
        truth = functional.one_hot(self._labels, self._task.classes).T
        return -(logits.log_softmax(2) * truth).sum(2)

    def _shares(self, learns: Tensor) -> Tensor:
        """Each input's weight in each copy (copies, n), with a sum of 1."""
        shares = learns.float()
        if not self._task.is_number:
            counts = shares @ functional.one_hot(self._labels).float()
            shares = shares / counts[:, self._labels].clamp(min=1)
        return functional.normalize(shares, p=1, dim=1)
