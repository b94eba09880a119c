"""The GPU against the CPU. `compute/test_two_pass.py` has its own GPU cases."""

import numpy as np
import pytest
import torch
from support import GPU, probabilities_of

import pgcidl
from pgcidl._console import quietly
from pgcidl._units import Tiling
from pgcidl.compute.devices import devices_named
from pgcidl.compute.pipeline import Pipeline
from pgcidl.encoders.encoder import Encoder
from pgcidl.encoders.registry import find_encoder
from pgcidl.models.bag import Bag
from pgcidl.models.classifier import Classifier, Ensemble
from pgcidl.models.registry import MODELS
from pgcidl.slides.reader import SlideReader
from pgcidl.slides.tiling import tile_slide

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", MODELS)
def test_heads_agree(name):
    model, bag = pgcidl.create_model(name, 64, 3).eval(), torch.randn(3000, 64)
    bag[:500] += 2
    cells = torch.cartesian_prod(torch.arange(50), torch.arange(60))
    wanted = model(bag, cells)
    found = model.to(GPU)(bag.to(GPU), cells.to(GPU))
    torch.testing.assert_close(found.logits.cpu(), wanted.logits, atol=1e-4, rtol=1e-4)
    assert torch.equal(model(bag.to(GPU), cells.to(GPU)).logits, found.logits)


@pytest.mark.parametrize("name", MODELS)
def test_batches_and_removed_tiles_agree(name):
    cells = torch.cartesian_prod(torch.arange(20), torch.arange(20))
    model, features = Classifier(pgcidl.create_model(name, 64, 3)).eval(), torch.randn(400, 64)
    kept, found = (torch.rand(3, 400) < 0.5).numpy(), []
    for device in ("cpu", GPU):
        bags = [Bag(features[:n].to(device), cells[:n].to(device)) for n in (400, 90)]
        batch = model.to(device).logits(bags).detach().cpu().numpy()
        found.append(np.vstack([batch, Ensemble([model], bags[:1]).logits_of_parts(kept)]))
    np.testing.assert_allclose(*found, atol=1e-3)


@pytest.mark.parametrize(
    "name", ["convnext-tiny-mid", "swin-tiny", "swin-tiny-mid", "timm:resnet18.a1_in1k"]
)
def test_encoders_agree_so_that_one_cache_serves_both(name):
    spec = find_encoder(name)
    encoder = Encoder(spec, spec.build(96), 96)
    tiles = [np.random.default_rng(0).integers(0, 256, (64, 96, 96, 3), np.uint8)]
    wanted, identity = encoder.encode(tiles), encoder.identity()
    found = encoder.to(GPU).encode(tiles).cpu()
    assert (found - wanted).norm() / wanted.norm() < 1e-5
    assert encoder.identity() == identity


@pytest.mark.parametrize("end_to_end", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_trained_on_the_gpu_predicts_alike_without_it(
    train, cohort, tmp_path, name, end_to_end
):
    options = {"model": name, "end_to_end": end_to_end, "maps": "all", "cache": tmp_path / "gpu"}
    run = train(tmp_path / "run", device=GPU, **options).out
    out = pgcidl.predict(
        run, cohort.test_slides, tmp_path / "out", maps="none", device="cpu", cache=tmp_path / "cpu"
    ).out
    found, wanted = (list(probabilities_of(folder).values()) for folder in (out, run))
    np.testing.assert_allclose(found, wanted, atol=1e-4)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", ["convnext-tiny-mid", "swin-tiny-mid"])
def test_all_gpus_extract_what_the_processor_does(cohort, name, precision):
    spec = find_encoder(name)
    encoder = Encoder(spec, spec.build(96), 96)
    with SlideReader(cohort.slides / "s01.tiff") as reader:
        tiles = tile_slide(reader, 1.0, Tiling(32, 96)).tiles
    (wanted,) = Pipeline(encoder, [encoder.device], "float32", 1).encode([tiles], quietly)
    for found in Pipeline(encoder, devices_named(GPU), precision, 4).encode([tiles] * 8, quietly):
        pair = torch.tensor(found.features), torch.tensor(wanted.features)
        assert torch.cosine_similarity(*pair).mean() >= 0.995
