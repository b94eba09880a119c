"""Encoders that are no preset: how they load, fail, and get their scale."""

import json

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from support import json_of, probabilities_of
from timm.layers import SwiGLUPacked

import pgcidl
from pgcidl import PgcidlError
from pgcidl.encoders import registry
from pgcidl.encoders.encoder import load_pretrained
from pgcidl.encoders.registry import find_encoder
from pgcidl.features.space import choose_encoder

TILE = np.random.default_rng(0).integers(0, 256, (1, 32, 32, 3), np.uint8)
SMALL = {"img_size": 32, "embed_dim": 24, "depth": 1}
GATED = {"mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU, "mlp_ratio": 5.3375}


def timm_folder(folder, mean=(0, 0, 0), **unstated):
    """Save a small transformer, whose config.json leaves out the `unstated` settings."""
    model = timm.create_model("vit_tiny_patch16_224", num_classes=0, **SMALL | unstated).eval()
    stated = {"input_size": [3, 32, 32], "mean": mean, "std": [1, 1, 1]}
    config = {"architecture": "vit_tiny_patch16_224", "model_args": SMALL, "global_pool": ""}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"pretrained_cfg": stated}))
    save_file(model.state_dict(), folder / "model.safetensors")
    return model


def transformers_folder(folder):
    config = transformers.ViTConfig(
        image_size=32,
        hidden_size=16,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    transformers.ViTModel(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": 32, "do_normalize": false}')
    return folder


@pytest.mark.parametrize("prefix", ["", "hf:lab/net=", "timm:hf-hub:lab/net="])
@torch.no_grad()
def test_swiglu_layer_scale_and_registers_are_told_from_the_weights(tmp_path, prefix):
    model = timm_folder(tmp_path, init_values=1, reg_tokens=2, **GATED)
    encoder = load_pretrained(choose_encoder(f"{prefix}{tmp_path}"), 32)
    wanted = model.forward_features(encoder.pixels(TILE))[:, 0]
    torch.testing.assert_close(encoder.encode([TILE]), wanted)

    spec = encoder.spec
    stored = json.loads(json.dumps(encoder.description))
    rebuilt = registry.untrained_encoder(spec.name, stored, spec.mean, spec.std, 32)
    rebuilt.network.load_state_dict(encoder.network.state_dict())
    torch.testing.assert_close(rebuilt.encode([TILE]), wanted)


@pytest.mark.parametrize(
    ("unstated", "cause"),
    [
        ({"mlp_ratio": 3}, r"size mismatch for blocks\.0\.mlp\.fc1\.weight"),
        ({"depth": 2}, r"Unexpected key.*blocks\.1\."),
    ],
)
def test_weights_that_do_not_fit_are_named(tmp_path, unstated, cause):
    timm_folder(tmp_path, **unstated)
    with pytest.raises(PgcidlError, match=cause) as caught:
        load_pretrained(choose_encoder(tmp_path), 32)
    assert "--tile-px" not in str(caught.value)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"intermediate_size": 9}, r"shapes do not fit.*\.bias"), ({"num_hidden_layers": 2}, "no w")],
)
def test_so_are_those_of_transformers(tmp_path, change, cause):
    config = transformers_folder(tmp_path) / "config.json"
    config.write_text(json.dumps(json_of(config) | change))
    with pytest.raises(PgcidlError, match=cause):
        load_pretrained(choose_encoder(tmp_path), 32)


def test_a_size_that_does_not_fit_is_not_blamed_on_the_weights(tmp_path):
    timm_folder(tmp_path)
    with pytest.raises(PgcidlError, match=r"cannot run on tiles of 48 px.*Try --tile-px 32"):
        load_pretrained(choose_encoder(tmp_path), 48)


@pytest.mark.parametrize(
    ("place", "card", "mean", "tile_um"),
    [
        ("net", "Trained on ImageNet.", (0.5, 0.5, 0.5), 32),
        ("pathology/net", None, (0.5, 0.5, 0.5), 32),
        ("net", "tags:\n- Histology", (0.5, 0.5, 0.5), 16),
        ("vit.lunit_dino", None, (0.5, 0.5, 0.5), 16),
        ("net", None, (0.70, 0.54, 0.66), 16),
    ],
)
def test_a_pathology_model_is_told_by_its_card_name_or_colours(
    tmp_path, place, card, mean, tile_um
):
    timm_folder(tmp_path / place, mean)
    if card:
        (tmp_path / place / "README.md").write_text(card)
    assert choose_encoder(tmp_path / place).tiling.tile_um == tile_um


@pytest.mark.parametrize(("tile_um", "is_said"), [(None, True), (32, False)])
def test_a_guessed_scale_is_said(cohort, tmp_path, caplog, tile_um, is_said):
    timm_folder(tmp_path / "net")
    options = {"encoder": tmp_path / "net", "tile_um": tile_um, "workers": 1}
    pgcidl.extract(cohort.test_slides[0], tmp_path / "out", **options)
    assert ("give --tile-um 16" in caplog.text) == is_said


@pytest.mark.parametrize(
    ("place", "file", "preset"),
    [
        ("UNI2-h", "pytorch_model.bin", "uni2-h"),
        ("models--histai--hibou-L/snapshots/0123", "model.safetensors", "hibou-l"),
        ("any", "ctranspath.pth", "ctranspath"),
        ("any", "pytorch_model_vision.bin", "conch-1.5"),
    ],
)
def test_a_presets_folder_gives_the_preset(tmp_path, place, file, preset):
    (tmp_path / place).mkdir(parents=True)
    (tmp_path / place / file).touch()
    assert choose_encoder(tmp_path / place).name == preset


@pytest.mark.parametrize("prefix", ["", "hf:owkin/phikon="])
def test_a_model_from_before_a_preset_keeps_its_encoder_and_tiles(
    train, cohort, tmp_path, monkeypatch, prefix
):
    folder = transformers_folder(tmp_path / "phikon")
    with monkeypatch.context() as earlier:
        earlier.delitem(registry.PRESETS, "phikon")
        earlier.setattr("pgcidl.encoders.presets.PATHOLOGY", ())
        run = train(tmp_path / "run", encoder=f"{prefix}{folder}", tile_um=32).out
    assert choose_encoder(f"{prefix}{folder}").name == "phikon"
    out = pgcidl.predict(run, cohort.test_slides, tmp_path / "out", encoder=folder, maps="none").out
    assert probabilities_of(out) == probabilities_of(run)


def test_a_timm_encoder_gives_what_timm_and_its_own_transform_give():
    spec = find_encoder("timm:resnet18.a1_in1k")
    assert (spec.tiling.tile_um, spec.tiling.tile_px) == (224, 224)
    tile = np.random.default_rng(0).integers(0, 256, (224, 224, 3), np.uint8)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    config = timm.data.resolve_model_data_config(model) | {"crop_pct": 1.0}
    with torch.no_grad():
        wanted = model(timm.data.create_transform(**config)(Image.fromarray(tile))[None])
    found = load_pretrained(spec, 224).encode([tile[None]])
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_a_bare_name_is_recorded_with_its_tag():
    assert find_encoder("timm:resnet18").name == "timm:resnet18.a1_in1k"


@pytest.mark.parametrize("name", ["nothing", "timm:", "timm:nothing", "timm:resnet18.nothing"])
def test_an_unknown_name_says_what_to_use(name):
    with pytest.raises(PgcidlError, match=r"Choose from: .*swin-tiny|timm\.list_pretrained"):
        find_encoder(name)


def test_no_network_says_how_to_fetch_the_weights(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(PgcidlError, match=r"hf download timm/resnet18\.a1_in1k"):
        load_pretrained(find_encoder("timm:resnet18"), 224)
