import pytest

from pgcidl import PgcidlError
from pgcidl.encoders import presets
from pgcidl.encoders.encoder import Encoder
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
