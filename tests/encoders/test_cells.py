"""The networks here have random weights."""

import numpy as np
import pytest
import timm
import torch
import transformers
from torch import nn
from torch.nn import functional
from torchvision.models.resnet import BasicBlock, ResNet

from pgcidl.compute.cell_coder import CellCoder
from pgcidl.compute.pipeline import Replica
from pgcidl.encoders.cells import cell_layout, cell_vectors, cells_a_side
from pgcidl.encoders.encoder import Encoder
from pgcidl.encoders.registry import module_spec, untrained_encoder
from pgcidl.encoders.spec import IMAGENET

TILE_PX = 96
TILES = np.random.default_rng(0).integers(0, 256, (2, TILE_PX, TILE_PX, 3), np.uint8)
TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 16}
TOWER |= {"intermediate_size": 8, "image_size": TILE_PX}


def vit(**settings):
    small = {"img_size": TILE_PX, "depth": 1, "embed_dim": 24, "dynamic_img_size": True}
    return {"architecture": "vit_tiny_patch16_224", "model_args": small | settings}


def described(description, name="local:any"):
    return lambda: untrained_encoder(name, description, *IMAGENET, TILE_PX)


def named(name):
    return described(None, name)


def module(make):
    def build():
        spec = module_spec(make())
        return Encoder(spec, spec.build(TILE_PX), TILE_PX)

    return build


def pooled(*after):
    return nn.Sequential(nn.Conv2d(3, 8, 16, 16), nn.AdaptiveAvgPool2d(1), nn.Flatten(), *after)


SMALL_TOKENS = vit(patch_size=6)
# How to build each kind, its cells a side, and the side in pixels of a place that a token sees.
KINDS = {
    "convnext-tiny-mid": (named("convnext-tiny-mid"), 12, 8),
    "swin-tiny-short": (named("swin-tiny-short"), 12, 8),
    "swin-tiny": (named("swin-tiny"), 6, 32),
    "ctranspath": (named("ctranspath"), 6, None),
    "timm resnet": (named("timm:test_resnet"), 6, None),
    "timm convnext": (named("timm:test_convnext"), 6, 32),
    "timm attention pooling": (named("timm:test_vit3"), 6, 16),
    "class token": (described(vit()), 6, 16),
    "registers": (described(vit(reg_tokens=8, no_embed_class=True)), 6, 16),
    "mean, then a norm": (described(vit(global_pool="avg")), 6, 16),
    "with the mean": (described(vit(reg_tokens=4) | {"with_mean": True}), 6, 16),
    "cropped": (described(vit() | {"crop": 64 / 96}), 6, 16),
    "small tokens": (described(SMALL_TOKENS), 12, None),
    "conch": (described(vit() | {"conch": True}), 6, 16),
    "conch 1.5": (described(vit() | {"conch": "1.5"}), 6, 16),
    "dinov2": (described(TOWER | {"model_type": "dinov2", "with_mean": True}), 6, 16),
    "dinov2, registers": (
        described(TOWER | {"model_type": "dinov2_with_registers", "num_register_tokens": 16}),
        6,
        16,
    ),
    "clip": (described({"model_type": "clip", "vision_config": TOWER, "projection_dim": 6}), 6, 16),
    "transformers resnet": (
        described({"model_type": "resnet", "depths": [1, 1], "hidden_sizes": [16, 16]}),
        12,
        None,
    ),
    "timm module": (module(lambda: timm.create_model("test_vit", img_size=TILE_PX)), 6, 16),
    "torchvision module": (module(lambda: ResNet(BasicBlock, [1, 1, 1, 1])), 6, None),
    "module with a projection": (module(lambda: pooled(nn.Linear(8, 4), nn.Tanh())), 6, 16),
}


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    torch.manual_seed(0)
    build, side, token_px = KINDS[request.param]
    return build(), side, token_px


@torch.no_grad()
def test_the_mean_of_the_cells_is_the_tiles_vector(kind):
    encoder, side, _ = kind
    cells = cell_vectors(encoder, encoder.pixels(TILES))
    assert cells_a_side(encoder) == side
    assert cells.shape == (2, encoder.width, side, side)
    assert cells.std((2, 3)).mean() > 0
    torch.testing.assert_close(cells.mean((2, 3)), encoder.encode([TILES]), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_change_shows_most_in_the_cell_where_it_is(kind):
    encoder, side, token_px = kind
    if token_px is None:  # its tokens overlap
        return
    place = slice(32, 32 + token_px), slice(64, 64 + token_px)
    changed = TILES.copy()
    changed[:, place[0], place[1]] = 0
    before, after = (cell_vectors(encoder, encoder.pixels(tiles)) for tiles in (TILES, changed))
    moved = (after - before).norm(dim=1).mean(0)
    assert np.unravel_index(int(moved.argmax()), moved.shape) == (side // 3, 2 * side // 3)


@torch.no_grad()
def test_the_code_gives_the_cells_products_with_any_rows_and_leaves_the_vectors(kind):
    encoder, side, _ = kind
    layout = cell_layout(encoder)
    replica = Replica(encoder, encoder.device, "float32")
    (found,) = replica.with_cells(TILES[:1], layout)
    np.testing.assert_allclose(found.vectors, replica(TILES[:1]), atol=1e-6)
    coder = CellCoder(layout, 1, encoder.width)
    coder.add(0, found)  # one tile has fewer places than the code has directions
    rows = torch.randn(2, encoder.width)
    planes = coder.code.evidence(found.vectors.numpy(), rows.numpy())

    wanted = torch.einsum("rd,bdyx->bryx", rows, cell_vectors(encoder, encoder.pixels(TILES[:1])))
    if side == 12:
        wanted = functional.interpolate(functional.avg_pool2d(wanted, 2), side)
    if encoder.description == SMALL_TOKENS:  # 16 of them divide into neither cells nor places
        assert np.corrcoef(planes[0, 0].ravel(), wanted[0, 0].ravel())[0, 1] > 0.8
    else:
        np.testing.assert_allclose(planes, wanted, atol=0.05 * float(wanted.std((2, 3)).max()))
    squares = TILES[:1].reshape(1, side, TILE_PX // side, side, TILE_PX // side, 3)
    np.testing.assert_allclose(coder.code.paleness, squares.mean((2, 4)).min(3), atol=0.501)


def test_cells_train_the_encoder_in_bfloat16(kind):
    encoder, *_ = kind
    with torch.autocast("cpu", torch.bfloat16):
        cells = cell_vectors(encoder, encoder.pixels(TILES[:1]))
    assert cells.dtype == torch.float32
    first = next(parameter for parameter in encoder.parameters() if parameter.ndim == 4)
    (gradient,) = torch.autograd.grad((cells * torch.randn_like(cells)).sum(), first)
    assert gradient.isfinite().all() and gradient.any()


@torch.no_grad()
def test_a_cell_differs_from_its_tile_as_its_token_does_from_the_mean_token():
    encoder = described(TOWER | {"model_type": "vit"})()
    assert isinstance(encoder.network.model, transformers.ViTModel)
    pixels = encoder.pixels(TILES)
    states = encoder.network.model((pixels - encoder.mean) / encoder.std).last_hidden_state
    wanted = states[:, :1] + states[:, 1:] - states[:, 1:].mean(1, keepdim=True)
    torch.testing.assert_close(cell_vectors(encoder, pixels).flatten(2).mT, wanted)


class _Gated(nn.Module):
    """Its last pooling only weighs channels."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 8, 16, 16)
        self.pool = nn.AdaptiveAvgPool2d(1)

    def forward(self, pixels):
        planes = self.convolution(pixels)
        return (planes * self.pool(planes)).amax((2, 3))


@pytest.mark.parametrize(
    "build",
    [
        module(lambda: nn.Sequential(nn.Conv2d(3, 2, 32, 32), nn.Flatten())),
        module(_Gated),
        described(vit(patch_size=TILE_PX)),
        described(TOWER | {"model_type": "vit_mae", "mask_ratio": 0.0}),
    ],
    ids=["no pooling", "pooling for a gate", "one token", "shuffled tokens"],
)
def test_some_encoders_have_no_cells(build):
    encoder = build()
    assert cells_a_side(encoder) is None
    assert encoder.encode([TILES]).shape == (2, encoder.width)
