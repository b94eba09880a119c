"""What `--models` names: models, their variants, and groups of them."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pgcidl._console import log
from pgcidl._errors import PgcidlError
from pgcidl._names import safe_name
from pgcidl._options import as_path
from pgcidl.models import registry
from pgcidl.models.own import PREFIX, OwnModel
from pgcidl.settings import (
    CompareSettings,
    EndToEndSettings,
    ModelChoice,
    StudySettings,
    TrainSettings,
)
from pgcidl.targets.registry import kind_of
from pgcidl.training.recipes import refuse_encoder_options, with_defaults

_EVERY = ["pgcidl", *(name for name in registry.MODELS if name != registry.ALIASES["pgcidl"])]
_PAPER = "pgcidl-paper"
_END_TO_END = ("abmil", "transmil", "dgr-mil", "acmil-mha", "ilra-mil", "rrt-mil", "mfc-mil")
GROUPS = {
    "all": _EVERY,
    "baselines": [name for name in _EVERY if not name.startswith(("pgcidl", "mean", "max"))],
    "end-to-end-baselines": [f"{name}:end-to-end" for name in _END_TO_END],
    "ablation-steps": [_PAPER, f"{_PAPER}:grouping=euclidean", f"{_PAPER}:weighting=fixed", "mean"],
    "ablation-effects": [
        _PAPER,
        *(f"{_PAPER}:effect={name}" for name in ("cosine", "hellinger", "jensen-shannon")),
    ],
}
_MODES = {"end-to-end": True, "frozen": False}
_COMMA_BETWEEN_MODELS = re.compile(r",(?!\s*[\d.])")  # one before a number is inside an option


@dataclass(frozen=True)
class ModelSpec:
    """One model to train. `name` is as the user wrote it, and `label` is for tables and figures.

    `encoder` is the name of its encoder; until `on_encoders`, it is empty unless the user gave one.
    """

    name: str
    label: str
    encoder: str
    settings: TrainSettings

    @property
    def out(self) -> Path:
        return as_path(self.settings.out)

    @property
    def is_end_to_end(self) -> bool:
        return self.settings.fit.end_to_end

    def changed(self, **options: object) -> "ModelSpec":
        return replace(self, settings=self.settings.changed(**options))


def parse_specs(settings: CompareSettings) -> list[ModelSpec]:
    """Read `--models`, whose entries are `MODEL[:KEY=VALUE|:end-to-end|:frozen]...[@ENCODER]`."""
    specs: list[ModelSpec] = []
    for key, choice in _entries(settings.models):
        if callable(choice):
            name = key or _free_name(OwnModel.of(choice).removeprefix(PREFIX), specs)
            specs.append(_spec(name, OwnModel.of(choice, name), [], "", settings))
            continue
        texts = filter(None, map(str.strip, _COMMA_BETWEEN_MODELS.split(choice)))
        for (model, *parts), encoder in _expanded(texts, kind_of(settings).is_number):
            specs.append(_spec(key or ":".join([model, *parts]), model, parts, encoder, settings))
    _refuse_namesakes(specs)
    if not specs:
        raise PgcidlError("--models is empty. Name models, such as pgcidl,abmil, or give all.")
    if not any(spec.is_end_to_end for spec in specs):
        refuse_encoder_options(settings.tuning)
        return specs
    # Beside models that train end to end, --slides-per-step is for those alone.
    return [spec if spec.is_end_to_end else spec.changed(slides_per_step=None) for spec in specs]


def _entries(models: Any) -> list[tuple[str, ModelChoice]]:
    """Each entry with its key in a dict, or with "" if it has none."""
    if isinstance(models, str) or callable(models):
        return [("", models)]
    if isinstance(models, Mapping):
        return list(models.items())
    return [entry for item in models for entry in _entries(item)]


def _free_name(name: str, specs: Sequence[ModelSpec]) -> str:
    """A module's name, with a number if an earlier model has it."""
    taken = {spec.name.casefold() for spec in specs}
    names = [name, *(f"{name}-{number}" for number in range(2, len(specs) + 2))]
    return next(free for free in names if free.casefold() not in taken)


def _refuse_namesakes(specs: Sequence[ModelSpec]) -> None:
    first: dict[tuple[str, str], ModelSpec] = {}
    for spec in specs:
        earlier = first.setdefault((spec.name, spec.encoder), spec)
        if earlier is not spec and (earlier != spec or callable(spec.settings.model)):
            raise PgcidlError(f"Two models are named {spec.name}. Give each a name, in a dict.")


def _spec(
    name: str, model: str, parts: list[str], encoder: str, shared: CompareSettings
) -> ModelSpec:
    values = {option: shared.options()[option] for option in StudySettings.declarations()}
    options = {}
    for part in parts:
        key, equals, value = part.partition("=")
        if key == "epochs" and equals:
            values["epochs"] = _count(value, name)
        elif equals:
            options[key] = value
        elif part in _MODES:
            values["end_to_end"] = _MODES[part]
        else:
            raise PgcidlError(
                f"In --models, {part!r} after {model} must be KEY=VALUE, end-to-end or frozen."
            )
    if not values["end_to_end"]:
        values |= EndToEndSettings().options()
    values |= {"out": _folder(shared, name), "model": model, "model_options": options}
    return ModelSpec(name, name, encoder, with_defaults(TrainSettings.of(**values)))


def on_encoders(
    specs: Sequence[ModelSpec], encoders: Collection[str], shared: CompareSettings
) -> list[ModelSpec]:
    """Give each model a run on each of its encoders. A repeat of an earlier run is left out."""
    planned: list[ModelSpec] = []
    for spec in specs:
        if spec.encoder and spec.encoder not in encoders:
            raise PgcidlError(
                f"{spec.name}@{spec.encoder} needs that encoder in --encoder, which has: "
                f"{', '.join(encoders)}."
            )
        for encoder in [spec.encoder] if spec.encoder else encoders:
            label = f"{spec.name}@{encoder}" if len(encoders) > 1 else spec.name
            settings = spec.settings.changed(out=_folder(shared, label), folds=shared.fold_count)
            earlier = (other.settings for other in planned if other.encoder == encoder)
            if all(replace(other, out=settings.out) != settings for other in earlier):
                planned.append(ModelSpec(spec.name, label, encoder, settings))
    return planned


def _folder(settings: CompareSettings, label: str) -> Path:
    return as_path(settings.out) / safe_name(label.replace(":", "+").replace("/", "_"))


def _expanded(texts: Iterator[str], is_number: bool) -> Iterator[tuple[list[str], str]]:
    """Each entry's parts and encoder. For a number, a group has only the models that can serve."""
    for text in texts:
        model, _, encoder = text.partition("@")
        name, *parts = (part.strip() for part in model.split(":"))
        if name not in (*GROUPS, *registry.list_models(), *registry.RETIRED):
            raise PgcidlError(
                f"There is no model named {name!r}. Choose from: "
                f"{', '.join(registry.list_models())}; or the groups {', '.join(GROUPS)}."
            )
        members = [member.split(":") for member in GROUPS.get(name, [name])]
        unable = [m for m in members if is_number and not registry.learns_numbers(m[0])]
        if name in GROUPS and unable:
            names = ", ".join(dict.fromkeys(model for model, *_ in unable))
            log.info(f"Of {name}, these learn only classes, and are left out: {names}.")
            members = [member for member in members if member not in unable]
        yield from (([*member, *parts], encoder.strip()) for member in members)


def _count(text: str, name: str) -> int:
    if not text.isdecimal() or not int(text):
        raise PgcidlError(f"The epochs of {name} must be a whole number from 1.")
    return int(text)
