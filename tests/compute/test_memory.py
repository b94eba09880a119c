from types import SimpleNamespace

import pytest

from pgcidl.compute import memory


@pytest.mark.parametrize(
    ("groups", "limits", "wanted"),
    [
        (None, {}, 4000),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "3000"}, 1500),
        ("0::/", {"memory.max": "90000"}, 4000),
        ("5:cpu,cpuacct:/job\n4:memory:/job", {"memory/job/memory.limit_in_bytes": "1000"}, 500),
    ],
)
def test_the_default_budget_is_half_of_the_free_memory_or_of_a_jobs_limit(
    tmp_path, monkeypatch, groups, limits, wanted
):
    for name, text in (limits | ({"own": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr("pgcidl._launch._CONTROL_GROUPS", tmp_path)
    monkeypatch.setattr("pgcidl._launch._OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=8000))
    assert memory.default_budget() == wanted
