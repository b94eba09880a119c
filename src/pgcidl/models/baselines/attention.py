"""Attention over tiles: gated scores, and the multi-head form with one query."""

from torch import Tensor, nn

from pgcidl.models.baselines.dropout import ByteDropout
from pgcidl.models.contract import Pooling, SlideOutput

HEADS = 8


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


def attention_pooling(
    hidden: Tensor, scores: Tensor, classifier: nn.Linear, *, tiles_alone: bool
) -> SlideOutput:
    """Classify the mean of `hidden` (N, W), weighted by the softmax of `scores` (N, 1).

    `tiles_alone` says that no tile's `hidden` and score depend on the other tiles.
    """
    attention, values = scores.softmax(0), hidden @ classifier.weight.T
    vector, bias = attention[:, 0] @ hidden, classifier.bias
    pooling = Pooling(scores, values, bias) if tiles_alone else None
    return SlideOutput(
        classifier(vector), vector, attention, bias, attention * values, pooling=pooling
    )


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
