import huggingface_hub
import numpy as np
import pytest
import timm
import torch
from PIL import Image

from pgcidl import PgcidlError
from pgcidl.encoders.encoder import load_pretrained
from pgcidl.encoders.registry import find_encoder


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
