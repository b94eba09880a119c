"""The classifier that is trained and stored, and the ensemble of them that explains a slide."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from pgcidl.models.abilities import CellRows, FollowsAnswer, Joint, Linear
from pgcidl.models.bag import Bag
from pgcidl.models.contract import Grouping, SlideModel, SlideOutput, Traits
from pgcidl.models.maps import FACTORS, Masks, Values
from pgcidl.models.pgcidl.scores import ScoredOutput, SlideScores
from pgcidl.models.training_set import BagSummary

# A feature that is all but constant in training must not be blown up at prediction.
_MIN_SHARE_OF_MEAN_STD = 0.01
_MASKED_VALUES_AT_ONCE = 2**20
_NEGLIGIBLE = 1e-5  # beside the largest value: it is rounding


class Classifier(nn.Module):
    """Standardises each feature, and then applies the slide model `head`."""

    def __init__(self, head: SlideModel) -> None:
        super().__init__()
        self.head = head
        self.mean = nn.Buffer(torch.zeros(head.task.in_features))
        self.std = nn.Buffer(torch.ones(head.task.in_features))

    def fit_standardisation(self, training: Iterable[BagSummary]) -> None:
        """Take each feature's mean and standard deviation over all tiles of the training bags."""
        whole = BagSummary.joined(list(training))
        mean, squares = torch.from_numpy(whole.sums / whole.tiles)
        std = (squares - mean.square()).clamp(min=0).sqrt()
        self.mean.copy_(mean)
        self.std.copy_(std.clamp(min=float(std.mean()) * _MIN_SHARE_OF_MEAN_STD or 1.0))

    def scaled(self, vectors: Tensor) -> Tensor:
        """Any vectors (..., D), standardised."""
        return (vectors - self.mean) / self.std

    def standardised(self, bag: Bag) -> Bag:
        return Bag(bag.features, bag.cells, (self.mean, self.std), bag.origin, bag.outline)

    @torch.no_grad()
    def cell_rows(self) -> CellRows:
        """The head's rows, for features that are not standardised."""
        assert isinstance(self.head, Linear)
        found = self.head.cell_rows()
        rows = found.rows / self.std
        return replace(found, rows=rows.cpu(), offsets=(found.offsets - rows @ self.mean).cpu())

    def logits(self, bags: Sequence[Bag]) -> Tensor:
        return self.head.logits([self.standardised(bag) for bag in bags])

    def forward(self, bag: Bag) -> SlideOutput:
        return self.head.output(self.standardised(bag))


@dataclass(frozen=True)
class FactorMap:
    """An ensemble's division of a slide into tumour, microenvironment and background.

    It has each tile's factor (N,), the share of models that agree on it, and its part of the
    factor's weight; each factor's mean effect and weight (3,); and the logits without each factor's
    tiles, None if it has them all.
    """

    factors: NDArray[np.int64]
    agreement: Values
    parts: Values
    effects: Values
    weights: Values
    logits_without: list[Values | None]

    def of_tiles(self, rows: slice) -> "FactorMap":
        """One slide's part of a patient's map, with the weights and effects of its own tiles."""
        factors = self.factors[rows]
        if len(factors) == len(self.factors):
            return self
        whole = np.bincount(self.factors, self.parts, len(FACTORS))
        sums = np.bincount(factors, self.parts[rows], len(FACTORS))
        return replace(
            self,
            factors=factors,
            agreement=self.agreement[rows],
            parts=self.parts[rows],
            effects=self.effects * np.divide(sums, whole, np.zeros_like(sums), where=whole != 0),
            weights=np.abs(sums) / (np.abs(sums).sum() or 1),
        )


@dataclass(frozen=True)
class Explanation:
    """An ensemble's `SlideOutput`, in NumPy. `vector` concatenates the models' slide vectors.

    The default model adds the `slide_scores` that all of it comes from.
    """

    logits: Values
    vector: Values
    scores: Values
    traits: Traits
    bias: Values | None
    contributions: Values | None
    factor_map: FactorMap | None
    slide_scores: SlideScores | None

    def shifted(self, shift: Values | float, gain: float = 1.0) -> "Explanation":
        """A copy whose logits are taken times `gain`, with `shift` then added to their bias."""

        def moved(values: Values | None, shift: Values | float = shift) -> Values | None:
            return None if values is None else gain * values + shift

        factor_map = self.factor_map and replace(
            self.factor_map,
            effects=gain * self.factor_map.effects,
            logits_without=[moved(logits) for logits in self.factor_map.logits_without],
        )
        return replace(
            self,
            logits=gain * self.logits + shift,
            bias=moved(self.bias),
            contributions=moved(self.contributions, 0),
            factor_map=factor_map,
        )

    def of_tiles(self, rows: slice) -> "Explanation":
        """One slide's part of a patient's explanation. Other tiles' contributions join the bias."""
        factor_map = self.factor_map and self.factor_map.of_tiles(rows)
        part = replace(self, scores=self.scores[rows], factor_map=factor_map)
        if self.bias is None or self.contributions is None:
            return part
        others = np.delete(self.contributions, rows, 0).sum(0)
        return replace(part, bias=self.bias + others, contributions=self.contributions[rows])


@dataclass(frozen=True)
class Ensemble:
    """Classifiers that predict one slide together. `bags` has its tiles for each of them.

    Logits are averaged, not probabilities, so the mean bias and contributions still add up to them.
    """

    classifiers: Sequence[Classifier]
    bags: Sequence[Bag]

    @torch.no_grad()
    def explain(self, decide: Callable[[Values], int] | None = None) -> Explanation:
        """`decide` picks the answer that a map follows. Without it, that is the highest logit."""
        head = self.classifiers[0].head
        by_fold = self._by_fold
        outputs = self._outputs
        logits = _mean(output.logits for output in outputs)
        if isinstance(head, FollowsAnswer):
            answer = decide(logits) if decide else int(logits.argmax())
            outputs = [head.mapped(output, answer) for output in outputs]
            by_fold = [head.mapped(one, answer) for one in by_fold] if len(by_fold) > 1 else outputs
        biases = [output.bias for output in outputs if output.bias is not None]
        parts = [output.contributions for output in outputs if output.contributions is not None]
        return Explanation(
            logits=logits,
            vector=_as_values(torch.cat([output.vector for output in by_fold])),
            scores=_mean(output.scores for output in outputs),
            traits=head.traits,
            bias=_mean(biases) if biases else None,
            contributions=_mean(parts) if parts else None,
            factor_map=self._factor_map(_groupings(outputs), _groupings(by_fold)),
            slide_scores=outputs[0].slide if isinstance(outputs[0], ScoredOutput) else None,
        )

    def logits_by_member(self) -> list[Values]:
        """Each classifier's own logits."""
        return [_as_values(output.logits) for output in self._by_fold]

    @torch.no_grad()
    def logits_of_parts(self, kept: Masks) -> Values:
        """The logits if the slide had only the tiles of each mask: (M, N) -> (M, C)."""
        values = kept.shape[1] * self.classifiers[0].head.task.classes
        at_once = max(1, _MASKED_VALUES_AT_ONCE // values)
        logits: list[Values] = []
        for masks in torch.from_numpy(kept).to(self.bags[0].stored.device).split(at_once):
            found = self._without_running(masks)
            logits.extend(map(self._run_on, masks) if found is None else _as_values(found))
        return np.array(logits)

    @torch.enable_grad()
    def gains(self) -> Values:
        """Each logit's slope by each tile's evidence on each of the `cell_rows`: (C, N, R)."""
        rows = [model.cell_rows().rows.to(model.mean) for model in self.classifiers]
        nudges = rows[0].new_zeros(self.bags[0].tiles, len(rows[0]), requires_grad=True)
        by_fold = []
        for model, bag, fold_rows in zip(self.classifiers, self.bags, rows, strict=True):
            moves = nudges @ torch.linalg.pinv(fold_rows, rtol=_NEGLIGIBLE).T
            by_fold.append(model(Bag(bag.features + moves, bag.cells)))
        logits = torch.stack([output.logits for output in self._joined(by_fold)]).mean(0)
        by_class = [torch.autograd.grad(logit, nudges, retain_graph=True)[0] for logit in logits]
        slopes = _as_values(torch.stack(by_class))
        largest = np.abs(slopes).max((1, 2), keepdims=True)
        return slopes * (np.abs(slopes) > _NEGLIGIBLE * largest)

    def _without_running(self, kept: Tensor) -> Tensor | None:
        joint = self._outputs[0]
        if isinstance(joint, ScoredOutput):
            return joint.slide.logits_of_parts(kept)
        parts = [output.pooling.logits(kept) for output in self._by_fold if output.pooling]
        return torch.stack(parts).double().mean(0) if parts else None

    def _run_on(self, rows: Tensor) -> Values:
        parts: dict[int, Bag] = {}
        by_fold = []
        for model, bag in zip(self.classifiers, self.bags, strict=True):
            if id(bag) not in parts:  # frozen models share one bag, which is copied only once
                cells = None if bag.cells is None else bag.cells[rows]
                parts[id(bag)] = Bag(bag.features[rows], cells)
            by_fold.append(model(parts[id(bag)]))
        return _mean(output.logits for output in self._joined(by_fold))

    @cached_property
    @torch.no_grad()
    def _by_fold(self) -> list[SlideOutput]:
        return [model(bag) for model, bag in zip(self.classifiers, self.bags, strict=True)]

    @cached_property
    def _outputs(self) -> list[SlideOutput]:
        return self._joined(self._by_fold)

    def _joined(self, by_fold: list[SlideOutput]) -> list[SlideOutput]:
        """The outputs to average: the models' own joint one, if they can make it."""
        head = self.classifiers[0].head
        return [head.combine(by_fold)] if isinstance(head, Joint) and len(by_fold) > 1 else by_fold

    def _factor_map(self, groupings: list[Grouping], by_fold: list[Grouping]) -> FactorMap | None:
        if not groupings:
            return None
        # A tie goes to the later factor, so that a split vote never marks tumour.
        factors = len(FACTORS) - 1 - _votes(groupings)[:, ::-1].argmax(1)
        others = factors != np.arange(len(FACTORS))[:, None]
        has_others = others.any(1)
        without = iter(self.logits_of_parts(others[has_others]))
        return FactorMap(
            factors=factors,
            agreement=_votes(by_fold)[np.arange(len(factors)), factors],
            parts=_mean(map(_parts, groupings)),
            effects=_mean(grouping.effects for grouping in groupings),
            weights=_mean(grouping.weights for grouping in groupings),
            logits_without=[next(without) if has else None for has in has_others],
        )


def mean_cell_rows(classifiers: Sequence[Classifier]) -> CellRows:
    by_fold = [model.cell_rows() for model in classifiers]
    with_classifier = sum(fold.has_tissue_classifier for fold in by_fold)
    return CellRows(
        rows=torch.stack([fold.rows for fold in by_fold]).mean(0),
        offsets=torch.stack([fold.offsets for fold in by_fold]).mean(0),
        has_tissue_classifier=with_classifier > len(by_fold) / 2,
    )


def _groupings(outputs: list[SlideOutput]) -> list[Grouping]:
    return [output.grouping for output in outputs if output.grouping]


def _parts(grouping: Grouping) -> Tensor:
    if grouping.parts is not None:
        return grouping.parts
    sizes = grouping.factors.bincount(minlength=len(FACTORS))
    return (grouping.weights / sizes)[grouping.factors]


def _votes(groupings: list[Grouping]) -> Values:
    """The share of the groupings that put each tile in each factor: (N, 3)."""
    return _mean(functional.one_hot(grouping.factors, len(FACTORS)) for grouping in groupings)


def _mean(tensors: Iterable[Tensor]) -> Values:
    return torch.stack([tensor.detach().cpu().double() for tensor in tensors]).mean(0).numpy()


def _as_values(tensor: Tensor) -> Values:
    return tensor.detach().cpu().double().numpy()
