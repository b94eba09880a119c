import errno
import os
import signal
import time
from pathlib import Path

import pytest
from filelock import FileLock
from support import contents_of, probabilities_of
from tiny_pgcidl import Command

import pgcidl
from pgcidl import PgcidlError
from pgcidl.compute.cache import Cache
from pgcidl.inference.predictor import Predictor
from pgcidl.workflows.cache import cache


def start(cohort, out, cache, **stop):
    flags = "--encoder=tiny", "--epochs=2", "--folds=3", "--maps=none", "--device=cpu"
    paths = cohort.slides, "--labels", cohort.unsplit, "--out", out, "--cache", cache
    return Command("train", *paths, *flags, "--workers=1", **stop)


def test_three_kills_and_ctrl_c_end_in_the_undisturbed_result(
    train, cohort, cross_validated, tmp_path
):
    out, store, kill = tmp_path / "run", tmp_path / "cache", signal.SIGKILL
    stops = (kill, ".h5", 7), (signal.SIGINT, ".h5", 3), (kill, ".safetensors", 4)
    for stop in (*stops, (kill, "slide.json", 5)):
        status, said = start(cohort, out, store, writing=stop).wait()
        assert status == (-kill if stop[0] == kill else 130)
        assert "Traceback" not in said
    assert list(out.rglob("*.partial"))
    train(out, labels=cohort.unsplit, folds=3, cache=store)
    for name in ("model", "slides"):
        assert contents_of(out / name) == contents_of(cross_validated / name)


@pytest.mark.parametrize("failing", [5, 24, 35, 50])
def test_after_a_full_disk_only_the_unfinished_work_is_done(
    train, cohort, cross_validated, tmp_path, monkeypatch, encoded_tiles, failing
):
    options = {"labels": cohort.unsplit, "folds": 3, "cache": tmp_path / "cache"}
    writes, write, predicted, predict = [], Path.write_bytes, [], Predictor.predict

    def filling(path, content):
        if path.parent.name != "hashes":
            writes.append(path)
            if len(writes) == failing:
                write(path, content[: len(content) // 2])
                raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", filling)
    monkeypatch.setattr(
        Predictor, "predict", lambda *a, **k: predicted.append(a) or predict(*a, **k)
    )
    with pytest.raises(OSError, match="No space"):
        train(tmp_path / "run", **options)
    stored = sum(path.parent.name == "features" for path in writes[:-1])
    encoded_tiles.clear()  # a few batches were under way, of slides that are not stored yet
    out = train(tmp_path / "run", **options).out
    assert probabilities_of(out) == probabilities_of(cross_validated)
    assert sum(encoded_tiles) == 48 * (20 - stored)
    assert len(predicted) <= 20 + 1
    assert not list(tmp_path.rglob("*.partial"))


def test_two_runs_share_an_empty_cache(cohort, cross_validated, tmp_path):
    processes = [start(cohort, tmp_path / name, tmp_path / "cache") for name in "ab"]
    for name, process in zip("ab", processes, strict=True):
        status, said = process.wait()
        assert status == 0, said
        assert probabilities_of(tmp_path / name) == probabilities_of(cross_validated)


def test_two_runs_do_not_share_an_output_folder(train, tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(PgcidlError, match="Another pgcidl command"):
        train(tmp_path)


def test_pruning_keeps_the_last_used_features_and_all_that_is_not_ours(cohort, tmp_path):
    store = tmp_path / "cache"

    def extract(slides, name):
        pgcidl.extract(slides, tmp_path / name, encoder="tiny", cache=store)

    extract(cohort.test_slides, "all")
    (mine := store / "v1" / "features" / "mine.h5").write_text("mine")
    for path in store.rglob("*.h5"):
        os.utime(path, (time.time() - 10 * 86400,) * 2)
    extract(cohort.test_slides[:2], "two")
    sizes = [path.stat().st_size for path in store.rglob("*.h5") if path != mine]
    assert (cache(cache=store).files, cache(cache=store).size) == (4, sum(sizes))
    with Cache(store).in_use(), pytest.raises(PgcidlError, match="Another pgcidl command"):
        cache(prune=True, cache=store)
    assert cache(prune=True, keep_days=5, cache=store).files == 2
    assert cache(prune=True, keep_gb=1.1 * max(sizes) / 1e9, cache=store).files == 1
    assert cache(prune=True, cache=store).files == 0
    assert list(store.rglob("*.h5")) == [mine]
