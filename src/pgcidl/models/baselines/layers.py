"""The layers that the baselines share: dropout, attention, and convolutions over the tiles."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl.models.contract import Pooling, SlideOutput

HEADS = 8
WIDTH = 512  # of a tile's embedding, in most baselines
_BYTE_VALUES = 256
_LANDMARKS = 256
_ITERATIONS = 6
_TAPS = 33


class ByteDropout(nn.Module):
    """`nn.Dropout` at a multiple of 1/256, by one random byte a value: faster on a CPU."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self._lowest_kept = round(rate * _BYTE_VALUES)

    def forward(self, values: Tensor) -> Tensor:
        if not (self.training and self._lowest_kept):
            return values
        words = values.new_empty((values.numel() + 7) // 8, dtype=torch.int64)
        draws = words.random_(-(2**63), None).view(torch.uint8)[: values.numel()]
        kept = draws.ge_(self._lowest_kept).view(values.shape).to(values.dtype)
        return values * kept.mul_(_BYTE_VALUES / (_BYTE_VALUES - self._lowest_kept))


class Gate(nn.Module):
    """Gated attention scores, Lin(tanh(Lin h) ⊙ σ(Lin h)): (N, width) -> (N, outputs)."""

    def __init__(self, width: int, hidden: int, outputs: int = 1, dropout: float = 0.0) -> None:
        super().__init__()
        self.content = nn.Sequential(nn.Linear(width, hidden), nn.Tanh())
        self.gate = nn.Sequential(nn.Linear(width, hidden), nn.Sigmoid())
        # Dropout on both factors keeps a product only if it keeps both.
        self.drop = ByteDropout(1 - (1 - dropout) ** 2)
        self.score = nn.Linear(hidden, outputs)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.score(self.drop(self.content(tokens) * self.gate(tokens)))


def tanh_attention(width: int, hidden: int, *, bias: bool = True) -> nn.Sequential:
    """Attention scores without a gate, Lin(tanh(Lin h)): (N, width) -> (N, 1)."""
    return nn.Sequential(nn.Linear(width, hidden, bias), nn.Tanh(), nn.Linear(hidden, 1, bias))


def attention_pooling(
    hidden: Tensor, scores: Tensor, classifier: nn.Linear, *, tiles_alone: bool
) -> SlideOutput:
    """Classify the mean of `hidden` (N, W), weighted by the softmax of `scores` (N, 1 or C).

    `tiles_alone` says that no tile's `hidden` and score depend on the other tiles.
    """
    attention = scores.softmax(0)
    vector = (attention.T @ hidden).flatten()
    values = hidden @ classifier.weight.T
    parts = attention * values
    bias = classifier.bias
    pooling = Pooling(scores, values, bias) if tiles_alone else None
    return SlideOutput(bias + parts.sum(0), vector, attention, bias, parts, pooling=pooling)


# With one query, the key and value maps can act on it and on the pooled vector, not on each token.
def query_products(query: Tensor, key: nn.Linear, tokens: Tensor, heads: int = HEADS) -> Tensor:
    """Each head's ⟨query, key(token)⟩, unscaled: (W,), (N, W) -> (heads, N)."""
    queries = query.view(heads, 1, -1)
    directions = queries @ key.weight.unflatten(0, (heads, -1))
    return directions[:, 0] @ tokens.T + (queries @ key.bias.view(heads, -1, 1))[:, 0]


def pooled_values(weights: Tensor, value: nn.Linear, tokens: Tensor) -> Tensor:
    """Each head's Σ weight · value(token), joined: (heads, N), (N, W) -> (W,)."""
    heads = len(weights)
    mapped = value.weight.unflatten(0, (heads, -1)) @ (weights @ tokens)[:, :, None]
    return (mapped[:, :, 0] + weights.sum(1, keepdim=True) * value.bias.view(heads, -1)).flatten()


def square_side(count: int) -> int:
    return math.isqrt(count - 1) + 1


def squared(tokens: Tensor) -> Tensor:
    """Pad the tokens to a square number of rows, with copies of the first rows."""
    copies = square_side(len(tokens)) ** 2 - len(tokens)
    return torch.cat([tokens, tokens[:copies]])


class GridConv(nn.Module):
    """The input plus one depthwise convolution of each size: (s², W) -> (s², W).

    The list of tiles is folded into a square, which is not the slide's real layout.
    """

    def __init__(self, width: int, *sizes: int) -> None:
        super().__init__()
        self.filters = nn.ModuleList(
            nn.Conv2d(width, width, size, padding=size // 2, groups=width) for size in sizes
        )

    def forward(self, tokens: Tensor) -> Tensor:
        side = math.isqrt(len(tokens))
        grid = tokens.reshape(1, side, side, -1).permute(0, 3, 1, 2)
        filtered = sum((layer(grid) for layer in self.filters), grid)
        return filtered.permute(0, 2, 3, 1).reshape(tokens.shape)


def filtered_along_rows(tokens: Tensor, taps: Tensor) -> Tensor:
    """Convolve along n, with zero padding and one filter a head: (B, n, W), (heads, k) -> same."""
    width = tokens.shape[-1]
    kernel = taps.repeat_interleave(width // len(taps), 0)
    return functional.conv1d(tokens.mT, kernel[:, None], padding="same", groups=width).mT


class NystromLayer(nn.Module):
    """A residual layer of Nyström self-attention (Xiong et al., AAAI 2021), at a linear cost.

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
        padding = run * len(weights) - len(tokens)
        log_weights = weights.log()
        thirds = self.qkv(self.norm(tokens)).chunk(3, 1)
        queries, keys, values = (by_head(functional.pad(t, (0, 0, padding, 0))) for t in thirds)
        queries = queries / math.sqrt(WIDTH // HEADS)
        query_marks = queries.unflatten(1, (-1, run)).mean(2)
        key_marks = keys.unflatten(1, (-1, run)).mean(2)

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


def by_head(tokens: Tensor, heads: int = HEADS) -> Tensor:
    """Divide the channels among the heads: (..., n, W) -> (..., heads, n, W / heads)."""
    return tokens.unflatten(-1, (heads, -1)).transpose(-3, -2)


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
            square = error.bmm(error)
            self._powers.append((error, square))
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
