"""The multiscale frequency-domain causal framework."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from pgcidl.models.baselines.base import Baseline, adam, cosine
from pgcidl.models.baselines.layers import WIDTH, GridConv, squared, tanh_attention
from pgcidl.models.baselines.transmil import TransmilBody
from pgcidl.models.contract import Progress, Recipe, SlideOutput, Task
from pgcidl.models.options import at_least_one, non_negative, one_of

_WINDOW = 16
_DILATIONS = 1, 3, 5
_WARM_UP_SHARE = 0.1
_ADAM = adam(1e-5, betas=(0.95, 0.99), amsgrad=True)


class _Frequency(nn.Module):
    """Adds Lin(a `part` of the analytic signal of Lin Z) to Z. The real part is Lin Z itself."""

    def __init__(self, part: str) -> None:
        super().__init__()
        self.part = part
        self.before = nn.Linear(WIDTH, WIDTH)
        self.after = nn.Linear(WIDTH, WIDTH)

    def forward(self, tokens: Tensor) -> Tensor:
        signal = self.before(tokens)
        if self.part == "imaginary":
            inner_bins = torch.fft.rfft(signal)[:, 1:-1]
            signal = torch.fft.irfft(functional.pad(-1j * inner_bins, (1, 1)))
        return tokens + self.after(signal)


class _Multiscale(nn.Module):
    """Makes fine tokens (n, 512) and coarse tokens (n // 16, 512) from (n, 512)."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.position = GridConv(WIDTH, 7, 5, 3)
        # Convolutions, as products with each window: far faster where there are few windows.
        self.filters = nn.ModuleList(nn.Linear(WIDTH * _WINDOW, WIDTH) for _ in _DILATIONS)
        self.out = nn.Sequential(nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        fine = self.position(squared(self.norm(tokens)))[: len(tokens)]
        rows = fine.repeat(_WINDOW, 1)[:_WINDOW] if len(fine) < _WINDOW else fine
        total = rows.unfold(0, _WINDOW, _WINDOW).amax(2)
        for dilation, layer in zip(_DILATIONS, self.filters, strict=True):
            reach = (_WINDOW - 1) * (dilation - 1) // 2
            padded = functional.pad(rows, (0, 0, reach, reach))
            spans = padded.unfold(0, _WINDOW + 2 * reach, _WINDOW)
            total = total + layer(spans[:, :, ::dilation].flatten(1))
        return fine, self.out(total)


class _Memory(nn.Module):
    """A memory of a few slots, which the tokens write to and then read: (n, 512) -> (n, 512)."""

    def __init__(self, slots: int) -> None:
        super().__init__()
        self.slots = nn.Parameter(torch.randn(slots, WIDTH))
        self.write = nn.Linear(WIDTH, slots)
        self.read = nn.Linear(WIDTH, slots)

    def forward(self, tokens: Tensor) -> Tensor:
        written = self.slots + self.write(tokens).softmax(1).T @ tokens
        return self.read(tokens).softmax(1) @ written


class _Intervention(nn.Module):
    """The slide's vector attends to what was read from a memory: (512,), (n, 512) -> (512,)."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.out = nn.Linear(2 * WIDTH, WIDTH)
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, vector: Tensor, recalled: Tensor) -> Tensor:
        vector = self.norm(vector)
        query = self.query(vector)
        # The key map acts on the query and on the mean; its bias cancels in the softmax.
        attention = (recalled @ (query @ self.key.weight) / math.sqrt(WIDTH)).softmax(0)
        return vector + self.out(torch.cat([query, self.value(self.key(attention @ recalled))]))


class _OnTransmil(nn.Module):
    """The TransMIL host: from (N, D) to the slide's vector, fine and coarse tokens, and heatmap."""

    def __init__(self, in_features: int, hilbert: str) -> None:
        super().__init__()
        self.body = TransmilBody(in_features)
        self.frequency = _Frequency(hilbert)
        self.multiscale = _Multiscale()

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        tokens, attention = self.body(features)
        fine = self.frequency(tokens[1:])
        return tokens[0], fine, self.multiscale(fine)[1], attention


class _OnAbmil(nn.Module):
    """The ABMIL host, with the inputs and outputs of `_OnTransmil`."""

    def __init__(self, in_features: int, hilbert: str) -> None:
        super().__init__()
        self.embed = nn.Linear(in_features, WIDTH)
        self.attend = tanh_attention(WIDTH, WIDTH)
        self.multiscale = _Multiscale()
        self.fine = _Frequency(hilbert)
        self.coarse = _Frequency(hilbert)

    def forward(self, features: Tensor) -> tuple[Tensor, ...]:
        hidden = self.embed(features)
        attention = self.attend(hidden)[:, 0].softmax(0)
        fine, coarse = self.multiscale(hidden)
        return attention @ hidden, self.fine(fine), self.coarse(coarse), attention


def _schedule(progress: Progress) -> float:
    if progress.done < _WARM_UP_SHARE:
        return progress.done / _WARM_UP_SHARE
    return cosine((progress.done - _WARM_UP_SHARE) / (1 - _WARM_UP_SHARE), floor=1e-3)


class Mfc(Baseline):
    """MFC-MIL: TransMIL or ABMIL, with its slide vector corrected from memories at two scales.

    Cui, Chen and Su, "A Multiscale Frequency Domain Causal Framework for Enhanced Pathological
    Analysis", ICLR 2025.

    A host model's tiles are seen at a fine and a 16 times coarser scale, and each is written to
    and read from a small memory. The host's slide vector is corrected by attending to both. The
    authors call their release a rough version, so this is the least certain baseline.

    Departures: the memories' slots are trained and saved, any number of classes works, and under
    16 tiles are repeated to fill one window. The warm-up is a tenth of the epochs, and both hosts
    train with TransMIL's settings. No heatmap was released: ours is the host's.
    """

    @dataclass(frozen=True)
    class Options:
        host: str = one_of("transmil", "abmil", default="transmil")
        fine_slots: int = at_least_one(16)
        coarse_slots: int = non_negative(0)  # 0 means the host's: 4 on TransMIL, 32 on ABMIL
        hilbert: str = one_of("real", "imaginary", default="real")

    depends_on_order = True
    traits = replace(Baseline.traits, citation="Cui et al. 2025")
    recipe = Recipe(100, _ADAM, 2e-4, schedule=_schedule, criterion=("auc",), patience=30)

    def __init__(self, task: Task, options: Options) -> None:
        super().__init__(task, options)
        on_transmil = options.host == "transmil"
        host = _OnTransmil if on_transmil else _OnAbmil
        self.host = host(task.in_features, options.hilbert)
        self.fine_memory = _Memory(options.fine_slots)
        self.coarse_memory = _Memory(options.coarse_slots or (4 if on_transmil else 32))
        self.intervene = _Intervention()
        self.norm = nn.LayerNorm(WIDTH) if on_transmil else nn.Identity()
        self.classifier = nn.Linear(WIDTH, task.classes)

    def read(self, features: Tensor) -> SlideOutput:
        vector, fine, coarse, attention = self.host(features)
        recalled = self.fine_memory(fine), self.coarse_memory(coarse)
        vector = self.norm(vector + sum(self.intervene(vector, rows) for rows in recalled))
        return SlideOutput(self.classifier(vector), vector, attention)
