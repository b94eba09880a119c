"""Encoders whose weights cannot be downloaded load random ones, saved as their makers save them."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file
from support import probabilities_of, tiny_spec
from timm.layers import SwiGLUPacked

import pgcidl
from pgcidl import PgcidlError
from pgcidl.encoders import presets
from pgcidl.encoders.encoder import load_pretrained
from pgcidl.encoders.hub import read_weights
from pgcidl.encoders.registry import PRESETS, find_encoder
from pgcidl.features.space import choose_encoder

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
OPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
GATED = {"mlp_layer": SwiGLUPacked, "act_layer": torch.nn.SiLU}
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TILE = np.random.default_rng(0).integers(0, 256, (1, 256, 256, 3), np.uint8)


def normalised(tile, colours):
    return torch.tensor((tile / 255 - colours[0]) / colours[1]).float().permute(0, 3, 1, 2)


def vectors_of(choice, tile=TILE[:, :224, :224]):
    return load_pretrained(choose_encoder(choice), tile.shape[1]).encode([tile])


def same(found, wanted):
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "millions"),
    [
        ("uni", 303),
        ("uni2-h", 681),
        ("virchow2", 631),
        ("h-optimus-0", 1135),
        ("h-optimus-1", 1135),
        ("conch", 88),
        ("prov-gigapath", 1135),
    ],
)
def test_the_full_size(name, millions):
    with torch.device("meta"):
        count = sum(p.numel() for p in PRESETS[name].build(224).parameters())
    assert round(count / 1e6) == millions


@pytest.mark.parametrize(
    ("name", "described", "settings", "width"),
    [
        ("uni", presets._UNI, {"embed_dim": 1024, "num_heads": 16, "patch_size": 16}, 1024),
        (
            "uni2-h",
            presets._UNI2,
            {"mlp_ratio": 5.33334, "reg_tokens": 8, "no_embed_class": True},
            1536,
        ),
        (
            "virchow2",
            presets._VIRCHOW2,
            {"embed_dim": 1280, "num_heads": 16, "mlp_ratio": 5.3375, "reg_tokens": 4},
            2560,
        ),
        (
            "h-optimus-0",
            presets._OPTIMUS,
            {"mlp_ratio": 5.33334, "reg_tokens": 4, "no_embed_class": True},
            1536,
        ),
        ("prov-gigapath", presets._GIGAPATH, {"mlp_ratio": 5.33334, "patch_size": 16}, 1536),
    ],
)
@torch.no_grad()
def test_a_vision_transformer_cut_to_one_block(
    tmp_path, monkeypatch, name, described, settings, width
):
    monkeypatch.setitem(described["model_args"], "depth", 1)
    monkeypatch.setattr(timm.models.VisionTransformer, "init_weights", lambda *_, **__: None)
    usual = {"embed_dim": 1536, "num_heads": 24, "patch_size": 14} | (
        {} if name == "uni" else GATED
    )
    original = timm.models.VisionTransformer(
        depth=1, num_classes=0, init_values=1, **usual | settings
    )
    for parameter in original.parameters():
        parameter.uniform_(-0.1, 0.1)
    torch.save(original.state_dict(), tmp_path / "pytorch_model.bin")
    colours = OPTIMUS if name == "h-optimus-0" else IMAGENET
    tokens = original.forward_features(normalised(TILE[:, 16:-16, 16:-16], colours))
    wanted = torch.cat([tokens[:, 0], tokens[:, 5:].mean(1)], 1)[
        :, : width if name == "virchow2" else tokens.shape[2]
    ]
    tile = TILE if name == "prov-gigapath" else TILE[:, 16:-16, 16:-16].copy()
    assert (wanted.shape[1], PRESETS[name].tiling.tile_px) == (width, tile.shape[1])
    same(vectors_of(f"{name}={tmp_path}", tile), wanted)


@torch.no_grad()
def test_plip_gives_clips_projected_image_features(tmp_path):
    tower = SMALL | {"intermediate_size": 8}
    config = transformers.CLIPConfig(text_config=tower, vision_config=tower, projection_dim=6)
    (original := transformers.CLIPModel(config).eval()).save_pretrained(tmp_path)
    pooled = original.vision_model(normalised(TILE[:, :224, :224], CLIP)).pooler_output
    same(vectors_of(f"plip={tmp_path}"), original.visual_projection(pooled))


@torch.no_grad()
def test_phikon_gives_the_first_token_and_its_folder_works_without_the_presets_name(tmp_path):
    original = transformers.Dinov2Model(transformers.Dinov2Config(patch_size=16, **SMALL)).eval()
    original.save_pretrained(tmp_path)
    wanted = original(normalised(TILE[:, :224, :224], IMAGENET)).last_hidden_state[:, 0]
    same(vectors_of(f"phikon-v2={tmp_path}"), wanted)
    with pytest.raises(PgcidlError, match="does not state its input size"):
        choose_encoder(tmp_path)
    stated = {"size": 224, "image_mean": IMAGENET[0], "image_std": IMAGENET[1]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(stated))
    same(vectors_of(tmp_path), wanted)


@torch.no_grad()
def test_the_22k_swin(tmp_path):
    original = timm.create_model("swin_tiny_patch4_window7_224", num_classes=5).eval()
    save_file(original.state_dict(), tmp_path / "model.safetensors")
    tokens = original.forward_features(normalised(TILE[:, :224, :224], (0.5, 0.5)))
    same(vectors_of(f"swin-tiny-22k={tmp_path}"), tokens.mean((1, 2)))
    assert vectors_of(f"swin-tiny-22k={tmp_path}", TILE[:, :96, :96]).shape == (1, 768)


@torch.no_grad()
def test_real_weights_give_what_their_own_library_gives():
    pixels = normalised(TILE[:, :224, :224], IMAGENET)
    dino = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    same(vectors_of("dinov2-small"), dino(pixels).pooler_output)
    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    same(vectors_of("resnet18"), resnet(pixels))


def test_a_presets_repository_gives_the_preset_and_each_has_a_licence():
    assert find_encoder("hf:mahmoodlab/uni").name == "uni"
    assert all(spec.licence for spec in presets.ALL)


def test_no_code_in_a_folder_is_run(tmp_path):
    stated = {"size": 224, "do_normalize": False}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(stated))
    (tmp_path / "config.json").write_text('{"model_type": "vit", "auto_map": {"AutoModel": "a.B"}}')
    torch.save({"weight": print}, tmp_path / "pytorch_model.bin")
    with pytest.raises(PgcidlError, match="holds more than tensors"):
        vectors_of(tmp_path)
    torch.save({}, tmp_path / "pytorch_model.bin")
    with pytest.raises(PgcidlError, match="runs no repository's code"):
        vectors_of(tmp_path)


def test_a_run_keeps_a_folders_encoder_and_trains_it(train, cohort, tmp_path):
    config = transformers.ViTConfig(image_size=32, intermediate_size=8, **SMALL)
    transformers.ViTModel(config).save_pretrained(folder := tmp_path / "vit")
    (folder / "preprocessor_config.json").write_text('{"size": 32, "do_normalize": false}')
    runs = [
        train(tmp_path / str(e), encoder=folder, end_to_end=e, epochs=1).out for e in (False, True)
    ]
    folder.rename(tmp_path / "gone")
    for run in runs:
        out = pgcidl.predict(run, cohort.test_slides, tmp_path / f"{run.name}-out", maps="none").out
        assert probabilities_of(out) == probabilities_of(run)


def test_a_users_module(train, cohort, tmp_path):
    module = tiny_spec().pretrained(32, None)
    run = train(tmp_path / "run", encoder=module, tile_um=32, tile_px=32).out
    with pytest.raises(PgcidlError, match="give it that module as `encoder`"):
        pgcidl.predict(run, cohort.test_slides, tmp_path / "out")
    untrained = tiny_spec().build(32)  # the run has the weights
    out = pgcidl.predict(
        run, cohort.test_slides, tmp_path / "out", encoder=untrained, maps="none"
    ).out
    assert probabilities_of(out) == probabilities_of(run)
    with pytest.raises(PgcidlError, match="one vector for each tile"):
        train(tmp_path / "other", encoder=module[:3])


def test_conch_pools_its_tokens_with_one_query(tmp_path, monkeypatch):
    monkeypatch.setitem(presets._CONCH["model_args"], "depth", 1)
    trunk = timm.create_model("vit_base_patch16_224", img_size=448, depth=1, num_classes=0).eval()
    shapes = {
        **{"query": (1, 512), "attn.q_proj_weight": (512, 512), "attn.in_proj_bias": (1536,)},
        **{f"attn.{n}_proj_weight": (512, 768) for n in "kv"},
        **{"attn.out_proj.weight": (512, 512), "attn.out_proj.bias": (512,)},
        **{f"ln_{n}.{p}": (w,) for n, w in (("q", 512), ("k", 768)) for p in ("weight", "bias")},
    }
    pool = {name: torch.randn(shape) / 20 for name, shape in shapes.items()}
    weights = {f"visual.trunk.{name}": own for name, own in trunk.state_dict().items()}
    weights |= {f"visual.attn_pool_contrast.{name}": own for name, own in pool.items()}
    weights |= {
        "visual.ln_contrast.weight": torch.ones(512),
        "visual.ln_contrast.bias": torch.zeros(512),
    }
    torch.save(weights | {"text.anything": torch.zeros(1)}, tmp_path / "pytorch_model.bin")

    def normed(values, name):
        return torch.layer_norm(
            values, values.shape[-1:], pool[f"{name}.weight"], pool[f"{name}.bias"]
        )

    tile = np.random.default_rng(0).integers(0, 256, (1, 448, 448, 3), np.uint8)
    tokens = normed(trunk.forward_features(normalised(tile, CLIP))[0], "ln_k")
    inputs = normed(pool["query"], "ln_q"), tokens, tokens
    query, keys, values = (
        (own @ pool[f"attn.{name}_proj_weight"].T + bias).unflatten(1, (8, 64))
        for name, own, bias in zip("qkv", inputs, pool["attn.in_proj_bias"].chunk(3), strict=True)
    )
    pooled = (((query * keys).sum(2, keepdim=True) / 8).softmax(0) * values).sum(0).flatten()
    wanted = pooled @ pool["attn.out_proj.weight"].T + pool["attn.out_proj.bias"]
    same(vectors_of(f"conch={tmp_path}", tile)[0], torch.layer_norm(wanted, (512,)))


def test_a_config_that_fixes_another_input_size_loads(tmp_path):
    model = timm.create_model("test_vit", img_size=64, num_classes=0).eval()
    stated = {
        "input_size": [3, 64, 64],
        "fixed_input_size": True,
        "mean": IMAGENET[0],
        "std": IMAGENET[1],
    }
    (tmp_path / "config.json").write_text(
        json.dumps({"architecture": "test_vit", "pretrained_cfg": stated})
    )
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    same(vectors_of(tmp_path, TILE[:, :64, :64]), model(normalised(TILE[:, :64, :64], IMAGENET)))


def test_cached_bin_weights_load_without_a_network(tmp_path, monkeypatch):
    (repository := tmp_path / "models--lab--net" / "refs").mkdir(parents=True)
    (repository / "main").write_text("0" * 40)
    (snapshot := repository.parent / "snapshots" / ("0" * 40)).mkdir(parents=True)
    torch.save({"weight": torch.ones(1)}, snapshot / "pytorch_model.bin")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert read_weights("lab/net", None) == {"weight": 1}
