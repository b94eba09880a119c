"""Opening what a release stored, and comparing today's answers with its own."""

import json
import shlex
import tarfile
from pathlib import Path

import pytest
from support import contents_of, json_of, rows_of

from pgcidl.cli.app import main
from pgcidl.results.answers import SURE

_NUMBERS = "prob_", "expected_", "risk", "survival_at", "low", "high", "prediction"


def extract(archive, folder):
    with tarfile.open(archive) as stored:
        stored.extractall(folder, filter="data")
    return folder


def unpack(archive, folder, monkeypatch):
    """Each test works in its own copy, which is not where the release wrote it."""
    monkeypatch.chdir(extract(archive, folder))


def run_again(folder, *flags, out=None, status=0):
    line = json_of(Path("commands.json"))["made"][folder]
    with pytest.raises(SystemExit, match=f"^{status}$"):
        main([*line.split(), f"--out={out or folder}", "--workers=1", "--cache=cache", *flags])


def refusal_of(folder, capsys, *flags):
    """What the folder's own command now says. It must leave every byte as it was."""
    before = contents_of(Path(folder))
    run_again(folder, *flags, status=2)
    assert contents_of(Path(folder)) == before
    return capsys.readouterr().err


def run_advised(message):
    """Run the command with which a message ends."""
    program, *words = shlex.split(message.rpartition("run: ")[2])
    assert program == "pgcidl"
    with pytest.raises(SystemExit, match=r"^0$"):
        main(words)


def assert_same_answers(found, wanted):
    """Every column that the release wrote, with its numbers within 1e-4. A toss-up's set grows."""
    found, wanted = rows_of(Path(found)), rows_of(Path(wanted))
    assert len(found) == len(wanted) > 0
    for new, old in zip(found, wanted, strict=True):
        if new.get("conformal_set") != old.get("conformal_set"):
            before = json.loads(old.pop("conformal_set"))
            assert set(before) < set(json.loads(new["conformal_set"]))
            assert sum(float(new[f"prob_{name}"]) for name in before) < SURE
            del old["uncertain"]
        for name, cell in old.items():
            if new[name] != cell:
                assert name.startswith(_NUMBERS)
                assert float(new[name]) == pytest.approx(float(cell), abs=1e-4)
