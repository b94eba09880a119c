import os
import signal
import time
from dataclasses import replace

import psutil
import pytest
import torch
from support import contents_of, json_of, probabilities_of
from tiny_pgcidl import Command

from pgcidl import PgcidlError
from pgcidl._console import quietly
from pgcidl.compute.forks import can_fork, in_forks
from pgcidl.compute.runtime import running_on
from pgcidl.settings import ComputeSettings
from pgcidl.training.folds import FoldRunner
from pgcidl.training.steps import NotFiniteError

pytestmark = pytest.mark.skipif(not can_fork(), reason="this system does not fork")


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_results_keep_their_order_and_all_progress_arrives():
    def job(runtime, number, advance):
        time.sleep(0.1 * (number == 0))
        advance(number)
        return number, os.getpid()

    progress = []
    with running_on(ComputeSettings(device="cpu")) as runtime:
        results = runtime.each(job, range(7), progress.append, processes=2)
        numbers, pids = zip(*results, strict=True)
    assert (numbers, sorted(progress)) == (tuple(range(7)), list(range(7)))
    assert len(set(pids) - {os.getpid()}) == 2
    assert all(map(is_gone, pids))


def test_neither_a_result_nor_an_error_waits_for_a_slow_item():
    def job(name, advance):
        if name == "broken":
            raise NotFiniteError("loss", ["a"])
        time.sleep(60 * (name == "slow"))
        return name

    results = in_forks(job, ["slow", "quick", "broken"], 2, quietly)
    assert next(results) == (1, "quick")
    with pytest.raises(NotFiniteError, match=r"The loss is not finite on a\. Leave"):
        next(results)


def test_a_killed_worker_gives_a_message():
    with pytest.raises(PgcidlError, match="lack of memory"):
        list(in_forks(lambda *_: signal.raise_signal(signal.SIGKILL), range(2), 2, quietly))


@pytest.mark.parametrize(
    ("workers", "jobs", "tiles", "processes"),
    [
        (2, 5, 40, 2),
        (16, 5, 40, 5),
        (2, 1, 40, 1),
        (2, 5, 20_000, 2),
        (16, 5, 20_000, 0),
        (2, 5, 60_000, 0),
        (2, 1, 20_000, 0),
    ],
)
def test_large_bags_get_all_threads_unless_processes_fill_the_cores(
    workers, jobs, tiles, processes, monkeypatch
):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    with running_on(ComputeSettings(device="cpu", workers=workers)) as runtime:
        assert runtime.processes_for(jobs, tiles) == processes
        assert replace(runtime, may_fork=False).processes_for(jobs, tiles) == (tiles == 40)
        (threads,) = runtime.each(lambda *_: torch.get_num_threads(), [0], processes=processes)
        assert (threads, torch.get_num_threads()) == (1 if processes else workers, workers)


@pytest.mark.parametrize(
    ("cores", "jobs", "processes"), [(2, 5, 3), (4, 5, 5), (2, 6, 3), (1, 5, 1)]
)
def test_small_jobs_share_a_whole_machine_so_that_no_core_idles(
    cores, jobs, processes, monkeypatch
):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores), raising=False)
    with running_on(ComputeSettings(device="cpu")) as runtime:
        assert runtime.processes_for(jobs, 40) == processes


def test_folds_side_by_side_and_killed_on_the_way_give_the_same_files(
    train, cohort, cross_validated, tmp_path
):
    flags = "--encoder=tiny", "--epochs=2", "--maps=none", "--device=cpu", "--folds=3"
    arguments = "train", cohort.slides, "--labels", cohort.unsplit, "--out", tmp_path, *flags
    killed = Command(*arguments, "--workers=2", writing=(signal.SIGKILL, "run.json", 3))
    assert killed.wait()[0] == -signal.SIGKILL
    # This would find the folder locked, had a worker outlived the command.
    train(tmp_path, labels=cohort.unsplit, folds=3, workers=2)
    assert probabilities_of(tmp_path) == probabilities_of(cross_validated)
    for part in ("model", "slides"):
        assert contents_of(tmp_path / part) == contents_of(cross_validated / part)


def test_folds_that_overtook_an_interrupted_one_are_not_trained_again(
    train, cohort, cross_validated, tmp_path, monkeypatch
):
    fit, trained = FoldRunner.fit, []

    def recorded(run):
        return list(json_of(run / "run.json")["history"])

    def never_finishing_the_first(self, runtime, fold_index, advance):
        if fold_index == 0:
            deadline = time.monotonic() + 60
            while len(recorded(tmp_path)) < 2 and time.monotonic() < deadline:
                time.sleep(0.05)
            signal.raise_signal(signal.SIGKILL)
        return fit(self, runtime, fold_index, advance)

    def counting(self, runtime, fold_index, advance):
        trained.append(fold_index)
        return fit(self, runtime, fold_index, advance)

    monkeypatch.setattr(FoldRunner, "fit", never_finishing_the_first)
    with pytest.raises(PgcidlError, match="was killed"):
        train(tmp_path, labels=cohort.unsplit, folds=3, workers=2)
    monkeypatch.setattr(FoldRunner, "fit", counting)
    train(tmp_path, labels=cohort.unsplit, folds=3)
    assert trained == [0]
    assert recorded(tmp_path) == recorded(cross_validated)
    assert contents_of(tmp_path / "model") == contents_of(cross_validated / "model")
