"""The prediction and heatmaps for a slide, from one classifier or an ensemble.

Logits are averaged, not probabilities, so the averaged bias and contributions still add up to them.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from pgcidl.models.abilities import CellRows, FollowsAnswer, Joint, Separable
from pgcidl.models.bag import Bag
from pgcidl.models.classifier import Classifier
from pgcidl.models.contract import Grouping, SlideOutput
from pgcidl.models.factors import FACTORS
from pgcidl.models.pgcidl.reading import ScoredOutput, SlideScores

Values = NDArray[np.float64]
Masks = NDArray[np.bool_]
_MASKED_VALUES_AT_ONCE = 2**20
_NEGLIGIBLE = 1e-5  # beside the largest value: it is rounding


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

    The default model adds what it read them from, as `reading`.
    """

    logits: Values
    vector: Values
    scores: Values
    score_name: str
    scores_are_signed: bool
    bias: Values | None
    contributions: Values | None
    factor_map: FactorMap | None
    reading: SlideScores | None

    def shifted(self, shift: Values | float, gain: float = 1.0) -> "Explanation":
        """A copy whose logits are taken times `gain`, with `shift` then added to their bias."""

        def moved(values: Values | None, shift: Values | float = shift) -> Values | None:
            return None if values is None else gain * values + shift

        factor_map = self.factor_map and replace(
            self.factor_map,
            effects=gain * self.factor_map.effects,
            logits_without=[*map(moved, self.factor_map.logits_without)],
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
    """Classifiers that predict one slide together. `bags` has its tiles for each of them."""

    classifiers: Sequence[Classifier]
    bags: Sequence[Bag]

    @torch.no_grad()
    def explain(self, decide: Callable[[Values], int] | None = None) -> Explanation:
        """`decide` picks the answer that a map follows. Without it, that is the highest logit."""
        head = self.classifiers[0].head
        outputs = self._deciding
        members = self._members
        logits = _mean(output.logits for output in outputs)
        if isinstance(head, FollowsAnswer):
            answer = decide(logits) if decide else int(logits.argmax())
            outputs = [head.mapped(output, answer) for output in outputs]
            members = [head.mapped(m, answer) for m in members] if len(members) > 1 else outputs
        biases = [output.bias for output in outputs if output.bias is not None]
        parts = [output.contributions for output in outputs if output.contributions is not None]
        return Explanation(
            logits=logits,
            vector=torch.cat([output.vector for output in self._members]).double().cpu().numpy(),
            scores=_mean(output.scores for output in outputs),
            score_name=head.traits.score_name,
            scores_are_signed=head.traits.scores_are_signed,
            bias=_mean(biases) if biases else None,
            contributions=_mean(parts) if parts else None,
            factor_map=self._factor_map(outputs, members),
            reading=outputs[0].slide if isinstance(outputs[0], ScoredOutput) else None,
        )

    def logits_by_member(self) -> list[Values]:
        """Each classifier's own logits."""
        return [_mean([output.logits]) for output in self._members]

    @torch.no_grad()
    def logits_of_parts(self, kept: Masks) -> Values:
        """The logits if the slide had only the tiles of each mask: (M, N) -> (M, C)."""
        head, first = self.classifiers[0].head, self.bags[0]
        logits: list[Values] = []
        at_once = max(1, _MASKED_VALUES_AT_ONCE // (first.tiles * head.task.classes))
        for masks in torch.from_numpy(kept).to(first.stored.device).split(at_once):
            found = self._without_running(masks)
            logits.extend(
                map(self._run_on, masks) if found is None else found.double().cpu().numpy()
            )
        return np.array(logits)

    @torch.enable_grad()
    def gains(self) -> Values:
        """Each logit's slope by each tile's evidence on each of the `cell_rows`: (C, N, R)."""
        rows = [model.cell_rows().rows.to(model.mean) for model in self.classifiers]
        nudges = rows[0].new_zeros(self.bags[0].tiles, len(rows[0]), requires_grad=True)
        members = [
            model(
                Bag(bag.features + nudges @ torch.linalg.pinv(own, rtol=_NEGLIGIBLE).T, bag.cells)
            )
            for model, bag, own in zip(self.classifiers, self.bags, rows, strict=True)
        ]
        logits = torch.stack([output.logits for output in self._joined(members)]).mean(0)
        slopes = _mean(
            [torch.stack([torch.autograd.grad(x, nudges, retain_graph=True)[0] for x in logits])]
        )
        return slopes * (np.abs(slopes) > _NEGLIGIBLE * np.abs(slopes).max((1, 2), keepdims=True))

    def _without_running(self, kept: Tensor) -> Tensor | None:
        head = self.classifiers[0].head
        if isinstance(head, Separable):
            return head.logits_of_parts(self._members, kept)
        parts = [output.pooling.logits(kept) for output in self._members if output.pooling]
        return torch.stack(parts).double().mean(0) if parts else None

    def _run_on(self, rows: Tensor) -> Values:
        # Frozen models share one bag, which is then copied only once.
        parts = {
            key: Bag(bag.features[rows], None if bag.cells is None else bag.cells[rows])
            for key, bag in {id(bag): bag for bag in self.bags}.items()
        }
        part = Ensemble(self.classifiers, [parts[id(bag)] for bag in self.bags])
        return _mean(output.logits for output in part._deciding)

    @cached_property
    @torch.no_grad()
    def _members(self) -> list[SlideOutput]:
        return [model(bag) for model, bag in zip(self.classifiers, self.bags, strict=True)]

    @cached_property
    def _deciding(self) -> list[SlideOutput]:
        return self._joined(self._members)

    def _joined(self, members: list[SlideOutput]) -> list[SlideOutput]:
        """The outputs to average: the models' own joint one, if they can make it."""
        head = self.classifiers[0].head
        return [head.combine(members)] if isinstance(head, Joint) and len(members) > 1 else members

    def _factor_map(
        self, outputs: list[SlideOutput], members: list[SlideOutput]
    ) -> FactorMap | None:
        groupings = [output.grouping for output in outputs if output.grouping]
        if not groupings:
            return None
        # A tie goes to the later factor, so that a split vote never paints tumour.
        factors = len(FACTORS) - 1 - _votes(outputs)[:, ::-1].argmax(1)
        others = factors != np.arange(len(FACTORS))[:, None]
        has_others = others.any(1)
        without = iter(self.logits_of_parts(others[has_others]))
        return FactorMap(
            factors=factors,
            agreement=_votes(members)[np.arange(len(factors)), factors],
            parts=_mean(map(_parts, groupings)),
            effects=_mean(grouping.effects for grouping in groupings),
            weights=_mean(grouping.weights for grouping in groupings),
            logits_without=[next(without) if has else None for has in has_others],
        )


def mean_cell_rows(classifiers: Sequence[Classifier]) -> CellRows:
    by_fold = [model.cell_rows() for model in classifiers]
    return CellRows(
        rows=torch.stack([fold.rows for fold in by_fold]).mean(0),
        offsets=torch.stack([fold.offsets for fold in by_fold]).mean(0),
        paints=2 * sum(fold.paints for fold in by_fold) > len(by_fold),
    )


def _parts(grouping: Grouping) -> Tensor:
    if grouping.parts is not None:
        return grouping.parts
    sizes = grouping.factors.bincount(minlength=len(FACTORS))
    return (grouping.weights / sizes)[grouping.factors]


def _votes(outputs: list[SlideOutput]) -> Values:
    """The share of the outputs that put each tile in each factor: (N, 3)."""
    groupings = (output.grouping for output in outputs if output.grouping)
    return _mean(functional.one_hot(grouping.factors, len(FACTORS)) for grouping in groupings)


def _mean(tensors: Iterable[Tensor]) -> Values:
    return torch.stack([tensor.detach().cpu().double() for tensor in tensors]).mean(0).numpy()
