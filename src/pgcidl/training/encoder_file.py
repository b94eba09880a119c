"""A trained encoder as one file, which says how to build it and which slides it has seen."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pgcidl._units import TilePx, Tiling
from pgcidl.encoders.described import Description
from pgcidl.encoders.registry import find_architecture
from pgcidl.encoders.spec import EncoderSpec, Rgb
from pgcidl.training.tensor_file import read_tensor_record, write_tensors

if TYPE_CHECKING:
    from torch import nn

    from pgcidl.encoders.encoder import Encoder

FORMAT = 1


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
    write_tensors(path, encoder.network.state_dict(), record, FORMAT)


def read_encoder_spec(path: Path, own_module: EncoderSpec | None = None) -> EncoderSpec:
    """Its pretrained weights are the file's, and its default tiling is that of its training."""
    record = read_tensor_record(path, _Record, FORMAT, "an encoder")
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
