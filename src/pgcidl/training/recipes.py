"""The two recipes for training any model end to end, and the defaults of a run's settings."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from pgcidl._console import log
from pgcidl._errors import PgcidlError
from pgcidl.compute.two_pass import View
from pgcidl.encoders.encoder import Encoder
from pgcidl.models import registry
from pgcidl.models.abilities import MapsTissue
from pgcidl.models.contract import OptimiserFactory, Progress, SlideModel
from pgcidl.models.own import OwnModel
from pgcidl.settings import EndToEndSettings, TrainSettings
from pgcidl.targets.registry import kind_of
from pgcidl.targets.survival import NO_ERRORS_IN_SURVIVAL

TILES_OF_A_SLIDE = 4  # in a step of the warm recipe
_STEPS = 300
_ENCODER_RATE = 2e-4
_SMALL_ENCODER = 12_500_000  # parameters, up to which that rate holds


@dataclass(frozen=True)
class EndToEndRecipe:
    """How to train end to end. It includes the options, with their defaults filled in.

    `schedule` gives the factor on both learning rates. Without an `encoder_lr`, that follows the
    encoder's size.
    """

    recipe: str
    head_lr: float
    encoder_lr: float | None
    augment: bool
    slides_per_step: int
    optimiser: OptimiserFactory
    schedule: Callable[[Progress], float]
    epochs: int | None = None
    steps: int | None = None
    encoder_stages: int | None = None
    second_pass: str | None = None
    precision: str = "float32"
    max_gradient_norm: float | None = None

    @property
    def starts_warm(self) -> bool:
        return self.recipe == "warm"

    def steps_for(self, slides: int) -> int:
        return self.steps or math.ceil((self.epochs or 1) * slides / self.slides_per_step)

    def view(self, seed: int) -> View:
        return View(seed, self.augment, not self.starts_warm, self.precision == "bfloat16")

    def unfreeze(self, encoder: Encoder) -> list[nn.Parameter]:
        """Choose the encoder's parameters that train, and return them."""
        encoder.train_last(self.encoder_stages)
        for layer in encoder.modules() if self.starts_warm else ():
            # The gradient of these few weights would take a third of a ConvNeXt's step.
            if isinstance(layer, nn.Conv2d) and layer.groups == layer.in_channels > 1:
                layer.requires_grad_(False)
        return encoder.trainable()

    def rate_for(self, encoder: Encoder) -> float:
        """The encoder's learning rate. At the same rate, Adam changes a wider network more."""
        size = sum(parameter.numel() for parameter in encoder.parameters())
        return self.encoder_lr or _ENCODER_RATE * min(1, math.sqrt(_SMALL_ENCODER / size))


def with_defaults(settings: TrainSettings) -> TrainSettings:
    """Fill in the model's full name, its options, the epochs and the recipe, and check them."""
    choice = settings.model
    model = OwnModel.of(choice) if callable(choice) else registry.full_name(choice)
    is_number = kind_of(settings).is_number
    if settings.maps == "errors" and settings.outcome.time_column:
        raise PgcidlError(NO_ERRORS_IN_SURVIVAL)
    if settings.outlines and is_number:
        raise PgcidlError("--outlines needs classes as labels.")
    if settings.outlines and settings.tuning.recipe == "paper":
        raise PgcidlError("The paper's recipe cannot learn from --outlines. Use --recipe warm.")
    if settings.outlines and not issubclass(registry.model_class(model), MapsTissue):
        raise PgcidlError(f"{model} cannot learn from --outlines. Use --model pgcidl.")
    options = asdict(registry.model_options(model, settings.model_options or {}, is_number))
    settings = replace(settings, model=model, model_options=options)
    if settings.fit.end_to_end:
        recipe = end_to_end_recipe(settings)
        if recipe.starts_warm and settings.tuning.second_pass:
            log.info("--second-pass is for --recipe paper. The warm recipe encodes few tiles.")
        return settings.changed(**{name: getattr(recipe, name) for name in _options(settings)})
    refuse_encoder_options(settings.tuning)
    usual = model_class(settings).recipe
    if usual is None:
        if settings.fit.epochs or settings.fit.slides_per_step:
            log.info(f"{model} solves for its weights, so it needs no epochs or steps.")
        return settings.changed(epochs=None, slides_per_step=None)
    return settings.changed(epochs=settings.fit.epochs or usual.epochs)


def _options(settings: TrainSettings) -> dict[str, Any]:
    """The options that an end-to-end recipe has under the same names."""
    options = settings.fit.options() | settings.tuning.options()
    del options["end_to_end"]
    return options


def model_class(settings: TrainSettings) -> type[SlideModel]:
    return registry.model_class(settings.model_name, kind_of(settings).is_number)


def refuse_encoder_options(settings: EndToEndSettings) -> None:
    for name, value in settings.options().items():
        if value is not None:
            flag = name.replace("_", "-")
            raise PgcidlError(f"--{flag} is for training the encoder. Add --end-to-end.")


def end_to_end_recipe(settings: TrainSettings, fastest: str = "float32") -> EndToEndRecipe:
    """The model's recipe with the given options. `fastest` is the devices' best precision."""
    kind = model_class(settings)
    given = _options(settings)
    if settings.tuning.steps and settings.fit.epochs:
        raise PgcidlError("--steps and --epochs both say how long to train. Give one of them.")
    if (settings.tuning.recipe or kind.traits.end_to_end_recipes[0]) == "warm":
        recipe = EndToEndRecipe(
            "warm",
            steps=None if settings.fit.epochs else _STEPS,
            head_lr=kind.recipe.learning_rate / 20 if kind.recipe else 2e-5,
            encoder_lr=None,
            augment=True,
            slides_per_step=8,
            optimiser=partial(torch.optim.Adam, betas=(0.9, 0.99), fused=True),
            schedule=_warm_up_then_decay,
            max_gradient_norm=1.0,
        )
        del given["second_pass"]
    elif "paper" not in kind.traits.end_to_end_recipes:
        raise PgcidlError("This model first learns with the encoder as it is. Use --recipe warm.")
    elif settings.tuning.steps:
        raise PgcidlError("The paper's recipe counts --epochs, not --steps. Use --recipe warm.")
    else:
        recipe = EndToEndRecipe(
            "paper",
            epochs=100,
            head_lr=1e-5,
            encoder_lr=1e-5,
            augment=False,
            optimiser=torch.optim.RMSprop,
            schedule=_step_decay,
            slides_per_step=1,
            second_pass="sampled",
        )
    precision = (
        fastest if settings.compute.precision in (None, "auto") else settings.compute.precision
    )
    given["precision"] = "bfloat16" if precision == "bfloat16" else "float32"
    return replace(recipe, **{name: value for name, value in given.items() if value is not None})


def _warm_up_then_decay(progress: Progress) -> float:
    """The learning rate's schedule. Without warm-up, Adam's first steps undo the warm start."""
    return min(1, 0.1 + 9 * progress.done) * (1 - progress.done)


def _step_decay(progress: Progress) -> float:
    """The full learning rate for half of the epochs, half of it for a quarter, then a tenth."""
    share = progress.epoch / progress.epochs
    return 1.0 if share < 0.5 else 0.5 if share < 0.75 else 0.1
