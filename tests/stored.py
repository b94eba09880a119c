"""Opening what a release stored, and comparing today's answers with its own."""

import json
import re
import shlex
import shutil
import tarfile
from pathlib import Path

import pytest
from browsing import ask, slide_path, viewing
from support import contents_of, json_of, rows_of

import pgcidl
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
    for flag in {"--models", "--maps"} & {given.partition("=")[0] for given in flags}:
        line = re.sub(rf" {flag}[ =]\S+", "", line)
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


def finished_runs():
    """Each finished run in the unpacked archive."""
    return {str(path.parent) for path in Path().rglob("run.json") if json_of(path)["finished"]}


def assert_shown_and_scored_again(folder, table, inputs):
    """The viewer has the stored answers, and `evaluate` changes neither them nor the score."""
    folder = Path(folder)
    rows = rows_of(folder / "predictions.csv")
    slide_id = rows[-1]["slide_id"]
    stored = json_of(folder / "slides" / slide_id / "slide.json")
    before = json_of(folder / "metrics.json")
    assert_shown(folder, inputs, stored)
    kept = shutil.copy(folder / "predictions.csv", "kept.csv")
    metrics = pgcidl.evaluate(folder, table).metrics
    assert json_of(folder / "metrics.json")["format"] == 2
    assert metrics["n"] == (before["n"] or len(rows))
    for name in {"auc", "accuracy", "c_index", "pearson_r"} & before.keys() if before["n"] else ():
        assert metrics[name]["value"] == pytest.approx(before[name]["value"])
    if before["n"]:
        assert_same_answers(folder / "predictions.csv", kept)
    assert (folder / "methods.txt").read_text()
    assert slide_id in (folder / "report.html").read_text()
    assert_shown(folder, inputs, stored)


def assert_shown(folder, inputs, stored):
    with viewing(folder, slides=list(map(Path, inputs)), cache=Path("cache")) as link:
        shown = ask(link, f"{slide_path(link, stored['slide_id'])}/models/0")
    number = {"value": stored.get("risk", stored["prediction"])}
    assert shown["probabilities"] == stored.get("probabilities", number)
