"""What `--models` names: models, their variants, and groups of them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pgcidl._errors import PgcidlError
from pgcidl.models import registry
from pgcidl.workflows._training import ModelChoice

_EVERY = ["pgcidl", *(name for name in registry.MODELS if name != registry.ALIASES["pgcidl"])]
_PAPER = "pgcidl-paper"
_TRAINED_END_TO_END = (
    "abmil",
    "transmil",
    "dgr-mil",
    "acmil-mha",
    "ilra-mil",
    "rrt-mil",
    "mfc-mil",
)
GROUPS = {
    "all": _EVERY,
    "baselines": [name for name in _EVERY if name not in ("pgcidl", _PAPER, "mean", "max")],
    "end-to-end-baselines": [f"{name}:end-to-end" for name in _TRAINED_END_TO_END],
    "ablation-steps": [_PAPER, f"{_PAPER}:grouping=euclidean", f"{_PAPER}:weighting=fixed", "mean"],
    "ablation-effects": [
        _PAPER,
        *(f"{_PAPER}:effect={name}" for name in ("cosine", "hellinger", "jensen-shannon")),
    ],
}
_MODES = {"end-to-end": True, "frozen": False}
_COMMA_BETWEEN_MODELS = re.compile(r",(?!\s*[\d.])")  # one before a number is inside an option


@dataclass(frozen=True)
class Entry:
    """`name` is as the user wrote it, without the `encoder` that it may be tied to."""

    name: str
    choice: ModelChoice
    encoder: str


def parse_entries(
    models: str | Sequence[str], end_to_end: bool, epochs: int | None, arguments: Mapping[str, Any]
) -> list[Entry]:
    """Each text is `MODEL[:KEY=VALUE|:end-to-end|:frozen]...[@ENCODER]`."""
    texts = _COMMA_BETWEEN_MODELS.split(models if isinstance(models, str) else ",".join(models))
    entries = []
    for (model, *parts), encoder in _expanded(text.strip() for text in texts if text.strip()):
        name, tuned, options = ":".join([model, *parts]), end_to_end, {}
        for part in parts:
            key, equals, value = part.partition("=")
            if equals:
                options[key] = value
            elif part in _MODES:
                tuned = _MODES[part]
            else:
                raise PgcidlError(
                    f"In --models, {part!r} after {model} must be KEY=VALUE, end-to-end or frozen."
                )
        own_epochs = _count(options.pop("epochs"), name) if "epochs" in options else epochs
        choice = ModelChoice.of(model, options, tuned, own_epochs, arguments if tuned else {})
        entries.append(Entry(name, choice, encoder))
    if not entries:
        raise PgcidlError("--models is empty. Name models, such as pgcidl,abmil, or give all.")
    if not any(entry.choice.tuning for entry in entries):  # refuses the options that need it
        ModelChoice.of(entries[0].choice.model, {}, False, None, arguments)
    return entries


def _expanded(texts: Iterator[str]) -> Iterator[tuple[list[str], str]]:
    for text in texts:
        model, _, encoder = text.partition("@")
        name, *parts = (part.strip() for part in model.split(":"))
        if name not in GROUPS and name not in registry.list_models():
            raise PgcidlError(
                f"There is no model named {name!r}. Choose from: "
                f"{', '.join(registry.list_models())}; or the groups {', '.join(GROUPS)}."
            )
        for member in GROUPS.get(name, [name]):
            yield [*member.split(":"), *parts], encoder.strip()


def _count(text: str, name: str) -> int:
    if not text.isdecimal() or not int(text):
        raise PgcidlError(f"The epochs of {name} must be a whole number from 1.")
    return int(text)
