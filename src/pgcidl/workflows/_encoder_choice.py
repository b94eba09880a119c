"""What `--encoder` names: a preset, a repository, a folder, a module, or a run that trained one."""

from pathlib import Path
from typing import TYPE_CHECKING

from pgcidl._errors import PgcidlError
from pgcidl.encoders.hub import WEIGHTS_FILES
from pgcidl.encoders.own_module import module_spec
from pgcidl.encoders.registry import DEFAULT_ENCODER, PRESETS, find_encoder, local_encoder
from pgcidl.encoders.spec import EncoderSpec, is_users_own
from pgcidl.training.encoder_file import read_encoder_spec
from pgcidl.workflows._arguments import EncoderChoice, Module, as_path

if TYPE_CHECKING:  # it needs PyTorch, which `inspect` must not wait for
    from pgcidl.training.model_folder import ModelFolder

_FILES = ("model/encoder*.safetensors", "encoder*.safetensors")


def choose_encoder(choice: EncoderChoice | None) -> EncoderSpec:
    if isinstance(choice, Module):
        return module_spec(choice)  # type: ignore[arg-type]
    name = str(choice or DEFAULT_ENCODER)
    if name in PRESETS or not (path := as_path(name)).exists():
        return find_encoder(*name_and_folder(name))
    if any((path / file).is_file() for file in WEIGHTS_FILES):
        return local_encoder(path)
    return read_encoder_spec(encoder_file(path))


def frozen_spec(model: "ModelFolder", place: Path | None = None) -> EncoderSpec:
    """The encoder of a frozen run. `place` is another folder with its weights."""
    name, copy = model.card.encoder.name, model.encoder_file(None)
    if not is_users_own(name):
        return find_encoder(name, place)
    if place:
        return choose_encoder(place)
    if copy.exists():
        return read_encoder_spec(copy, model.own_module)
    if model.own_module:
        return model.own_module
    raise PgcidlError(
        f"The model was trained on features of {model.card.encoder}, and does not hold that "
        "encoder. Give --encoder the run that trained it, or its folder or module."
    )


def name_and_folder(choice: str) -> tuple[str, Path | None]:
    """`uni=weights/` is that encoder, from a downloaded copy."""
    name, _, folder = choice.partition("=")
    return name, as_path(folder) if folder else None


def encoder_file(path: Path) -> Path:
    """`path` is a run, its model folder, or the file itself."""
    if not path.is_dir():
        return path
    files = sorted(file for pattern in _FILES for file in path.glob(pattern))
    if not files:
        raise PgcidlError(
            f"{path} holds no trained encoder. Give --encoder the --out folder of a finished "
            f"`pgcidl train --end-to-end`, or a folder with a downloaded {WEIGHTS_FILES[0]}."
        )
    if len(files) > 1:
        raise PgcidlError(
            f"{path} holds {len(files)} encoders, one for each fold. Give --encoder one of them, "
            f"such as {files[0]}."
        )
    return files[0]
