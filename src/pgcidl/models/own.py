"""A user's own `nn.Module` as a slide model. Only its weights are stored, never its code."""

import copy
import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim import AdamW

from pgcidl._errors import PgcidlError
from pgcidl.models.contract import Recipe, SlideModel, SlideOutput, Task, Traits
from pgcidl.models.options import checked

PREFIX = "module:"  # begins the name of such a model
_LEARNING_RATE = 1e-3
_TOLERANCE = 0.02  # of the logits, which differ a little on another device
_PLAIN = bool, int, float, str


class OwnModel(str):
    """The name of a user's model, which also makes its module: `model(width, outputs)`.

    Settings and a model's card hold it as they hold any name, and only the text is stored.
    """

    source: Callable[..., Any]  # a module, or a function or class that makes one

    @classmethod
    def of(cls, source: Callable[..., Any], name: str = "") -> Self:
        if isinstance(source, cls):
            return source
        name = name or getattr(source, "__name__", type(source).__name__).strip("<>")
        model = cls(PREFIX + name.removeprefix(PREFIX))
        model.source = source
        return model

    def __call__(self, width: int, outputs: int) -> nn.Module:
        """A copy, so that training never changes what the user holds."""
        source = self.source
        with _blaming(f"{self} cannot be made from (width, outputs) = ({width}, {outputs})"):
            module = copy.deepcopy(
                source if isinstance(source, nn.Module) else source(width, outputs)
            )
        if not isinstance(module, nn.Module):
            raise PgcidlError(
                f"{self} made a {type(module).__name__}. It must return a torch.nn.Module."
            )
        return module.cpu().float()

    def digest(self, width: int) -> str:
        """Identify the layers, their plain settings and their `forward`, but not their weights."""
        with torch.random.fork_rng(devices=[]):
            module = self(width, 2).eval()
        parts: list[object] = []
        for name, layer in module.named_modules():
            settings = {key: v for key, v in vars(layer).items() if isinstance(v, _PLAIN)}
            parts += [name, type(layer).__name__, sorted(settings.items())]
            code = getattr(layer.forward, "__code__", None)
            if code and not type(layer).__module__.startswith("torch."):
                constants = [value for value in code.co_consts if isinstance(value, _PLAIN)]
                parts += [code.co_code, code.co_names, constants]
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class OwnOptions:
    learning_rate: float = checked(_LEARNING_RATE, lambda rate: 0 < rate <= 1, "above 0, up to 1")


class OwnSlideModel(SlideModel):
    """Wraps a module that maps a bag (N, D) to logits, or to logits and a score for each tile.

    It is tried at once on a bag of `trial_tiles` rows of noise, which shows any wrong shape. The
    trained module's logits for that bag are stored, to tell it from another with such weights.
    """

    Options = OwnOptions
    traits = Traits(
        citation="the user's own PyTorch module",
        score_name="The module's score",
        score_kind="attention logit",
        map_caveat="The heatmap shows the module's own scores, which need not mean tumour.",
    )
    recipe = Recipe(20, AdamW, _LEARNING_RATE, optimiser_name="AdamW", patience=5)

    def __init__(self, task: Task, options: OwnOptions, model: str, trial_tiles: int) -> None:
        super().__init__(task, options)
        if not isinstance(model, OwnModel):
            raise PgcidlError(
                f"The model is {model}, a Python module. Its folder holds only the weights, so it "
                "runs only from Python: give that module as `model=` to pgcidl.predict or "
                "pgcidl.load."
            )
        self.name = str(model)
        self.module = model(task.in_features, task.classes)
        self.trial_logits = nn.Buffer(torch.zeros(task.classes))
        self.trial_tiles = nn.Buffer(torch.tensor(trial_tiles))
        logits, scores = self._trial()
        if not logits.requires_grad:
            raise PgcidlError(
                f"The logits of {model} depend on no trainable parameter, so it cannot learn. "
                "Check for detach, no_grad or frozen layers."
            )
        if scores is None:
            self.traits = replace(self.traits, has_map=False)
        elif scores.min() >= 0 and torch.allclose(scores.sum(0), torch.ones(()), atol=1e-3):
            self.traits = replace(self.traits, score_name="Attention", score_kind="attention")

    def forward(self, features: Tensor, cells: Tensor | None = None) -> SlideOutput:
        self.check_bag(features)
        # The module may write into its input, which other folds read too.
        logits, scores = self._checked(self.module(features.clone()), len(features))
        if scores is None:
            scores = logits.new_zeros(len(features), self.task.classes)
        return SlideOutput(logits, logits, scores)

    def note_trial(self) -> None:
        self.trial_logits.copy_(self._trial()[0].detach())

    def check_weights(self, stored: Mapping[str, Tensor], prefix: str) -> None:
        """Load the weights under `prefix`, and refuse a module that is not the one they trained."""
        weights = {
            key.removeprefix(prefix): v for key, v in stored.items() if key.startswith(prefix)
        }
        with _blaming(f"The module does not fit the weights of {self.name}", "Give that module."):
            self.load_state_dict(weights)
        if not torch.allclose(self._trial()[0], self.trial_logits, _TOLERANCE, _TOLERANCE):
            raise PgcidlError(
                f"The module takes the weights of {self.name}, but gives other logits with them. "
                "Give the module as it was trained."
            )

    def _trial(self) -> tuple[Tensor, Tensor | None]:
        tiles = int(self.trial_tiles)
        shape = tiles, self.task.in_features
        self.eval()
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(0)
            bag = torch.randn(shape).to(self.trial_logits.device)
            with _blaming(f"{self.name} fails on a bag of shape {shape}"):
                output = self.module(bag)
        return self._checked(output, tiles)

    def _checked(self, output: Any, tiles: int) -> tuple[Tensor, Tensor | None]:
        """The logits (C,) and any scores (N, C), from whichever form the module gives them in."""
        logits, scores = _parts(output)
        outputs = self.task.classes
        if _squeezed(logits) != _without_ones(outputs):
            what = "one value" if self.task.is_number else "a logit for each class"
            raise PgcidlError(
                f"For a bag of shape ({tiles}, {self.task.in_features}), {self.name} gave "
                f"{_described(logits)}. It must give {what}, in shape ({outputs},), or a pair of "
                "that and the tiles' scores."
            )
        if scores is None:
            return logits.reshape(outputs), None
        if _squeezed(scores) not in (_without_ones(tiles), _without_ones(tiles, outputs)):
            raise PgcidlError(
                f"For {tiles} tiles, the scores of {self.name} are {_described(scores)}. They must "
                f"have shape ({tiles},) or ({tiles}, {outputs}). Or return the logits alone."
            )
        return logits.reshape(outputs), scores.reshape(tiles, -1).expand(-1, outputs)


def _parts(output: Any) -> tuple[Any, Any]:
    """The logits and the scores of a pair, a mapping or a record. Anything else is the logits."""
    if isinstance(output, tuple | list) and len(output) == 2:
        return output[0], output[1]
    if isinstance(output, Mapping):
        return output.get("logits", output), output.get("scores")
    return getattr(output, "logits", output), getattr(output, "scores", None)


def _without_ones(*shape: int) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


def _squeezed(value: Any) -> tuple[int, ...] | None:
    return _without_ones(*value.shape) if isinstance(value, Tensor) else None


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"


@contextmanager
def _blaming(fault: str, remedy: str = "Correct the module.") -> Iterator[None]:
    """Turn any failure of the user's code into an error that keeps its traceback."""
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split())
        raise PgcidlError(f"{fault} ({type(error).__name__}: {cause}). {remedy}") from error
