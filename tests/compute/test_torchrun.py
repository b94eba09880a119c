"""Real processes: killed and started again, and several under torchrun."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import support
import torch
from safetensors.torch import load_file
from support import contents_of, damage_first_level, probabilities_of, rows_of, tiny_spec
from tiny_pgcidl import Command

COMMAND = str(Path(support.__file__).with_name("tiny_pgcidl.py"))
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
LOOPBACK = ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
SETTINGS = {"end_to_end": True, "encoder_lr": 1e-3, "precision": "float32"}
FLAGS = [
    *("--encoder=tiny", "--epochs=2", "--maps=none", "--device=cpu", "--workers=1"),
    *("--end-to-end", "--encoder-lr=1e-3", "--precision=float32"),
]
TWO_GPUS = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two GPUs")


def run(slides, labels, out, *flags, launcher=(), **environment):
    arguments = ["train", slides, "--labels", labels, "--out", out, *FLAGS, *flags]
    return subprocess.run(
        [sys.executable, *launcher, COMMAND, *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=240,
    )


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such signals")
@pytest.mark.parametrize("recipe", ["warm", "paper"])
def test_after_a_kill_and_a_sigterm_the_run_ends_with_the_same_weights(
    train, cohort, tmp_path, recipe
):
    out = tmp_path / "stopped"
    arguments = "train", cohort.slides, "--labels", cohort.labels, "--out", out, *FLAGS
    arguments += "--model=pgcidl-v3", f"--recipe={recipe}", "--slides-per-step=1"
    same = {"model": "pgcidl-v3", "recipe": recipe, "slides_per_step": 1}
    assert Command(*arguments, in_step=(signal.SIGKILL, 8)).wait()[0] == -signal.SIGKILL
    status, said = Command(*arguments, in_step=(signal.SIGTERM, 11)).wait()
    assert status == 128 + signal.SIGTERM
    assert re.search("Resuming after (0 epochs and )?6 steps", said)
    assert "Run the same command again" in said
    train(out, **same, **SETTINGS)
    wanted = train(tmp_path / "undisturbed", **same, **SETTINGS).out
    assert b"tiny+tuned" in (wanted / "model" / "encoder-0.safetensors").read_bytes()
    assert contents_of(out / "model") == contents_of(wanted / "model")
    assert probabilities_of(out) == probabilities_of(wanted)


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[TWO_GPUS, pytest.mark.gpu])])
@pytest.mark.parametrize(("recipe", "model"), [("paper", "abmil"), ("warm", "abmil")])
def test_two_processes_give_the_update_that_one_gives(
    train, cohort, tmp_path, device, recipe, model
):
    slides = shutil.copytree(cohort.slides, tmp_path / "slides")
    damage_first_level(slides / "s19.tiff")
    flags = "--recipe", recipe, "--augment", "--model", model, "--stain=reinhard"
    flags += "--device", device
    two = run(
        slides,
        cohort.labels,
        tmp_path / "two",
        *flags,
        launcher=TORCHRUN + LOOPBACK,
        GLOO_SOCKET_IFNAME="lo",
        PGCIDL_CACHE=str(tmp_path / "cache"),
    )
    assert "2 processes" in two.stderr, two.stderr
    assert two.stdout.count("report.html") == 1
    assert rows_of(tmp_path / "two" / "predictions.csv")[-1]["status"] == "corrupt"

    same = {"recipe": recipe, "augment": True, "model": model, "stain": "reinhard"}
    train(tmp_path / "one", slides, **same, **SETTINGS)
    start = tiny_spec().pretrained(32, None).state_dict()["0.weight"]
    found, wanted = (
        load_file(tmp_path / name / "model" / "encoder-0.safetensors")["0.weight"] - start
        for name in ("two", "one")
    )
    assert (found - wanted).norm() < 1e-3 * wanted.norm()
    found, wanted = (list(probabilities_of(tmp_path / name).values()) for name in ("two", "one"))
    np.testing.assert_allclose(found, wanted, atol=1e-3)
