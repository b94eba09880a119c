import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from support import ROOT, SIDE, contents_of, probabilities_of, rows_of, tiny_spec
from torch import nn

import pgcidl
from pgcidl.compute.cluster import joined
from pgcidl.features.file import read_bag


@pytest.fixture(scope="module")
def address():
    """A real head with no cores of its own and two worker nodes, all on loopback."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Ray's switch for loopback only
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_worker_niceness", "0")  # or the other tests would starve them
        patch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
        from ray.cluster_utils import Cluster

        cluster, small = Cluster(), {"object_store_memory": 80_000_000}
        quick = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}
        cluster.add_node(num_cpus=0, include_dashboard=False, _system_config=quick, **small)
        for _ in range(2):
            cluster.add_node(num_cpus=1, **small)
        try:
            yield cluster.address
        finally:
            cluster.shutdown()


def fatal_encoder(notes):
    """In a worker it notes each copy of itself. The first to reach a third slide kills its node."""
    own = os.getpid()

    class Fatal(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.slides = tiny_spec().pretrained(SIDE, None), 0

        def forward(self, pixels):
            if os.getpid() != own:
                self.slides += 1
                with (notes / str(os.getpid())).open("a") as file:
                    print(self.slides, file=file)
                if self.slides == 3 and not (notes / "killed").exists():
                    (notes / "killed").touch()
                    node = next(p for p in psutil.Process().parents() if p.name() == "raylet")
                    node.kill()
                    os.kill(os.getpid(), signal.SIGKILL)
            return self.layers(pixels)

    notes.mkdir()
    return Fatal()


def test_with_a_node_killed_midway_a_cluster_gives_the_local_results(
    address, cohort, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    settings = {"encoder": fatal_encoder(tmp_path / "notes"), "tile_um": SIDE, "tile_px": SIDE}
    pgcidl.extract(cohort.slides, "here", cache="one", workers=1, **settings)
    assert not pgcidl.extract(cohort.slides, "there", cache="two", ray=address, **settings).failed
    for row in cohort.rows:
        here, there = (read_bag(Path(out, f"{row['slide_id']}.h5")) for out in ("here", "there"))
        np.testing.assert_array_equal(np.hstack(here), np.hstack(there))
    counts = [path.read_text().split() for path in Path("notes").glob("[0-9]*")]
    assert Path("notes/killed").exists()
    assert all(own == [str(n + 1) for n in range(len(own))] for own in counts)  # loaded once
    assert sum(map(len, counts)) == len(cohort.rows) + 1


@pytest.mark.usefixtures("no_comparison_figures")
def test_folds_predictions_and_models_run_there_as_here(
    address, train, cross_validated, cohort, fine_run, glands, tmp_path, monkeypatch
):
    import ray

    ray.init(address)  # so that the commands share workers, and PyTorch is imported once
    settings = {"ray": address, "precision": "float32"}
    with monkeypatch.context() as patch:
        for name in (
            "inference.predictor.Ensemble",
            "training.folds.HeadTrainer",
            "features.extractor.Extractor._extract",
        ):
            patch.setattr(f"pgcidl.{name}", None)  # none may run in this process
        try:
            run = train(tmp_path / "run", labels=cohort.unsplit, folds=3, **settings).out
            pgcidl.predict(run, cohort.test_slides[0], tmp_path / "predicted", **settings)
            slide = glands.slides / "g17.tiff"
            pgcidl.predict(fine_run, slide, tmp_path / "fine", cache=tmp_path / "cache", **settings)
            small = {"encoder": tiny_spec().pretrained(SIDE, None), "epochs": 1, "maps": "none"}
            small |= {"tile_um": SIDE, "tile_px": SIDE}
            models = "mean,abmil:end-to-end"
            out = tmp_path / "compared"
            pgcidl.compare(cohort.slides, cohort.labels, out, models=models, **small, **settings)
        finally:
            ray.shutdown()
    assert probabilities_of(run) == probabilities_of(cross_validated)
    assert contents_of(run / "slides") == contents_of(cross_validated / "slides")
    fine_map = "slides/g17/fine-factors.png"
    assert (tmp_path / "fine" / fine_map).read_bytes() == (fine_run / fine_map).read_bytes()
    assert (tmp_path / "predicted/slides/s16/overview.png").is_file()
    assert [row["status"] for row in rows_of(out / "comparison.csv")] == ["ok", "ok"]


def test_a_result_does_not_wait_for_a_slower_one(address, tmp_path):
    def job(name):
        deadline = time.monotonic() + 60
        while name == "slow" and not (tmp_path / "go").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        return name

    with joined(address, "cpu", 1) as cluster:
        cluster._task = cluster._task.options(num_cpus=0)  # another test may have killed a node
        results = cluster.map(job, ["slow", "quick"])
        assert next(results) == (1, "quick")
        (tmp_path / "go").touch()
        assert list(results) == [(0, "slow")]


def test_without_ray_only_the_flag_fails(cohort, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert not pgcidl.extract(cohort.test_slides, tmp_path, encoder="tiny").failed
    with pytest.raises(pgcidl.PgcidlError, match=r"pgcidl\[ray\]"):
        pgcidl.extract(cohort.test_slides, tmp_path, encoder="tiny", ray="local")


@pytest.mark.parametrize("first", [0, 1])
def test_an_array_from_0_or_from_1_takes_each_slide_once(cohort, tmp_path, first):
    for part in range(first, first + 3):
        options = {"encoder": "tiny", "labels": cohort.labels, "shard": f"{part}/3"}
        pgcidl.extract(cohort.slides, tmp_path / str(part), **options)
    parts = [sorted(int(path.stem[1:]) for path in part.iterdir()) for part in tmp_path.iterdir()]
    assert sorted(np.concatenate(parts)) == list(range(20))
    assert sorted(map(len, parts)) == [6, 6, 8]
    assert all(number ^ 1 in part for part in parts for number in part)  # its patient's other


@pytest.mark.parametrize("shard", ["4/3", "1/0", "3", "-1/3", "/3", "1/3/5"])
def test_other_shards_are_refused(cohort, tmp_path, shard):
    with pytest.raises(pgcidl.PgcidlError, match="Write it as 3/10"):
        pgcidl.extract(cohort.slides, tmp_path, encoder="tiny", shard=shard)


def test_predict_takes_a_shard_and_an_empty_one_is_no_failure(trained, cohort, tmp_path):
    out = pgcidl.predict(trained, cohort.test_slides, tmp_path / "a", shard="2/2", maps="none").out
    assert list(probabilities_of(out)) == ["s17", "s19"]
    assert not pgcidl.predict(trained, cohort.test_slides, tmp_path / "b", shard="5/9").failed
