import copy

import pytest
import timm
import torch

from pgcidl.compute.pipeline import MIN_COSINE, fidelity
from pgcidl.encoders.cpu_kernels import for_inference, missing_instructions, with_cpu_kernels
from pgcidl.encoders.encoder import load_pretrained
from pgcidl.encoders.registry import DEFAULT_ENCODER, find_encoder

SWIN = {"embed_dim": 32, "depths": (2, 2), "num_heads": (1, 2)}
VIT = {"img_size": 64, "depth": 2, "embed_dim": 48, "num_heads": 3}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("swin_tiny_patch4_window7_224", SWIN | {"img_size": 48, "window_size": 3}),
        ("swinv2_tiny_window8_256", SWIN | {"img_size": 64}),
        ("vit_tiny_patch16_224", VIT | {"dynamic_img_size": True}),
        ("beit_base_patch16_224", VIT),  # it reads its layers' weights itself
        ("test_convnext", {}),
        ("test_resnet", {}),
    ],
)
@torch.no_grad()
def test_the_fast_copy_is_timms_network_and_leaves_it_as_it_was(name, settings):
    network = timm.create_model(name, num_classes=0, **settings).eval()
    for parameter in network.parameters():  # so that no bias or table is 0
        parameter += 0.05 * torch.randn_like(parameter)
    pixels = torch.randn(3, 3, *[settings.get("img_size", 64)] * 2)
    wanted = network(pixels)
    torch.testing.assert_close(
        for_inference(network, torch.float32)(pixels), wanted, atol=1e-4, rtol=1e-4
    )
    with torch.autocast("cpu", torch.bfloat16):
        lower = for_inference(network, torch.bfloat16)(pixels)
    assert torch.cosine_similarity(lower.float(), wanted).min() > 0.995
    assert torch.equal(network(pixels), wanted)


@pytest.mark.skipif(bool(missing_instructions(torch.float32)), reason="the CPU is not x86")
def test_the_fast_copy_of_a_swin_has_no_plain_linear_layer_left():
    network = timm.create_model("swin_tiny_patch4_window7_224", img_size=112, num_classes=0, **SWIN)
    fast = for_inference(network, torch.float32)
    assert not any(isinstance(layer, torch.nn.Linear) for layer in fast.modules())


@pytest.mark.parametrize("name", [DEFAULT_ENCODER, "swin-tiny-mid"])
def test_the_usual_encoders_pass_their_trial_in_bfloat16(name):
    encoder = load_pretrained(find_encoder(name), 96)
    assert MIN_COSINE <= fidelity(encoder, encoder.device, "bfloat16") < 1


def test_the_cpu_kernels_compute_what_the_plain_layers_do():
    plain = torch.nn.Sequential(torch.nn.Linear(20, 9), torch.nn.Softmax(-1))
    faster, values = with_cpu_kernels(copy.deepcopy(plain)), torch.randn(3, 4, 5, 20)
    with torch.no_grad():
        torch.testing.assert_close(faster(values), plain(values))
