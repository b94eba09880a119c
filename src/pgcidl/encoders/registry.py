"""Finding an encoder by its name or folder."""

from __future__ import annotations

import dataclasses
import re
from pathlib import Path
from typing import TYPE_CHECKING

from pgcidl._errors import PgcidlError
from pgcidl._units import TilePx
from pgcidl.encoders import convnext, presets, swin
from pgcidl.encoders.described import CONFIG_FILE, Description, network_from, repository_spec
from pgcidl.encoders.hub import WEIGHTS_FILES, read_settings
from pgcidl.encoders.spec import LOCAL, MODULE, TUNED, Build, EncoderSpec, Rgb, tiling_at_10x
from pgcidl.encoders.timm_models import timm_spec

if TYPE_CHECKING:
    from pgcidl.encoders.encoder import Encoder

DEFAULT_ENCODER = convnext.CONVNEXT_TINY_MID.name
PRESETS = {spec.name: spec for spec in presets.ALL}
_NOT_FOR_ITS_REPOSITORY = "resnet50-trunc"  # whoever names that repository means the whole network


def find_encoder(name: str, folder: Path | None = None, stored: str = "") -> EncoderSpec:
    """The spec of a preset, `timm:NAME` or `hf:OWNER/NAME`. `folder` stands in for the hub.

    A preset's repository gives that preset. But if features were `stored` under this very name,
    they are older than the preset, and it stays as it was then.
    """
    family, _, member = re.sub(r"^timm:hf[-_]hub:", "hf:", name).partition(":")
    if name in PRESETS:
        spec = PRESETS[name]
    elif family == "timm" and member:
        spec = timm_spec(member)
    elif family == "hf" and member:
        preset = None if name == stored else _preset_of(member)
        spec = preset or repository_spec(f"hf:{member}", member, folder)
    else:
        raise PgcidlError(
            f"There is no encoder named {name!r}, and no such path. Choose from: "
            f"{', '.join(PRESETS)}, timm:NAME, hf:OWNER/NAME, or a folder with a model or a run."
        )
    return dataclasses.replace(
        spec, pretrained=lambda tile_px, given: spec.pretrained(tile_px, given or folder)
    )


def _preset_of(repository: str) -> EncoderSpec | None:
    for spec in PRESETS.values():
        if spec.repository.lower() == repository.lower() and spec.name != _NOT_FOR_ITS_REPOSITORY:
            return spec
    return None


def holds_weights(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (*WEIGHTS_FILES, *presets.BY_FILE))


def local_encoder(folder: Path, stored: str = "") -> EncoderSpec:
    """The spec of a downloaded repository's encoder, which is a preset if it can be told as one.

    It is not, if features were `stored` under the name of a folder's own encoder.
    """
    config = read_settings("", folder, CONFIG_FILE)
    if not stored.startswith(LOCAL) and (preset := _preset_in(folder, config)):
        return find_encoder(preset, folder)
    kind = config.get("architecture") or config.get("model_type")
    return repository_spec(f"{LOCAL}{kind}", "", folder)


def _preset_in(folder: Path, config: Description) -> str | None:
    """The name of the preset that a folder holds, by its files, its own name or its config."""
    for file, name in presets.BY_FILE.items():
        if (folder / file).is_file():
            return name
    path = folder.resolve()
    # The hub's cache has models--OWNER--NAME/snapshots/REVISION.
    named = path.parents[1] if path.parent.name == "snapshots" else path
    for spec in presets.PATHOLOGY:
        if named.name.rpartition("--")[2].lower() == spec.repository.partition("/")[2].lower():
            return spec.name
    if not config or swin.is_tiny(config):
        return swin.SWIN_TINY_MID.name
    return convnext.CONVNEXT_TINY_MID.name if convnext.is_tiny(config) else None


def find_architecture(name: str, description: Description | None) -> Build:
    """The function that builds the untrained network of the encoder with this name."""
    if description:
        return lambda _: network_from(description)
    if name.startswith(MODULE):
        raise PgcidlError(
            f"The encoder {name} is a Python module, whose code is not stored. Call "
            "pgcidl.predict, and give it that module as `encoder`."
        )
    return find_encoder(name.removesuffix(TUNED)).build


def untrained_encoder(
    name: str, description: Description | None, mean: Rgb, std: Rgb, tile_px: TilePx
) -> Encoder:
    """Build an encoder with random weights, to load stored or received ones into."""
    from pgcidl.encoders.encoder import Encoder

    build = find_architecture(name, description)
    spec = EncoderSpec(name, tiling_at_10x(tile_px), mean, std, build, lambda px, _: build(px))
    return Encoder(spec, build(tile_px), tile_px)
