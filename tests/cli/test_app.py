import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from agreement import assert_outputs_agree
from support import json_of, probabilities_of, tiny_spec

import pgcidl
from pgcidl.cli.app import main
from pgcidl.encoders import registry
from pgcidl.workflows import demo


@pytest.fixture
def command(capsys, tmp_path, monkeypatch, cohort):
    """Runs a command line in a new folder that has `slides` and `labels.csv`."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(cohort.slides, "slides")
    shutil.copy(cohort.labels, "labels.csv")

    def run(line):
        with pytest.raises(SystemExit) as stopped:
            main(line.split())
        return stopped.value.code, *capsys.readouterr()

    return run


TRAIN = "train slides --labels labels.csv --out run --encoder tiny --maps none"


def test_the_commands_in_turn(command):
    status, out, err = command("extract slides --out features --encoder tiny")
    assert (status, Path(out.strip()).name) == (0, "features")
    assert "32 µm at 32 px (1 µm/px)" in err
    status, out, err = command("train features --labels labels.csv --out run --maps none")
    assert (status, out.splitlines()[-1]) == (0, str(Path("run/report.html").absolute()))
    assert_outputs_agree(Path("run"), out)
    assert "'normal' is taken to mean no lesion" in err
    assert command("predict run slides/s17.tiff slides/s18.tiff --out new --maps none")[0] == 0
    assert probabilities_of(Path("new"))["s17"] == pytest.approx(
        probabilities_of(Path("run"))["s17"]
    )
    status, out, _ = command("evaluate new --labels labels.csv")
    assert status == 0 and "2 slides scored, with 95% intervals:" in out.splitlines()
    assert_outputs_agree(Path("new"), out)


def test_a_failed_slide_is_named_with_status_1_for_as_long_as_it_fails(command):
    Path("slides/s17.tiff").write_text("junk")
    status, _, err = command(TRAIN)
    assert status == 1
    assert "s17: s17.tiff is cut off, damaged" in err
    assert command(TRAIN)[0] == 1


def test_inspect_needs_no_weights_and_writes_nothing(command, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    Path("slides/junk.svs").write_text("junk")
    status, out, _ = command("inspect slides --labels labels.csv --tile-um 32 --tile-px 32 --json")
    first, *others = json.loads(out)["slides"]
    assert (status, len(others)) == (0, 19)  # a file that the table does not list is not read
    wanted = {"slide_id": "s00", "status": "ok", "mpp": 1, "width": 320, "height": 256, "tiles": 48}
    assert first.items() >= (wanted | {"label": "normal", "patient_id": "p0"}).items()
    assert any("junk" in problem for problem in json.loads(out)["problems"])
    status, out, _ = command("inspect slides --tile-um 32")
    assert status == 1 and "unreadable" in out
    assert "20 of 21 slides can be used, with 960 tiles" in out
    assert sorted(path.name for path in Path().iterdir()) == ["labels.csv", "slides"]


def test_flags_win_over_the_settings_file(command):
    Path("a.toml").write_text(
        'model = "pgcidl-paper"\nepochs = 1\nseed = 3\nend-to-end = true\n'
        '[model_options]\neffect = "cosine"\nrank = 2'
    )
    assert command(f"{TRAIN} --config a.toml --seed 0 --frozen --model-option rank=5")[0] == 0
    settings = json_of(Path("run/run.json"))["settings"]
    assert (settings["epochs"], settings["seed"], settings["end_to_end"]) == (1, 0, False)
    assert settings["model_options"].items() >= {"effect": "cosine", "rank": 5}.items()


@pytest.mark.parametrize(
    ("extra", "toml", "message"),
    [
        ("--epoks 3", "", "No such option"),
        ("--epochs 0", "", "--epochs cannot be 0"),
        ("--tile-um nan", "", "--tile-um cannot be nan"),
        ("--slide-mpp 40", "", "--slide-mpp cannot be 40"),
        ("--maps some", "", "'all', 'errors' or 'none'"),
        ("--model clam", "", "no model named 'clam'. Choose from"),
        ("--model-option rank", "", "takes KEY=VALUE"),
        ("--encoder uno", "", "no encoder named 'uno'"),
        ("--device tpu", "", "Use auto, cpu, cuda"),
        ("--device cuda:99", "", "GPUs. Use --device cpu"),
        ("--normal-class healthy", "", "Choose from: normal, tumour"),
        ("--labels other.csv", "", "other.csv does not exist"),
        ("--out labels.csv", "", "is a file"),
        ("--out labels.csv/run", "", "Check the path"),
        ("--config other.toml", "", "cannot be read"),
        ("--config a.toml", "epoch = 3", "no setting named 'epoch'. Did you mean epochs?"),
        ("--config a.toml", "epochs = true", "--epochs cannot be True"),
        ("--config a.toml", "model = abmil", "must be UTF-8 TOML"),
    ],
)
def test_a_users_mistake_gets_a_message_and_status_2(command, extra, toml, message):
    Path("a.toml").write_text(toml)
    flag = extra.split()[0]
    usual = TRAIN if flag == "--labels" else re.sub(rf" {flag} \S+", "", TRAIN)
    status, out, err = command(f"{usual} {extra}")
    assert (status, out) == (2, "")
    assert message in err
    assert not Path("run").exists()


def test_the_demo_uses_the_defaults_and_says_that_its_slides_are_synthetic(command, monkeypatch):
    monkeypatch.setitem(registry.PRESETS, registry.DEFAULT_ENCODER, tiny_spec())
    monkeypatch.setattr(demo, "_TRAINING_SLIDES", 6)
    status, out, _ = command("demo --out demo")
    assert status == 0
    assert "synthetic drawings" in Path(out.splitlines()[-1]).read_text()
    assert len(probabilities_of(Path("demo/predicted"))) == 2
    assert_outputs_agree(Path("demo/run"), out)
    assert_outputs_agree(Path("demo/predicted"))
    plain = "train demo/synthetic-slides --labels demo/synthetic-labels.csv --out demo/run"
    assert command(plain)[:2] == (0, out)  # it would refuse a run with other settings
    assert command("demo --out slides")[0] == 2
    assert command("demo --out demo")[0] == 0


def test_help_does_not_wait_for_heavy_libraries():
    arguments = [sys.executable, "-X", "importtime", "-m", "pgcidl", "train", "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "matplotlib", "openslide"}


def test_every_public_name_resolves_and_is_documented():
    assert all(getattr(pgcidl, name).__doc__ for name in pgcidl.__all__)


@pytest.mark.parametrize("flag", ["--tile-um", "--slide-mpp", "--patient-column"])
def test_a_flag_with_two_values_is_refused(cohort, capsys, flag):
    with pytest.raises(SystemExit, match=r"^2$"):
        main(["inspect", str(cohort.slides), flag, "8", flag, "16"])
    assert f"{flag} is given as 8" in capsys.readouterr().err


def test_a_flag_may_repeat_its_one_value(cohort):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["inspect", str(cohort.test_slides[0]), "--tile-um=32", "--tile-um=32.0"])
