import pytest
import torch
from support import SIDE, tiny_spec

from pgcidl import PgcidlError
from pgcidl.encoders import presets
from pgcidl.encoders.encoder import Encoder, load_pretrained
from pgcidl.encoders.registry import find_encoder


@pytest.mark.parametrize(
    ("name", "stages", "last"),
    [
        ("convnext-tiny-mid", 3, ("layers.2.",)),
        ("swin-tiny-mid", 3, ("layers.2.",)),
        ("swin-tiny", 4, ("layers.3.", "norm.")),
        ("timm:resnet18.a1_in1k", 4, ("layer4.",)),
        ("timm:vit_tiny_patch16_224", 12, ("blocks.11.", "norm.")),
        ("ctranspath", 4, ("layers.3.", "norm.")),
        ("resnet50-trunc", 3, ("timm_model.layer3.",)),
        ("conch", 2, ("trunk.blocks.1.", "trunk.norm.", "attn_pool_contrast.", "ln_contrast.")),
    ],
)
def test_stages_count_from_the_output_and_together_are_the_network(monkeypatch, name, stages, last):
    monkeypatch.setitem(presets._CONCH["model_args"], "depth", 2)
    spec = find_encoder(name)
    encoder = Encoder(spec, spec.build(64), 64)
    encoder.train_last(1)
    for key, parameter in encoder.network.named_parameters():
        assert parameter.requires_grad == key.startswith(last)
    encoder.train_last(stages)
    assert len(encoder.trainable()) == len(list(encoder.parameters()))
    with pytest.raises(PgcidlError, match=f"has {stages}"):
        encoder.train_last(stages + 1)


def precisions():
    backends = torch.backends
    levels = backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul
    return [level.fp32_precision for level in levels]


@pytest.fixture
def _default_precisions():
    yield
    torch.set_float32_matmul_precision("highest")
    backends = torch.backends
    for level in (backends, backends.cudnn, backends.cuda.matmul, backends.mkldnn.matmul):
        level.fp32_precision = "none"
    backends.cudnn.benchmark = False


@pytest.mark.usefixtures("_default_precisions")
@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="PyTorch is before 2.9")
@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch.backends, "fp32_precision", "none"),
        (torch.backends, "fp32_precision", "ieee"),
        (torch.backends, "fp32_precision", "tf32"),
        (torch.backends, "fp32_precision", "bf16"),
        (torch.backends.cudnn, "fp32_precision", "ieee"),
        (torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        (torch.backends.cuda.matmul, "allow_tf32", True),
        (torch.backends.cudnn, "benchmark", True),
    ],
)
def test_the_callers_precision_is_set_aside_and_then_restored(owner, name, value):
    setattr(owner, name, value)
    before = precisions()
    encoder = load_pretrained(tiny_spec(), SIDE)
    during = []
    encoder.network.register_forward_hook(lambda *_: during.extend(precisions()))
    encoder(torch.zeros(1, SIDE, SIDE, 3, dtype=torch.uint8).numpy())
    assert during == ["ieee"] * 4
    assert (precisions(), getattr(owner, name)) == (before, value)


def test_an_encoder_that_does_not_pool_is_refused():
    with pytest.raises(PgcidlError, match="12,288 values for each tile"):
        Encoder(tiny_spec(), torch.nn.Flatten(), 64)
