"""A structured state-space model over the sequence of tiles."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pgcidl.models.baselines.base import Baseline, adam, with_lookahead
from pgcidl.models.baselines.layers import WIDTH, square_side
from pgcidl.models.contract import Progress, Recipe, SlideOutput, Task, Traits
from pgcidl.models.options import one_of

_MODES = 16
_NEGLIGIBLE_LOG = -30.0  # smaller terms would only become subnormal numbers, which are slow


class _StateSpace(nn.Module):
    """S4D: for each channel, a causal convolution with a sum of 16 damped waves."""

    def __init__(self) -> None:
        super().__init__()
        self.log_step = nn.Parameter(torch.empty(WIDTH).uniform_(math.log(1e-3), math.log(0.1)))
        self.log_damping = nn.Parameter(torch.full((WIDTH, _MODES), math.log(0.5)))
        self.frequency = nn.Parameter(math.pi * torch.arange(_MODES).repeat(WIDTH, 1))
        self.output = nn.Parameter(torch.randn(WIDTH, _MODES, 2) * math.sqrt(0.5))
        self.skip = nn.Parameter(torch.randn(WIDTH))

    def forward(self, tokens: Tensor) -> Tensor:
        count = len(tokens)
        length = 256 * math.ceil(2 * count / 256)  # small factors keep the transform fast
        spectrum = torch.fft.rfft(self._kernel(count), length) * torch.fft.rfft(tokens.T, length)
        return torch.fft.irfft(spectrum, length)[:, :count].T + self.skip * tokens

    def _kernel(self, count: int) -> Tensor:
        """The convolution's kernel, (512, count).

        With t = a·s + b, each wave is a product of two tables of √count values.
        """
        pole = torch.complex(-self.log_damping.exp(), self.frequency)
        exponent = pole * self.log_step.exp()[:, None]
        weight = 2 * torch.view_as_complex(self.output) * exponent.expm1() / pole
        side = square_side(count)
        times = torch.arange(side, device=pole.device)[:, None]

        def waves(at: Tensor) -> Tensor:
            size = (exponent.real[:, None] * at).clamp(min=_NEGLIGIBLE_LOG).exp()
            angle = exponent.imag[:, None] * at
            return torch.complex(size * angle.cos(), size * angle.sin())

        coarse = torch.view_as_real(weight[:, None] * waves(times * side)).flatten(2)
        fine = torch.view_as_real(waves(times).conj_physical()).flatten(2)
        return (coarse @ fine.mT).flatten(1)[:, :count]


class S4Mil(Baseline):
    """S4MIL: a state-space layer over the sequence of tiles, followed by max pooling.

    Fillioux, Boyd, Vakalopoulou, Cournède and Christodoulidis, "Structured State Space Models
    for Multiple Instance Learning in Digital Pathology", MICCAI 2023.

    The tiles pass a diagonal state-space layer and a gated linear unit, and each channel's maximum
    is classified.

    Departures: the loss is the ordinary cross-entropy, where the source applies softmax twice. No
    heatmap was released: ours is the classifier on each tile's row, less the mean over the classes,
    so it also reflects the tiles before it.
    """

    @dataclass(frozen=True)
    class Options:
        double_softmax: str = one_of("on", "off", default="off")

    options: Options
    depends_on_order = True
    traits = Traits(citation="Fillioux et al. 2023")
    recipe = Recipe(200, lambda groups: with_lookahead(adam(1e-5)(groups)), 2e-4, patience=10)

    def __init__(self, task: Task, options: Options) -> None:
        super().__init__(task, options)
        self.embed = nn.Sequential(
            nn.Linear(task.in_features, WIDTH), nn.ReLU(), nn.LayerNorm(WIDTH)
        )
        self.state_space = _StateSpace()
        self.mix = nn.Sequential(nn.GELU(), nn.Linear(WIDTH, 2 * WIDTH), nn.GLU())
        self.classifier = nn.Linear(WIDTH, task.classes)

    def read(self, features: Tensor) -> SlideOutput:
        rows = self.mix(self.state_space(self.embed(features)))
        vector = rows.amax(0)
        by_tile = self.classifier(rows)
        centre = by_tile.mean(0 if self.task.is_number else 1, keepdim=True)
        return SlideOutput(self.classifier(vector), vector, by_tile - centre)

    def slide_loss(self, features: Tensor, label: Tensor, progress: Progress) -> Tensor:
        logits = self.read(features).logits
        twice = self.options.double_softmax == "on" and not self.task.is_number
        return self.task_loss(logits.softmax(0) if twice else logits, label)
