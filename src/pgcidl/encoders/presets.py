"""The encoders that have a short name. Pathology models get their usual tiles at 20×."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pgcidl._units import Microns, TilePx, Tiling
from pgcidl.encoders import convnext, swin
from pgcidl.encoders.described import Description, network_from, read_description
from pgcidl.encoders.hub import read_weights
from pgcidl.encoders.spec import IMAGENET, EncoderSpec, Rgb

if TYPE_CHECKING:
    from torch import nn

_CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_H_OPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
_NON_COMMERCIAL, _NO_DERIVATIVES, _APACHE = "non-commercial", "CC BY-NC-ND 4.0", "Apache-2.0"
_RESEARCH = f"{_APACHE}, for research only"


def _preset(
    name: str,
    repository: str,
    licence: str,
    tile_um: float,
    description: Description | None = None,
    tile_px: int = 224,
    colours: tuple[Rgb, Rgb] = IMAGENET,
) -> EncoderSpec:
    """The spec of a preset. Without a `description`, the repository's config.json is read."""

    def described(folder: Path | None) -> Description:
        return description or read_description(repository, folder)

    def pretrained(_: TilePx, folder: Path | None) -> nn.Module:
        return network_from(described(folder), read_weights(repository, folder))

    return EncoderSpec(
        name,
        Tiling(Microns(tile_um), TilePx(tile_px)),
        *colours,
        build=lambda _: network_from(described(None)),
        pretrained=pretrained,
        repository=repository,
        licence=licence,
    )


def _vit(architecture: str, **settings: Any) -> Description:
    common = {"img_size": 224, "dynamic_img_size": True, "init_values": 1e-5}
    return {"architecture": architecture, "model_args": common | settings}


_UNI = _vit("vit_large_patch16_224")
_UNI2 = {"swiglu": True} | _vit(
    "vit_giant_patch14_224",
    embed_dim=1536,
    depth=24,
    num_heads=24,
    mlp_ratio=5.33334,
    no_embed_class=True,
    reg_tokens=8,
)
_VIRCHOW2 = {"swiglu": True, "with_mean": True} | _vit(
    "vit_huge_patch14_224", mlp_ratio=5.3375, reg_tokens=4, global_pool=""
)
_OPTIMUS = _vit("vit_giant_patch14_reg4_dinov2")
_CONCH = {"conch": True} | _vit("vit_base_patch16_224", img_size=448, init_values=None)
_GIGAPATH = {"crop": 224 / 256} | _vit("vit_giant_patch14_dinov2", patch_size=16)

ALL = (
    convnext.CONVNEXT_TINY_MID,
    swin.SWIN_TINY,
    swin.SWIN_TINY_MID,
    swin.SWIN_TINY_SHORT,
    swin.SWIN_TINY_22K,
    _preset("resnet18", "timm/resnet18.a1_in1k", _APACHE, 128.0, {"architecture": "resnet18"}),
    _preset("resnet50", "timm/resnet50.a1_in1k", _APACHE, 128.0, {"architecture": "resnet50"}),
    _preset("dinov2-small", "facebook/dinov2-small", _APACHE, 112.0),
    _preset("plip", "vinid/plip", _NON_COMMERCIAL, 112.0, colours=_CLIP),
    _preset("phikon-v2", "owkin/phikon-v2", _NON_COMMERCIAL, 112.0),
    _preset("uni", "MahmoodLab/UNI", _NO_DERIVATIVES, 128.0, _UNI),
    _preset("uni2-h", "MahmoodLab/UNI2-h", _NO_DERIVATIVES, 128.0, _UNI2),
    _preset("virchow2", "paige-ai/Virchow2", _NO_DERIVATIVES, 112.0, _VIRCHOW2),
    _preset("h-optimus-0", "bioptimus/H-optimus-0", _APACHE, 112.0, _OPTIMUS, colours=_H_OPTIMUS),
    _preset(
        "h-optimus-1", "bioptimus/H-optimus-1", _NO_DERIVATIVES, 112.0, _OPTIMUS, colours=_H_OPTIMUS
    ),
    _preset("conch", "MahmoodLab/CONCH", _NO_DERIVATIVES, 256.0, _CONCH, 448, _CLIP),
    _preset("prov-gigapath", "prov-gigapath/prov-gigapath", _RESEARCH, 128.0, _GIGAPATH, 256),
)
