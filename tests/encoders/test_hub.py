import shutil

import pytest
from huggingface_hub import errors

import pgcidl
from pgcidl import PgcidlError
from pgcidl.encoders import swin
from pgcidl.encoders.encoder import load_pretrained
from pgcidl.encoders.hub import weights_file
from pgcidl.workflows._encoder_choice import choose_encoder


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
    monkeypatch.setattr("pgcidl.workflows._survey.tile_slide", None)
    with pytest.raises(PgcidlError, match=f"{cause}.*--encoder FOLDER"):
        pgcidl.train(cohort.slides, cohort.labels, tmp_path)


@pytest.mark.parametrize(
    ("name", "repository", "config"),
    [
        ("swin-tiny-mid", swin.REPOSITORY, '{"model_type": "swin"}'),
        (
            "timm:resnet18.a1_in1k",
            "timm/resnet18.a1_in1k",
            '{"architecture": "resnet18", "pretrained_cfg": {"tag": "a1_in1k"}}',
        ),
    ],
)
def test_a_downloaded_folder_needs_no_network(tmp_path, monkeypatch, name, repository, config):
    shutil.copy(weights_file(repository, None), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(config)
    wanted = load_pretrained(choose_encoder(name), 64).identity()
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    assert load_pretrained(choose_encoder(tmp_path), 64).identity() == wanted
