"""A trained encoder as one file, which says how to build it and which slides it has seen."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pgcidl._errors import PgcidlError
from pgcidl._tensor_file import read_tensor_record, write_tensors
from pgcidl._units import TilePx, Tiling
from pgcidl.encoders.described import Description
from pgcidl.encoders.hub import WEIGHTS_FILES
from pgcidl.encoders.registry import find_architecture
from pgcidl.encoders.spec import EncoderSpec, Rgb
from pgcidl.formats import ENCODER

if TYPE_CHECKING:
    from torch import nn

    from pgcidl.encoders.encoder import Encoder

_FILES = ("model/encoder*.safetensors", "encoder*.safetensors")


@dataclass(frozen=True)
class _Record:
    name: str
    tiling: Tiling
    mean: Rgb
    std: Rgb
    trained_on: list[str]
    description: Description | None = None


def write_encoder(path: Path, encoder: Encoder, tiling: Tiling) -> None:
    spec, trained_on = encoder.spec, sorted(encoder.spec.trained_on)
    record = _Record(spec.name, tiling, spec.mean, spec.std, trained_on, encoder.description)
    write_tensors(path, encoder.network.state_dict(), record, ENCODER)


def read_encoder_spec(path: Path, own_module: EncoderSpec | None = None) -> EncoderSpec:
    """The encoder in a file, with the tiling that it was trained on as its default."""
    record = read_tensor_record(path, _Record, ENCODER, "an encoder")
    build = own_module.build if own_module else find_architecture(record.name, record.description)

    def pretrained(tile_px: TilePx, folder: Path | None) -> nn.Module:
        from safetensors.torch import load_file

        network = build(tile_px)
        network.load_state_dict(load_file(path))
        return network

    trained_on = frozenset(record.trained_on)
    return EncoderSpec(
        record.name, record.tiling, record.mean, record.std, build, pretrained, trained_on
    )


def find_encoder_file(path: Path) -> Path:
    """The one encoder file of a run or of its model folder. `path` may be the file itself."""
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
