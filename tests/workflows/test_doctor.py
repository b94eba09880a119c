import re
import sys

import pytest

from pgcidl.cli.app import main


def doctor(capsys, status):
    with pytest.raises(SystemExit, match=f"^{status}$"):
        main(["doctor"])
    return capsys.readouterr().out


def test_a_sound_installation_without_weights_or_packed_layers(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("pgcidl.workflows.doctor._TRIAL_S", 0)
    monkeypatch.setattr("torch.ops.mkldnn", object())  # as if PyTorch had dropped its private calls
    text = doctor(capsys, 0)
    for topic in ("Readers", "Devices", "Precision", "Weights", "Cache", "Extras"):
        assert topic in text
    assert "hf download timm/convnext_tiny.fb_in22k" in text
    assert re.search(r"Packed oneDNN layers: not in use; .+\n +The plain", text)
    assert re.search(r"[1-9][\d,]* tiles a second", text)


def test_a_missing_reader_is_named_and_the_other_checks_go_on(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "wsidicom", None)
    monkeypatch.setattr("pgcidl.workflows.doctor.check_speed", lambda device: iter(()))
    assert re.search(
        r"BROKEN +Readers .*wsidicom.*\n +Install pgcidl again(?s:.*)Cache", doctor(capsys, 1)
    )
