import pytest
import torch

from pgcidl import PgcidlError
from pgcidl.compute.devices import devices_named


@pytest.mark.parametrize(
    ("capability", "built", "fault"),
    [
        ((12, 0), "sm_75 sm_90", r"sm_120\) is too new.*for a newer CUDA"),
        ((11, 0), "sm_100 sm_120 compute_120", "too new"),
        ((8, 0), "sm_86 sm_90", "too old.*for an older CUDA"),
        ((12, 0), "sm_75 sm_90 compute_90", None),
        ((8, 9), "sm_80 sm_86 sm_90", None),
        ((9, 0), "gfx90a gfx942", None),
    ],
)
def test_a_gpu_is_used_only_if_pytorch_has_code_for_it(monkeypatch, capability, built, fault):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
    assert devices_named("auto")[0].type == ("cpu" if fault else "cuda")
    if fault:
        with pytest.raises(PgcidlError, match=fault):
            devices_named("cuda")
