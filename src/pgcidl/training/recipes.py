"""The two recipes for training any model end to end, and the defaults of a run's settings."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace

import torch

from pgcidl._console import log
from pgcidl._errors import PgcidlError
from pgcidl.models import registry
from pgcidl.models.contract import OptimiserFactory, Progress, SlideModel
from pgcidl.settings import EndToEndSettings, FitSettings, TrainSettings
from pgcidl.targets.registry import kind_of
from pgcidl.targets.survival import NO_ERRORS_IN_SURVIVAL


@dataclass(frozen=True)
class EndToEndRecipe:
    """How to train end to end. It includes the options, with their defaults filled in.

    `schedule` gives the factor on both learning rates. A recipe that `starts_warm` first fits the
    head on frozen features.
    """

    recipe: str
    epochs: int
    head_lr: float
    encoder_lr: float
    augment: bool
    optimiser: OptimiserFactory
    schedule: Callable[[Progress], float]
    slides_per_step: int = 1
    encoder_stages: int | None = None
    second_pass: str = "sampled"
    precision: str = "float32"
    starts_warm: bool = False
    alternates_classes: bool = False
    noisy_layers: bool = False
    max_gradient_norm: float | None = None


def with_defaults(settings: TrainSettings) -> TrainSettings:
    """Fill in the model's full name, its options, the epochs and the recipe, and check them."""
    model = registry.full_name(settings.model)
    kind = kind_of(settings)
    if settings.maps == "errors" and settings.time_column:
        raise PgcidlError(NO_ERRORS_IN_SURVIVAL)
    if settings.outlines and (settings.end_to_end or kind.is_number):
        raise PgcidlError("--outlines needs classes as labels, and no --end-to-end.")
    if settings.outlines and not registry.MODELS[model].traits.learns_outlines:
        raise PgcidlError(f"{model} cannot learn from --outlines. Use --model pgcidl.")
    options = asdict(registry.model_options(model, settings.model_options or {}, kind.is_number))
    settings = replace(settings, model=model, model_options=options)
    if settings.end_to_end:
        recipe = end_to_end_recipe(settings)
        names = settings.values(FitSettings).keys() - {"end_to_end"}
        return replace(settings, **{name: getattr(recipe, name) for name in names})
    refuse_encoder_options(settings)
    usual = model_class(settings).recipe
    if usual is None:
        if settings.epochs or settings.slides_per_step:
            log.info(f"{model} solves for its weights, so it needs no epochs or steps.")
        return replace(settings, epochs=None, slides_per_step=None)
    return replace(settings, epochs=settings.epochs or usual.epochs)


def model_class(settings: TrainSettings) -> type[SlideModel]:
    return registry.model_class(settings.model, kind_of(settings).is_number)


def refuse_encoder_options(settings: EndToEndSettings) -> None:
    for name, value in settings.values(EndToEndSettings).items():
        if value is not None:
            flag = name.replace("_", "-")
            raise PgcidlError(f"--{flag} is for training the encoder. Add --end-to-end.")


def end_to_end_recipe(settings: TrainSettings, fastest: str = "float32") -> EndToEndRecipe:
    """The model's recipe with the given options. `fastest` is the devices' best precision."""
    kind = model_class(settings)
    if (settings.recipe or kind.traits.end_to_end_recipe) == "warm":
        recipe = EndToEndRecipe(
            "warm",
            epochs=4,
            head_lr=kind.recipe.learning_rate / 20 if kind.recipe else 1e-4,
            encoder_lr=5e-5,
            augment=True,
            optimiser=torch.optim.Adam,
            schedule=_warm_up_then_decay,
            starts_warm=True,
            alternates_classes=not kind_of(settings).is_number,
            max_gradient_norm=5.0,
        )
    elif kind.traits.needs_warm_start:
        raise PgcidlError("This model first learns with the encoder as it is. Use --recipe warm.")
    else:
        recipe = EndToEndRecipe(
            "paper",
            epochs=100,
            head_lr=1e-5,
            encoder_lr=1e-5,
            augment=False,
            optimiser=torch.optim.RMSprop,
            schedule=_step_decay,
            noisy_layers=True,
        )
    precision = fastest if settings.precision in (None, "auto") else settings.precision
    given = settings.values(FitSettings)
    del given["end_to_end"]
    given["precision"] = "bfloat16" if precision == "bfloat16" else "float32"
    return replace(recipe, **{name: value for name, value in given.items() if value is not None})


def _warm_up_then_decay(progress: Progress) -> float:
    """The learning rate's schedule. Without warm-up, Adam's first steps undo the warm start."""
    return min(1, 0.1 + 9 * progress.done) * (1 - progress.done)


def _step_decay(progress: Progress) -> float:
    """The full learning rate for half of the epochs, half of it for a quarter, then a tenth."""
    share = progress.epoch / progress.epochs
    return 1.0 if share < 0.5 else 0.5 if share < 0.75 else 0.1
