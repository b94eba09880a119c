"""Nyström self-attention (Xiong et al., AAAI 2021), as TransMIL, DGR-MIL and MFC-MIL use it."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl.models.baselines.attention import HEADS
from pgcidl.models.baselines.folding import filtered_along_rows

WIDTH = 512
_LANDMARKS, _ITERATIONS, _TAPS = 256, 6, 33


class NystromLayer(nn.Module):
    """A residual layer of Nyström self-attention, whose cost is linear in the number of tokens.

    It gives Z + dropout(Lin(F P B V + conv V)), from LN(Z) with unmasked zero rows in front.

    F, G and B are the attention of tokens to landmarks, of landmarks to each other, and of
    landmarks to tokens. P approximates G's pseudo-inverse. A landmark is the mean of a run of rows.
    Runs of zero rows are all alike, so one stands for them with their number as its weight. The
    result is the same.
    """

    def __init__(self, dropout: nn.Module) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.taps = nn.Parameter(torch.empty(HEADS, _TAPS).uniform_(-1, 1) / math.sqrt(_TAPS))
        self.out = nn.Sequential(nn.Linear(WIDTH, WIDTH), dropout)

    def forward(self, tokens: Tensor, *, first_only: bool = False) -> tuple[Tensor, Tensor]:
        """Return the new tokens (n, 512), or only the first, and the first's attention (n,)."""
        run, weights = _runs(tokens)
        padding, log_weights = run * len(weights) - len(tokens), weights.log()
        thirds = self.qkv(self.norm(tokens)).chunk(3, 1)
        queries, keys, values = (_by_head(functional.pad(t, (0, 0, padding, 0))) for t in thirds)
        queries = queries / math.sqrt(WIDTH // HEADS)
        query_marks, key_marks = (t.unflatten(1, (-1, run)).mean(2) for t in (queries, keys))

        def to_landmarks(rows: Tensor) -> Tensor:
            return (rows @ key_marks.mT + log_weights).softmax(-1)

        inverse = _PseudoInverse(to_landmarks(query_marks), weights)
        to_tokens = (query_marks @ keys.mT + log_weights.repeat_interleave(run)).softmax(-1)
        attention = inverse.after(to_landmarks(queries[:, padding : padding + 1])) @ to_tokens
        if first_only:
            mixed = attention @ values
        else:
            mixed = to_landmarks(queries[:, padding:]) @ inverse.before(to_tokens @ values)
        rows = mixed.shape[1]
        near = filtered_along_rows(thirds[2][None, : rows + _TAPS // 2], self.taps)[0, :rows]
        update = self.out(mixed.transpose(0, 1).flatten(1) + near)
        return tokens[:rows] + update, attention.mean(0)[0, padding:]


def _by_head(tokens: Tensor) -> Tensor:
    return tokens.unflatten(1, (HEADS, -1)).transpose(0, 1)


def _runs(tokens: Tensor) -> tuple[int, Tensor]:
    """The length of a run of rows, and how many of the 256 runs each kept one stands for."""
    run = math.ceil(len(tokens) / _LANDMARKS)
    merged = max(0, (run * _LANDMARKS - len(tokens)) // run - 1)
    weights = tokens.new_ones(_LANDMARKS - merged)
    weights[0] += merged
    return run, weights


class _PseudoInverse:
    """The iterative approximation P of G's pseudo-inverse, applied without ever forming P.

    It takes six rounds of P ← ¼ P (13 I − T (15 I − T (7 I − T))) with T = G P.

    With E = I − T, a round is P ← P (I + E + E² + E³/4) and E ← (3 E³ + E⁴)/4, which takes two
    square products in place of four. Every E is symmetric. Scaling by the root of the landmarks'
    weights makes the merged G behave as the whole one.
    """

    def __init__(self, attention: Tensor, weights: Tensor) -> None:
        self._root = weights.sqrt()[:, None]
        scaled = attention * self._root / self._root.T
        # The other divisor of the start, the largest row sum, is 1.
        self._start = scaled.mT / (weights @ attention / weights).max()
        error = torch.diag(torch.ones_like(weights)) - scaled @ self._start
        self._powers = []
        for _ in range(_ITERATIONS - 1):
            self._powers.append((error, square := error.bmm(error)))
            error = square.bmm(torch.lerp(error, square, 0.25))
        self._last = error

    def before(self, columns: Tensor) -> Tensor:
        """The matrix product P · columns."""
        return self._start @ self._rounds(columns * self._root) / self._root

    def after(self, rows: Tensor) -> Tensor:
        """The matrix product rows · P."""
        return (self._rounds((rows / self._root.T @ self._start).mT) * self._root).mT

    def _rounds(self, columns: Tensor) -> Tensor:
        for error, square in self._powers:
            once = error.bmm(columns)
            columns = (columns + once).baddbmm(square, columns.add(once, alpha=0.25))
        inner = columns.baddbmm(self._last, columns, alpha=0.25)
        return columns.baddbmm(self._last, columns.baddbmm(self._last, inner))
