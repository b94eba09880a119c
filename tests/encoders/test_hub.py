import shutil

import numpy as np
import pytest
import torch
from huggingface_hub import errors, hf_hub_download

import pgcidl
from pgcidl import PgcidlError
from pgcidl.encoders.encoder import load_pretrained
from pgcidl.encoders.hub import weights_file
from pgcidl.features.space import choose_encoder


@pytest.mark.parametrize(
    ("kind", "cause"),
    [(errors.GatedRepoError, "is gated"), (errors.LocalEntryNotFoundError, "no network")],
)
def test_missing_weights_fail_with_their_cause_before_tiling(
    cohort, tmp_path, monkeypatch, kind, cause
):
    def refuse(*arguments):
        raise kind.__new__(kind)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    monkeypatch.setattr("pgcidl.dataset.check.tile_slide", None)
    with pytest.raises(PgcidlError, match=f"{cause}.*--encoder FOLDER"):
        pgcidl.train(cohort.slides, cohort.labels, tmp_path)


@pytest.mark.parametrize("name", ["convnext-tiny-mid", "swin-tiny-mid", "resnet18"])
def test_a_downloaded_folder_needs_no_network(tmp_path, monkeypatch, name):
    spec = choose_encoder(name)
    shutil.copy(weights_file(spec.repository, None), tmp_path / "model.safetensors")
    shutil.copy(hf_hub_download(spec.repository, "config.json"), tmp_path / "config.json")
    tiles = [np.random.default_rng(0).integers(0, 256, (1, 64, 64, 3), np.uint8)]
    wanted = load_pretrained(spec, 64)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    assert load_pretrained(choose_encoder(f"{name}={tmp_path}"), 64).identity() == wanted.identity()
    unnamed = load_pretrained(choose_encoder(tmp_path), 64)
    assert torch.equal(unnamed.encode(tiles), wanted.encode(tiles))
