import os

import pytest

from pgcidl import _launch

FIRST_LAYOUT = {"cpu/cpu.cfs_period_us": "50000"}


@pytest.mark.parametrize(
    ("groups", "limits", "wanted"),
    [
        (None, {}, 64),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/pod/app", {"pod/app/cpu.max": "800000 100000", "pod/cpu.max": "300000 100000"}, 3),
        ("4:cpuacct,cpu:/docker/a:b", FIRST_LAYOUT | {"cpu/cpu.cfs_quota_us": "200000"}, 4),
        ("4:cpu:/\n3:cpuset:/\n0::/", FIRST_LAYOUT | {"cpu/cpu.cfs_quota_us": "-1"}, 64),
    ],
)
def test_a_containers_quota_limits_the_threads(tmp_path, monkeypatch, groups, limits, wanted):
    for name, text in (limits | ({"own": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(_launch, "_CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr(_launch, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(os, "environ", {})
    _launch.let_idle_threads_sleep()
    assert _launch.worker_count(None) == wanted
    assert os.environ.get("OMP_NUM_THREADS", "64") == str(wanted)
    assert _launch.worker_count(100) == 100
