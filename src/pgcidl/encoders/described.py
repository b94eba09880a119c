"""Encoders whose architecture comes from a description, such as a repository's config.json."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pgcidl._errors import PgcidlError
from pgcidl.encoders.hub import read_card, read_settings, read_weights
from pgcidl.encoders.scale import guessed_tiling
from pgcidl.encoders.spec import EncoderSpec, Rgb

if TYPE_CHECKING:
    from torch import Tensor, nn

CONFIG_FILE = "config.json"
Description = dict[str, Any]


def network_from(
    description: Description, weights: Mapping[str, Tensor] | None = None
) -> nn.Module:
    """Build a timm or transformers network. Its `description` is stored with trained weights."""
    if description.get("conch"):
        from pgcidl.encoders.conch import ConchNetwork

        return ConchNetwork(description, weights)
    if "architecture" in description:
        from pgcidl.encoders.timm_networks import TimmNetwork

        return TimmNetwork(description, weights)
    from pgcidl.encoders.transformers_network import TransformersNetwork

    return TransformersNetwork(description, weights)


def read_description(repository: str, folder: Path | None) -> Description:
    """Read a repository's config.json, which must be that of timm or transformers."""
    config = read_settings(repository, folder, CONFIG_FILE)
    if not config.keys() & {"architecture", "model_type"}:
        raise PgcidlError(
            f"{folder or repository} has no {CONFIG_FILE} of timm or transformers. For a preset's "
            "weights give --encoder NAME=FOLDER, or load the model in Python and give it as "
            "`encoder`."
        )
    if "architecture" in config and "global_pool" in config:
        config["model_args"] = {"global_pool": config["global_pool"]} | config.get("model_args", {})
    return {key: value for key, value in config.items() if key != "_name_or_path"}


def repository_spec(name: str, repository: str, home: Path | None) -> EncoderSpec:
    """A repository's spec, with the size and normalisation it states. `home` is a local copy."""
    description = read_description(repository, home)
    try:
        side, mean, std = _input(description, repository, home)
        colours = as_rgb(mean), as_rgb(std)
    except (KeyError, TypeError, ValueError) as error:
        raise PgcidlError(
            f"{home or repository} does not state its input size and pixel normalisation, in "
            "timm's config.json or a preprocessor_config.json. Load the model in Python, and give "
            "it as `encoder`."
        ) from error
    text = f"{repository} {home.resolve().name if home else ''} {read_card(repository, home)}"
    tiling, note = guessed_tiling(name, side, colours[0], text)
    return EncoderSpec(
        name,
        tiling,
        *colours,
        build=lambda _: network_from(description),
        pretrained=lambda _, folder: network_from(
            description, read_weights(repository, folder or home)
        ),
        scale_note=note,
    )


def _input(description: Description, repository: str, folder: Path | None) -> tuple[int, Any, Any]:
    """The side in pixels, and the mean and standard deviation, that a repository states."""
    if "architecture" in description:
        stated = description.get("pretrained_cfg", description)
        return int(stated["input_size"][-1]), stated["mean"], stated["std"]
    stated = read_settings(repository, folder, "preprocessor_config.json")
    size = stated.get("crop_size") if stated.get("do_center_crop", True) else None
    size = size or stated["size"]
    side = int(size.get("height") or size["shortest_edge"] if isinstance(size, dict) else size)
    if not stated.get("do_normalize", True):
        return side, (0, 0, 0), (1, 1, 1)
    return side, stated["image_mean"], stated["image_std"]


def as_rgb(values: Any) -> Rgb:
    red, green, blue = map(float, values)
    return red, green, blue
