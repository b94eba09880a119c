"""Which encoder and tiling a command's features have, and the file that stores a trained encoder.

This is the one place that resolves them. It does not import PyTorch, so `inspect` starts quickly.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pgcidl._errors import PgcidlError
from pgcidl._options import as_path
from pgcidl._units import TilePx, Tiling
from pgcidl.encoders.hub import WEIGHTS_FILES, Description
from pgcidl.encoders.registry import (
    DEFAULT_ENCODER,
    PRESETS,
    find_architecture,
    find_encoder,
    holds_weights,
    local_encoder,
    module_spec,
)
from pgcidl.encoders.spec import TUNED, EncoderIdentity, EncoderSpec, Rgb, is_users_own
from pgcidl.features.file import FeatureHeader
from pgcidl.formats import ENCODER, read_tensor_record, write_tensors
from pgcidl.settings import EncoderChoice, Module, TileSettings

if TYPE_CHECKING:
    from torch import nn

    from pgcidl.compute.runtime import Runtime
    from pgcidl.encoders.encoder import Encoder
    from pgcidl.features.extractor import Extractor

_ENCODER_FILES = ("model/encoder*.safetensors", "encoder*.safetensors")


@dataclass(frozen=True)
class FeatureSpace:
    """An encoder and a tiling. `extractor` has the loaded weights, where they are needed."""

    identity: EncoderIdentity
    tiling: Tiling
    extractor: Extractor | None = field(default=None, compare=False)

    def __str__(self) -> str:
        tiles = "" if self.identity.is_other_tools else f" on tiles of {self.tiling}"
        return f"{self.identity}{tiles}"

    @property
    def announced(self) -> str:
        return f"Using {self}" if self.identity.is_embedding else f"Features of {self}"

    @property
    def kind(self) -> str:
        return "one embedding for a slide" if self.identity.is_embedding else "tile features"

    @property
    def own_module(self) -> EncoderSpec | None:
        """The encoder, if it is a user's Python module."""
        spec = self.extractor.encoder.spec if self.extractor else None
        return spec if spec and spec.is_module else None

    @classmethod
    def load(
        cls, spec: EncoderSpec, tiling: Tiling, runtime: Runtime, always_cells: bool = False
    ) -> FeatureSpace:
        from pgcidl.encoders.encoder import load_pretrained
        from pgcidl.features.extractor import Extractor

        extractor = Extractor(load_pretrained(spec, tiling.tile_px), runtime, always_cells)
        return cls(extractor.identity, tiling, extractor)

    @classmethod
    def commonest(cls, headers: Iterable[FeatureHeader]) -> FeatureSpace | None:
        """The space that most of these feature files have."""
        counts = Counter(cls(header.encoder, header.tiling) for header in headers)
        return max(counts, key=counts.__getitem__, default=None)

    def confirmed(
        self, choice: EncoderChoice | None, settings: TileSettings, runtime: Runtime
    ) -> FeatureSpace:
        """Refuse options that contradict the feature files. A user's own encoder is loaded."""
        space = self
        spec = None if choice in (None, "") else choose_encoder(choice, self.identity.name)
        matches = spec is None or spec.name == self.identity.name
        if spec and matches and is_users_own(spec.name):
            space = self.load(spec, self.tiling, runtime)
            matches = space == self
        if not matches or choose_tiling(self.tiling, settings) != self.tiling:
            raise PgcidlError(
                f"The files hold features of {self}. Leave out --encoder, --tile-um, --tile-px, "
                "--fine, --stain, --icc and the --keep options, or give the slides alone."
            )
        return space


def choose_encoder(choice: EncoderChoice | None, stored: str = "") -> EncoderSpec:
    """Find what `--encoder` names: a preset, a repository, a folder, a module or a run.

    `stored` is the name in a model or feature file that the encoder must match.
    """
    if isinstance(choice, Module):
        return module_spec(choice)  # type: ignore[arg-type]
    text = str(choice or DEFAULT_ENCODER)
    path = as_path(text)
    if text in PRESETS or not path.exists():
        name, _, folder = text.partition("=")  # uni=weights/ is that encoder, from a local copy
        return find_encoder(name, as_path(folder) if folder else None, stored)
    if holds_weights(path):
        return local_encoder(path, stored)
    return read_encoder_spec(find_encoder_file(path))


def choose_tiling(default: Tiling, settings: TileSettings) -> Tiling:
    """The encoder's tiling, with the options that were given. They have its fields' names."""
    given = {option.name: getattr(settings, option.name, None) for option in fields(Tiling)}
    return replace(default, **{name: value for name, value in given.items() if value})


@dataclass(frozen=True)
class StoredEncoder:
    """A stored model's encoder: the space that it learnt from, and where the weights are.

    `trained` has each fold's file if it was trained end to end. `copy` is the file in which a
    frozen run keeps an encoder that nobody could download. `place` is a folder that the user gave.
    """

    space: FeatureSpace
    trained: tuple[Path, ...]
    copy: Path
    own_module: EncoderSpec | None = None
    place: Path | None = None

    def given(self, choice: EncoderChoice | None) -> StoredEncoder:
        """Take the `encoder` of `predict`, which can only supply the same weights or module."""
        name = self.space.identity.name
        if choice in (None, name):
            return self
        if isinstance(choice, Module):
            spec = choose_encoder(choice)
            if spec.name != name.removesuffix(TUNED):
                raise PgcidlError(
                    f"The model was trained on {name}, not on {spec.name}. Give that module, or "
                    "leave `encoder` out."
                )
            return replace(self, own_module=spec)
        place = as_path(str(choice).removeprefix(f"{name}="))
        if not place.exists():
            raise PgcidlError(
                f"The model was trained on {name}, and {choice} is not a folder. For predict, "
                "--encoder can only name a folder that holds those same weights."
            )
        return replace(self, place=place)

    def spec(self, fold_index: int) -> EncoderSpec:
        """The encoder whose features this fold's head takes."""
        identity = self.space.identity
        if self.trained:
            return read_encoder_spec(self.trained[fold_index], self.own_module)
        if not is_users_own(identity.name):
            return find_encoder(identity.name, self.place, stored=identity.name)
        if self.place:
            return choose_encoder(self.place, identity.name)
        if self.copy.exists():
            return read_encoder_spec(self.copy, self.own_module)
        if self.own_module:
            return self.own_module
        raise PgcidlError(
            f"The model was trained on features of {identity}, and does not hold that encoder. "
            "Give --encoder the run that trained it, or its folder or module."
        )

    def space_for(
        self, are_features: bool, runtime: Runtime, always_cells: bool = False
    ) -> FeatureSpace:
        """The space for new inputs, with a frozen encoder loaded if they are slides."""
        identity = self.space.identity
        if identity.is_other_tools and not are_features:
            raise PgcidlError(
                f"The model was trained on another tool's features, of {identity}. Give feature "
                "files that were made in the same way."
            )
        if self.trained and are_features:
            raise PgcidlError(
                "This model has its own trained encoder, which needs pixels. Give the slides, not "
                "feature files."
            )
        if are_features:
            return self.space
        spec = self.spec(0)  # also end to end, to find a damaged file or a missing module early
        if self.trained:
            content_of = runtime.cache.content_hash
            given = self.place and content_of(find_encoder_file(self.place))
            if given and given not in map(content_of, self.trained):
                raise PgcidlError("This model has its own trained encoder. Leave out --encoder.")
            return self.space
        space = FeatureSpace.load(spec, self.space.tiling, runtime, always_cells)
        if space != self.space:
            raise PgcidlError(
                f"The model was trained on {identity}, but {space.identity} was found. "
                "Give --encoder a folder with the original weights."
            )
        return space


@dataclass(frozen=True)
class _EncoderRecord:
    """The header of a trained encoder's file: how to build it, and which slides it has seen."""

    name: str
    tiling: Tiling
    mean: Rgb
    std: Rgb
    trained_on: list[str]
    description: Description | None = None


def write_encoder(path: Path, encoder: Encoder, tiling: Tiling) -> None:
    spec = encoder.spec
    trained_on = sorted(spec.trained_on)
    record = _EncoderRecord(spec.name, tiling, spec.mean, spec.std, trained_on, encoder.description)
    write_tensors(path, encoder.network.state_dict(), record, ENCODER)


def read_encoder_spec(path: Path, own_module: EncoderSpec | None = None) -> EncoderSpec:
    """The encoder in a file, with the tiling that it was trained on as its default."""
    record = read_tensor_record(path, _EncoderRecord, ENCODER, "an encoder")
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
    files = sorted(file for pattern in _ENCODER_FILES for file in path.glob(pattern))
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
