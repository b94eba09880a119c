"""What `--encoder` names: a preset, a member of a family, or an encoder that a run trained."""

from pathlib import Path

from pgcidl._errors import PgcidlError
from pgcidl.encoders.hub import WEIGHTS_FILE
from pgcidl.encoders.registry import DEFAULT_ENCODER, PRESETS, find_encoder, local_encoder
from pgcidl.encoders.spec import EncoderSpec
from pgcidl.training.encoder_file import read_encoder_spec
from pgcidl.workflows._arguments import PathLike, as_path

_FILES = ("model/encoder*.safetensors", "encoder*.safetensors")


def choose_encoder(choice: PathLike | None) -> EncoderSpec:
    name = str(choice or DEFAULT_ENCODER)
    if name in PRESETS or not (path := as_path(name)).exists():
        return find_encoder(name)
    if (path / WEIGHTS_FILE).is_file():
        return local_encoder(path)
    return read_encoder_spec(encoder_file(path))


def encoder_file(path: Path) -> Path:
    """`path` is a run, its model folder, or the file itself."""
    if not path.is_dir():
        return path
    files = sorted(file for pattern in _FILES for file in path.glob(pattern))
    if not files:
        raise PgcidlError(
            f"{path} holds no trained encoder. Give --encoder the --out folder of a finished "
            f"`pgcidl train --end-to-end`, or a folder with a downloaded {WEIGHTS_FILE}."
        )
    if len(files) > 1:
        raise PgcidlError(
            f"{path} holds {len(files)} encoders, one for each fold. Give --encoder one of them, "
            f"such as {files[0]}."
        )
    return files[0]
