"""The encoders that have a short name. Pathology models get their usual tiles at 20×."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pgcidl._units import Microns, TilePx, Tiling
from pgcidl.encoders import hub
from pgcidl.encoders.hierarchical import convnext, ctranspath, cut_swin, swin
from pgcidl.encoders.hub import Description, network_from, read_description, read_weights
from pgcidl.encoders.spec import IMAGENET, EncoderSpec, Rgb

_Network = Callable[[TilePx, Any], Any]  # for a tile size, with a repository's weights or None

_CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_H_OPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
_HIBOU = (0.7068, 0.5755, 0.722), (0.195, 0.2316, 0.1816)
_HALVES = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
_CONCH_1_5_FILE = "pytorch_model_vision.bin"
_SWIN = "microsoft/swin-tiny-patch4-window7-224"
_SWIN_22K = "timm/swin_tiny_patch4_window7_224.ms_in22k"
# CTransPath's authors publish this file outside any hub. The repository is a third party's.
_CTRANSPATH_FILE = "ctranspath.pth"
_CTRANSPATH_FILES = (*hub.WEIGHTS_FILES, _CTRANSPATH_FILE)
_CTRANSPATH = "1aurent/swin_tiny_patch4_window7_224.CTransPath"
_NON_COMMERCIAL = "non-commercial"
_NO_DERIVATIVES = "CC BY-NC-ND 4.0"
_APACHE = "Apache-2.0"
_RESEARCH = f"{_APACHE}, for research only"


def _preset(
    name: str,
    repository: str,
    licence: str,
    tile_um: float,
    network: _Network | Description | None = None,
    tile_px: int = 224,
    colours: tuple[Rgb, Rgb] = IMAGENET,
    files: Sequence[str] = hub.WEIGHTS_FILES,
) -> EncoderSpec:
    """The spec of a preset. A description without an architecture adds to the config.json."""

    def network_in(folder: Path | None) -> _Network:
        if callable(network):
            return network
        description = network or {}
        if not description.keys() & {"architecture", "model_type"}:
            description = read_description(repository, folder) | description
        return lambda _, weights: network_from(description, weights)

    return EncoderSpec(
        name,
        Tiling(Microns(tile_um), TilePx(tile_px)),
        *colours,
        build=lambda px: network_in(None)(px, None),
        pretrained=lambda px, path: network_in(path)(px, read_weights(repository, path, files)),
        repository=repository,
        licence=licence,
    )


def _vit(architecture: str, **settings: Any) -> Description:
    common = {"img_size": 224, "dynamic_img_size": True, "init_values": 1e-5}
    return {"architecture": architecture, "model_args": common | settings}


def _hibou(width: int, depth: int) -> Description:
    """DINOv2 with registers as `transformers` has it, in place of the repository's own code."""
    return {
        "model_type": "dinov2_with_registers",
        "hidden_size": width,
        "num_hidden_layers": depth,
        "num_attention_heads": width // 64,
        "image_size": 224,
        "patch_size": 14,
        "num_register_tokens": 4,
        "use_swiglu_ffn": True,
    }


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
_VIRCHOW = {"swiglu": True, "with_mean": True} | _vit("vit_huge_patch14_224", mlp_ratio=5.3375)
_VIRCHOW2 = {"swiglu": True, "with_mean": True} | _vit(
    "vit_huge_patch14_224", mlp_ratio=5.3375, reg_tokens=4, global_pool=""
)
_OPTIMUS = _vit("vit_giant_patch14_reg4_dinov2")
_CONCH = {"conch": True} | _vit("vit_base_patch16_224", img_size=448, init_values=None)
_CONCH_1_5 = {"conch": "1.5"} | _vit("vit_large_patch16_224", img_size=448)
_HIBOU_B = _hibou(768, 12)
_HIBOU_L = _hibou(1024, 24)
_THREE_STAGES = {"architecture": "resnet50", "without": "layer4"}
_GIGAPATH = {"crop": 224 / 256} | _vit("vit_giant_patch14_dinov2", patch_size=16)

_GENERAL = (
    _preset("convnext-tiny-mid", "timm/convnext_tiny.fb_in22k", _APACHE, 96.0, convnext, 96),
    _preset("swin-tiny", _SWIN, _APACHE, 96.0, swin, 96),
    _preset("swin-tiny-mid", _SWIN, _APACHE, 96.0, partial(cut_swin, 6), 96),
    _preset("swin-tiny-short", _SWIN, _APACHE, 96.0, partial(cut_swin, 2), 96),
    # The PG-CIDL paper scales pixels to [−1, 1].
    _preset("swin-tiny-22k", _SWIN_22K, "MIT", 96.0, swin, 96, _HALVES),
    _preset("resnet18", "timm/resnet18.a1_in1k", _APACHE, 128.0, {"architecture": "resnet18"}),
    _preset("resnet50", "timm/resnet50.a1_in1k", _APACHE, 128.0, {"architecture": "resnet50"}),
    _preset("resnet50-trunc", "timm/resnet50.tv_in1k", "BSD-3-Clause", 128.0, _THREE_STAGES),
    _preset("dinov2-small", "facebook/dinov2-small", _APACHE, 112.0),
)
PATHOLOGY = (
    _preset("ctranspath", _CTRANSPATH, "GPL-3.0", 256.0, ctranspath, files=_CTRANSPATH_FILES),
    _preset("plip", "vinid/plip", _NON_COMMERCIAL, 112.0, colours=_CLIP),
    _preset("phikon", "owkin/phikon", _NON_COMMERCIAL, 112.0),
    _preset("phikon-v2", "owkin/phikon-v2", _NON_COMMERCIAL, 112.0),
    _preset("uni", "MahmoodLab/UNI", _NO_DERIVATIVES, 128.0, _UNI),
    _preset("uni2-h", "MahmoodLab/UNI2-h", _NO_DERIVATIVES, 128.0, _UNI2),
    _preset("virchow", "paige-ai/Virchow", _APACHE, 112.0, _VIRCHOW),
    _preset("virchow2", "paige-ai/Virchow2", _NO_DERIVATIVES, 112.0, _VIRCHOW2),
    _preset("h-optimus-0", "bioptimus/H-optimus-0", _APACHE, 112.0, _OPTIMUS, colours=_H_OPTIMUS),
    _preset(
        "h-optimus-1", "bioptimus/H-optimus-1", _NO_DERIVATIVES, 112.0, _OPTIMUS, colours=_H_OPTIMUS
    ),
    _preset("h0-mini", "bioptimus/H0-mini", _NO_DERIVATIVES, 112.0, colours=_H_OPTIMUS),
    _preset("conch", "MahmoodLab/CONCH", _NO_DERIVATIVES, 256.0, _CONCH, 448, _CLIP),
    _preset(
        "conch-1.5",
        "MahmoodLab/conchv1_5",
        _NO_DERIVATIVES,
        256.0,
        _CONCH_1_5,
        448,
        files=[_CONCH_1_5_FILE],
    ),
    _preset("prov-gigapath", "prov-gigapath/prov-gigapath", _RESEARCH, 128.0, _GIGAPATH, 256),
    _preset("midnight", "kaiko-ai/midnight", "MIT", 112.0, {"with_mean": True}, colours=_HALVES),
    _preset("hibou-b", "histai/hibou-b", _APACHE, 112.0, _HIBOU_B, colours=_HIBOU),
    _preset("hibou-l", "histai/hibou-L", _APACHE, 112.0, _HIBOU_L, colours=_HIBOU),
)
ALL = _GENERAL + PATHOLOGY
# A file of one of these names tells which preset a folder holds.
BY_FILE = {_CONCH_1_5_FILE: "conch-1.5", _CTRANSPATH_FILE: "ctranspath"}
