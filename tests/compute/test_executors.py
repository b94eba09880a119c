import multiprocessing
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
from pgcidl.compute.executors import HEAVY, ProcessExecutor, Workload, can_fork
from pgcidl.compute.runtime import running_on
from pgcidl.settings import ComputeSettings
from pgcidl.training.folds import FoldRunner
from pgcidl.training.steps import NotFiniteError

pytestmark = pytest.mark.skipif(not can_fork(), reason="this system does not fork")


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def completed(job, items, advance=quietly):
    return ProcessExecutor(None, 2).as_completed(job, items, advance, len)


def test_results_keep_their_order_and_all_progress_arrives():
    def job(runtime, number, advance):
        time.sleep(0.1 * (number == 0))
        advance(number)
        return number, os.getpid()

    progress = []
    results = ProcessExecutor(None, 2).map(job, range(7), progress.append)
    numbers, pids = zip(*results, strict=True)
    assert numbers == tuple(range(7))
    assert sum(progress) == sum(range(7))
    assert len(set(pids) - {os.getpid()}) == 2
    assert all(map(is_gone, pids))


def test_progress_arrives_while_jobs_run_and_an_interruption_kills_them():
    def job(runtime, number, advance):
        advance(1)
        time.sleep(60)

    forks = []

    def interrupt(amount):
        if amount:
            forks.extend(set(multiprocessing.active_children()) - others)
            raise KeyboardInterrupt

    others = set(multiprocessing.active_children())
    with pytest.raises(KeyboardInterrupt):
        next(completed(job, range(5), interrupt))
    assert [fork.exitcode for fork in forks] == [-signal.SIGKILL] * 2


def test_neither_a_result_nor_an_error_waits_for_a_slow_item():
    def job(runtime, name, advance):
        if name == "broken":
            raise NotFiniteError("loss", ["a"])
        time.sleep(60 * (name == "slow"))
        return name

    results = completed(job, ["slow", "quick", "broken"])
    assert next(results) == (1, "quick")
    with pytest.raises(NotFiniteError, match=r"The loss is not finite on a\. Leave"):
        next(results)


def test_a_killed_worker_gives_a_message():
    with pytest.raises(PgcidlError, match="lack of memory"):
        list(completed(lambda *_: signal.raise_signal(signal.SIGKILL), range(2)))


def layout_of(executor):
    """How many jobs run at once, and the threads of each."""
    (threads,) = set(executor.map(lambda *_: torch.get_num_threads(), range(2)))
    return executor.at_once, threads


@pytest.mark.parametrize(
    ("workers", "jobs", "tiles", "processes", "threads"),
    [
        (2, 5, 40, 2, 1),
        (16, 5, 40, 5, 1),
        (2, 1, 40, 1, 1),
        (2, 5, 20_000, 2, 1),
        (16, 5, 20_000, 1, 16),
        (2, 5, 60_000, 1, 2),
        (2, 1, 20_000, 1, 2),
    ],
)
def test_large_bags_get_all_threads_unless_processes_fill_the_cores(
    workers, jobs, tiles, processes, threads, monkeypatch
):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    workload = Workload(jobs, tiles)
    with running_on(ComputeSettings(device="cpu", workers=workers)) as runtime:
        assert layout_of(runtime.executor(workload)) == (processes, threads)
        unforked = replace(runtime, may_fork=False).executor(workload)
        assert layout_of(unforked) == (1, 1 if tiles == 40 else workers)
        assert layout_of(runtime.executor(HEAVY)) == (1, workers)
        assert torch.get_num_threads() == workers


def test_memory_limits_the_processes_and_a_fork_does_not_fork_again():
    def processes_within(runtime, item, advance):
        return runtime.executor(Workload(4, 40)).at_once

    with running_on(ComputeSettings(device="cpu", workers=4, memory_gb=1)) as runtime:
        executor = runtime.executor(Workload(4, 40, job_bytes=400_000_000))
        assert executor.at_once == 2
        assert list(executor.map(processes_within, range(2))) == [1, 1]
        assert layout_of(runtime.executor(Workload(4, 40, job_bytes=10**10))) == (1, 1)


@pytest.mark.parametrize(
    ("cores", "jobs", "processes"), [(2, 5, 3), (4, 5, 5), (2, 6, 3), (1, 5, 1)]
)
def test_small_jobs_share_a_whole_machine_so_that_no_core_idles(
    cores, jobs, processes, monkeypatch
):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores), raising=False)
    with running_on(ComputeSettings(device="cpu")) as runtime:
        assert runtime.executor(Workload(jobs, 40)).at_once == processes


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
