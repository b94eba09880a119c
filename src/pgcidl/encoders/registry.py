"""Finding the spec of an encoder: a preset, a model of timm or the hub, a folder or a module."""

from __future__ import annotations

import copy
import dataclasses
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pgcidl._errors import PgcidlError
from pgcidl._units import Microns, TilePx, Tiling
from pgcidl.encoders import hub, presets
from pgcidl.encoders.hub import Description, network_from, read_settings, read_weights
from pgcidl.encoders.spec import LOCAL, MODULE, TUNED, Build, EncoderSpec, Pretrained, Rgb

if TYPE_CHECKING:
    from torch import Tensor, nn

    from pgcidl.encoders.encoder import Encoder

_Input = tuple[TilePx, Rgb, Rgb]  # a network's tile size, and its pixels' mean and deviation

DEFAULT_ENCODER = "convnext-tiny-mid"
PRESETS = {spec.name: spec for spec in presets.ALL}
_NOT_FOR_ITS_REPOSITORY = "resnet50-trunc"  # whoever names that repository means the whole network
_SWIN_TINY = {"embed_dim": 96, "depths": [2, 2, 6, 2], "window_size": 7}  # a config's defaults
_PLAIN_PIXELS = {"input_size": (3, 224, 224), "mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)}
_AT_20X = 0.5  # µm/px
_PATHOLOGY = re.compile(
    r"patholog|histolog|histopath|whole[ -]slide|\bH&E\b|tcga|mahmoodlab|paige-ai|bioptimus|owkin"
    r"|kaiko|histai|lunit|virchow|phikon|hibou|gigapath|optimus|conch",
    re.IGNORECASE,
)
_PINK = 0.6  # the mean red and blue of stained tissue are above it, and those of photographs below


def find_encoder(name: str, folder: Path | None = None, stored: str = "") -> EncoderSpec:
    """The spec of a preset, `timm:NAME` or `hf:OWNER/NAME`. `folder` stands in for the hub.

    A preset's repository gives that preset. But if features were `stored` under this very name,
    they are older than the preset, and it stays as it was then.
    """
    family, _, member = re.sub(r"^timm:hf[-_]hub:", "hf:", name).partition(":")
    if name in PRESETS:
        spec = PRESETS[name]
    elif family == "timm" and member:
        spec = _timm_spec(member)
    elif family == "hf" and member:
        preset = None if name == stored else _preset_of(member)
        spec = preset or _repository_spec(f"hf:{member}", member, folder)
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
    return any((folder / name).is_file() for name in (*hub.WEIGHTS_FILES, *presets.BY_FILE))


def local_encoder(folder: Path, stored: str = "") -> EncoderSpec:
    """The spec of a downloaded repository's encoder, which is a preset if it can be told as one.

    It is not, if features were `stored` under the name of a folder's own encoder.
    """
    config = read_settings("", folder, hub.CONFIG_FILE)
    preset = _preset_in(folder, config)
    if preset and not stored.startswith(LOCAL):
        return find_encoder(preset, folder)
    kind = config.get("architecture") or config.get("model_type")
    return _repository_spec(f"{LOCAL}{kind}", "", folder)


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
    is_swin_tiny = config.get("model_type") == "swin" and all(
        config.get(name, value) == value for name, value in _SWIN_TINY.items()
    )
    if is_swin_tiny or not config:
        return "swin-tiny-mid"
    model = config.get("architecture"), config.get("pretrained_cfg", {}).get("tag")
    return "convnext-tiny-mid" if model == ("convnext_tiny", "fb_in22k") else None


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
    tiling = Tiling(Microns(float(tile_px)), tile_px)
    spec = EncoderSpec(name, tiling, mean, std, build, lambda px, _: build(px))
    return Encoder(spec, build(tile_px), tile_px)


def module_spec(module: nn.Module) -> EncoderSpec:
    """The spec of a user's module. It gets pixels in [0, 1], or as timm's `pretrained_cfg` says."""
    stated: dict[str, Any] = _PLAIN_PIXELS | getattr(module, "pretrained_cfg", {})

    def copied(*_: object) -> nn.Module:
        return copy.deepcopy(module).cpu().float()

    name = MODULE + type(module).__name__
    pixels = stated["input_size"][-1], tuple(stated["mean"]), tuple(stated["std"])
    return _guessed_spec(name, pixels, f"{name} {stated.get('hf_hub_id')}", copied, copied)


def _timm_spec(name: str) -> EncoderSpec:
    """The spec of timm's model `name`, with the input size and normalisation that timm states."""
    import timm

    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError:  # a known architecture with an unknown tag
        config = None
    if config is None or not config.hf_hub_id:
        raise PgcidlError(
            f"timm has no pretrained model named {name!r}. Use a name from "
            "timm.list_pretrained(), such as resnet18.a1_in1k."
        )
    # The tag is spelled out, because timm may change which one a bare name stands for.
    full_name = f"{config.architecture}.{config.tag}" if config.tag else name
    repository = config.hf_hub_id

    def create(tile_px: TilePx, weights: dict[str, Tensor] | None = None) -> nn.Module:
        size = {"img_size": tile_px} if config.fixed_input_size else {}
        source = {"state_dict": weights, "custom_load": False}
        # With its classifier at first, or timm would pass over weights that are missing.
        network: Any = timm.create_model(
            full_name,
            pretrained=weights is not None,
            pretrained_cfg_overlay=source,
            **size,  # type: ignore[arg-type]
        )
        network.reset_classifier(0)
        return network

    def pretrained(tile_px: TilePx, folder: Path | None) -> nn.Module:
        return create(tile_px, read_weights(repository, folder))

    pixels = TilePx(config.input_size[-1]), _as_rgb(config.mean), _as_rgb(config.std)
    return _guessed_spec(f"timm:{full_name}", pixels, repository, create, pretrained)


def _repository_spec(name: str, repository: str, home: Path | None) -> EncoderSpec:
    """A repository's spec, with the size and normalisation it states. `home` is a local copy."""
    description = hub.read_description(repository, home)
    try:
        pixels = _stated_input(description, repository, home)
    except (KeyError, TypeError, ValueError) as error:
        raise PgcidlError(
            f"{home or repository} does not state its input size and pixel normalisation, in "
            "timm's config.json or a preprocessor_config.json. Load the model in Python, and give "
            "it as `encoder`."
        ) from error
    text = f"{repository} {home.resolve().name if home else ''} {hub.read_card(repository, home)}"

    def pretrained(_: TilePx, folder: Path | None) -> nn.Module:
        return network_from(description, read_weights(repository, folder or home))

    return _guessed_spec(name, pixels, text, lambda _: network_from(description), pretrained)


def _stated_input(description: Description, repository: str, folder: Path | None) -> _Input:
    if "architecture" in description:
        stated = description.get("pretrained_cfg", description)
        side = stated["input_size"][-1]
        return TilePx(int(side)), _as_rgb(stated["mean"]), _as_rgb(stated["std"])
    stated = read_settings(repository, folder, "preprocessor_config.json")
    side = stated.get("crop_size") if stated.get("do_center_crop", True) else None
    side = side or stated["size"]
    if isinstance(side, dict):
        side = side.get("height") or side["shortest_edge"]
    if not stated.get("do_normalize", True):
        return TilePx(int(side)), (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)
    return TilePx(int(side)), _as_rgb(stated["image_mean"]), _as_rgb(stated["image_std"])


def _guessed_spec(
    name: str, pixels: _Input, text: str, build: Build, pretrained: Pretrained
) -> EncoderSpec:
    """The spec of an encoder that is no preset, with a scale guessed from its names and card."""
    tile_px, mean, std = pixels
    red, _, blue = mean
    if _PATHOLOGY.search(text) or min(red, blue) > _PINK:
        tile_um = tile_px * _AT_20X
        note = (
            f"{name} states no scale. It seems to be a pathology model, so its tiles are "
            f"{tile_um:g} µm, as at 20×. Set another size with --tile-um."
        )
    else:
        tile_um = float(tile_px)  # 1 µm/px, as in the PG-CIDL paper
        note = (
            f"{name} states no scale, so its tiles are {tile_px} µm, as at 10×. Most pathology "
            f"models expect 20×: for that, give --tile-um {tile_px * _AT_20X:g}."
        )
    tiling = Tiling(Microns(tile_um), tile_px)
    return EncoderSpec(name, tiling, mean, std, build, pretrained, scale_note=note)


def _as_rgb(values: Any) -> Rgb:
    red, green, blue = map(float, values)
    return red, green, blue
