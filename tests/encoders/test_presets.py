"""Encoders whose weights cannot be downloaded load random ones, saved as their makers save them."""

import json

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from safetensors.torch import load_file, save_file
from support import probabilities_of, tiny_spec
from timm.layers import SwiGLUPacked
from torch.nn import functional

import pgcidl
from pgcidl import PgcidlError
from pgcidl.encoders import hierarchical, presets
from pgcidl.encoders.encoder import load_pretrained
from pgcidl.encoders.hub import read_weights
from pgcidl.encoders.registry import PRESETS, find_encoder
from pgcidl.features.space import choose_encoder

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
OPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
HIBOU = (0.7068, 0.5755, 0.722), (0.195, 0.2316, 0.1816)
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
        ("virchow", 631),
        ("virchow2", 631),
        ("h-optimus-0", 1135),
        ("h-optimus-1", 1135),
        ("conch", 88),
        ("conch-1.5", 307),
        ("prov-gigapath", 1135),
        ("hibou-b", 86),
        ("hibou-l", 304),
        ("ctranspath", 28),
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
            "virchow",
            presets._VIRCHOW,
            {"embed_dim": 1280, "num_heads": 16, "mlp_ratio": 5.3375},
            2560,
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
    wanted = tokens[:, 0]
    if name.startswith("virchow"):
        wanted = torch.cat([wanted, tokens[:, -256:].mean(1)], 1)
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


@torch.no_grad()
def test_the_fields_resnet_is_torchvisions_up_to_its_third_stage():
    resnet = torchvision.models.resnet50().eval()
    resnet.load_state_dict(read_weights("timm/resnet50.tv_in1k", None))
    three_stages = torch.nn.Sequential(*list(resnet.children())[:7])
    wanted = three_stages(normalised(TILE[:, :64, :64], IMAGENET)).mean((2, 3))
    assert wanted.shape == (1, 1024)
    same(vectors_of("resnet50-trunc", TILE[:, :64, :64]), wanted)
    assert find_encoder("hf:timm/resnet50.tv_in1k").name == "hf:timm/resnet50.tv_in1k"


def randomised(model):
    """Weights that differ everywhere, also in norms and layer scales."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            is_factor = tensor.ndim == 1 and not name.endswith(("bias", "mean"))
            tensor.uniform_(-0.2, 0.2).add_(is_factor)
    return model.eval()


@torch.no_grad()
def test_the_first_phikon_is_a_vit_without_its_pooler(tmp_path):
    config = transformers.ViTConfig(intermediate_size=8, **SMALL)
    original = randomised(transformers.ViTModel(config))
    original.save_pretrained(tmp_path)
    wanted = original(normalised(TILE[:, :224, :224], IMAGENET)).last_hidden_state[:, 0]
    same(vectors_of(f"phikon={tmp_path}"), wanted)


@torch.no_grad()
def test_midnight_joins_the_class_token_and_the_mean(tmp_path):
    config = transformers.Dinov2Config(image_size=518, use_swiglu_ffn=True, **SMALL)
    original = randomised(transformers.Dinov2Model(config))
    original.save_pretrained(tmp_path)
    tokens = original(normalised(TILE[:, :224, :224], (0.5, 0.5))).last_hidden_state
    same(vectors_of(f"midnight={tmp_path}"), torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))


@torch.no_grad()
def test_h0_mini_gives_its_class_token(tmp_path):
    settings = {"img_size": 224, "embed_dim": 48, "depth": 1, "mlp_ratio": 5.33334}
    config = {"architecture": "vit_base_patch14_reg4_dinov2", "global_pool": ""}
    original = timm.create_model(config["architecture"], global_pool="", **settings | GATED)
    save_file(randomised(original).state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_args": settings}))
    tokens = original(normalised(TILE[:, :224, :224], OPTIMUS))
    assert tokens.shape[1] == 261
    same(vectors_of(f"h0-mini={tmp_path}"), tokens[:, 0])


@pytest.mark.parametrize(
    ("name", "described", "width", "heads", "hidden"),
    [("hibou-b", presets._HIBOU_B, 768, 12, 2048), ("hibou-l", presets._HIBOU_L, 1024, 16, 2736)],
)
@torch.no_grad()
def test_hibou_is_timms_dinov2_with_registers(
    tmp_path, monkeypatch, name, described, width, heads, hidden
):
    monkeypatch.setitem(described, "num_hidden_layers", 1)
    settings = {"embed_dim": width, "num_heads": heads, "mlp_ratio": (2 * hidden + 0.5) / width}
    original = timm.create_model(
        "vit_base_patch14_reg4_dinov2", img_size=224, depth=1, **settings | GATED
    )
    original.blocks[0].ls1.gamma.uniform_()
    original.blocks[0].ls2.gamma.uniform_()
    original.reg_token.normal_()
    block = "encoder.layer.0."
    renames = {
        "cls_token": "embeddings.cls_token",
        "reg_token": "embeddings.register_tokens",
        "pos_embed": "embeddings.position_embeddings",
        "patch_embed.proj": "embeddings.patch_embeddings.projection",
        "norm.": "layernorm.",
        "blocks.0.": block,
        "attn.proj": "attention.output.dense",
        "fc1": "weights_in",
        "fc2": "weights_out",
        "ls1.gamma": "layer_scale1.lambda1",
        "ls2.gamma": "layer_scale2.lambda1",
    }
    weights = {"embeddings.mask_token": torch.zeros(1, width)}
    for key, tensor in original.state_dict().items():
        for old, new in renames.items():
            key = key.replace(old, new)
        if "qkv" in key:
            for part, third in zip(("query", "key", "value"), tensor.chunk(3), strict=True):
                weights[key.replace("attn.qkv", f"attention.attention.{part}")] = third.clone()
        else:  # timm has no position for the class token
            weights[key] = functional.pad(tensor, (0, 0, 1, 0)) if "position" in key else tensor
    save_file(weights, tmp_path / "model.safetensors")
    same(vectors_of(f"{name}={tmp_path}"), original.eval()(normalised(TILE[:, :224, :224], HIBOU)))


@pytest.mark.parametrize("is_authors_file", [True, False])
@torch.no_grad()
def test_ctranspath_is_microsofts_swin_after_a_convolutional_stem(tmp_path, is_authors_file):
    original = transformers.SwinModel(transformers.SwinConfig()).eval()
    original.save_pretrained(tmp_path / "swin")
    saved = load_file(tmp_path / "swin" / "model.safetensors")
    weights = hierarchical.convert_weights({f"swin.{key}": own for key, own in saved.items()}, 7)
    layers = []
    for inputs, outputs in ((3, 12), (12, 24)):
        convolution = torch.nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False)
        layers += [convolution, torch.nn.BatchNorm2d(outputs), torch.nn.ReLU()]
    stem = randomised(torch.nn.Sequential(*layers, torch.nn.Conv2d(24, 96, 1)))
    del weights["patch_embed.proj.weight"], weights["patch_embed.proj.bias"]
    weights |= stem.state_dict(prefix="patch_embed.proj.")
    if is_authors_file:
        for stage in (1, 2, 3):
            for key in [key for key in weights if key.startswith(f"layers.{stage}.downsample")]:
                weights[key.replace(str(stage), str(stage - 1), 1)] = weights.pop(key)
        weights["layers.0.blocks.1.attn_mask"] = torch.zeros(64, 49, 49)
        weights["layers.0.blocks.0.attn.relative_position_index"] = torch.zeros(49, 49)
        torch.save({"model": weights}, tmp_path / "ctranspath.pth")
    else:
        save_file(weights, tmp_path / "model.safetensors")

    embedding = original.embeddings.patch_embeddings
    embedding.projection.register_forward_hook(lambda _, inputs, __: stem(inputs[0]))
    wanted = original(normalised(TILE[:, :224, :224], IMAGENET)).pooler_output
    same(vectors_of(f"ctranspath={tmp_path}"), wanted)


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


@torch.no_grad()
def test_the_second_conch_stretches_its_positions_and_pools_without_biases(tmp_path, monkeypatch):
    monkeypatch.setitem(presets._CONCH_1_5["model_args"], "depth", 1)
    trunk = timm.create_model("vit_large_patch16_224", depth=1, init_values=1, num_classes=0).eval()
    trunk.pos_embed.normal_()
    pool = torch.nn.ModuleDict(
        {
            "ln_q": randomised(torch.nn.LayerNorm(768)),
            "ln_k": randomised(torch.nn.LayerNorm(1024)),
            "to_q": torch.nn.Linear(768, 768, bias=False),
            "to_kv": torch.nn.Linear(1024, 2 * 768, bias=False),
            "to_out": torch.nn.Linear(768, 768, bias=False),
        }
    )
    pool.query = torch.nn.Parameter(torch.randn(1, 768))
    last = randomised(torch.nn.LayerNorm(768))
    tower = torch.nn.ModuleDict({"trunk": trunk, "attn_pool_contrast": pool, "ln_contrast": last})
    torch.save(tower.state_dict(), tmp_path / "pytorch_model_vision.bin")

    tile = np.random.default_rng(0).integers(0, 256, (1, 448, 448, 3), np.uint8)
    positions = trunk.pos_embed[0, 1:].T.reshape(1, 1024, 14, 14)
    positions = functional.interpolate(positions, scale_factor=28.1 / 14, mode="bicubic")
    patches = trunk.patch_embed.proj(normalised(tile, IMAGENET)) + positions
    tokens = torch.cat([trunk.cls_token + trunk.pos_embed[:, :1], patches.flatten(2).mT], 1)
    tokens = trunk.norm(trunk.blocks(tokens))[0]
    keys, values = pool.to_kv(pool.ln_k(tokens)).view(-1, 2, 8, 96).unbind(1)
    query = pool.to_q(pool.ln_q(pool.query)).view(8, 96)
    attention = ((query * keys).sum(2, keepdim=True) / 96**0.5).softmax(0)
    wanted = last(pool.to_out((attention * values).sum(0).flatten()))
    same(vectors_of(f"conch-1.5={tmp_path}", tile)[0], wanted)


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
