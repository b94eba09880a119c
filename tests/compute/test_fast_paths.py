"""PyTorch's private calls are removed or broken here, as a new release of it might do."""

import logging
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import SIDE, tiny_spec
from torch import nn

from pgcidl.compute import devices
from pgcidl.compute.devices import fastest_precision
from pgcidl.compute.pipeline import Replica, check_fast_paths
from pgcidl.encoders.encoder import Encoder, load_pretrained

CPU = torch.device("cpu")
PACKED, BFLOAT16 = "Packed oneDNN layers", "bfloat16 on the CPU"
ONEDNN = torch.ops.mkldnn
TILES = np.random.default_rng(0).integers(0, 256, (3, SIDE, SIDE, 3), np.uint8)
needs_x86 = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="the CPU is not x86"
)


@pytest.fixture
def encoder():
    return Encoder(tiny_spec(), tiny_spec().build(SIDE).append(nn.Linear(12, 6)), SIDE)


@pytest.fixture(autouse=True)
def logged(monkeypatch):
    lines = []
    monkeypatch.setattr(devices, "_logged", set())
    monkeypatch.setattr(logging.getLogger("pgcidl"), "warning", lines.append)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return lines


def onednn_with(monkeypatch, **replaced):
    """A replacement of None removes the call."""
    names = "_reorder_linear_weight", "_linear_pointwise", "_is_mkldnn_bf16_supported"
    calls = {name: getattr(ONEDNN, name) for name in names} | replaced
    left = {name: call for name, call in calls.items() if call is not None}
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace(**left))


def refuse(*_):
    raise RuntimeError("unknown argument\nand a long C++ trace")


@needs_x86
def test_packed_layers_are_really_used_and_nothing_is_logged(encoder, monkeypatch, logged):
    assert check_fast_paths(encoder) == {
        PACKED: "",
        BFLOAT16: "the CPU has no bfloat16 instructions",
    }
    replica = Replica(encoder, CPU, "float32")
    np.testing.assert_allclose(replica(TILES), encoder.encode([TILES]), atol=1e-6)
    assert not logged
    onednn_with(monkeypatch, _linear_pointwise=refuse)
    with pytest.raises(RuntimeError, match="unknown argument"):
        replica(TILES)


@needs_x86
@pytest.mark.parametrize(
    ("replaced", "cause"),
    [
        ({"_reorder_linear_weight": None}, "no attribute '_reorder_linear_weight'"),
        ({"_linear_pointwise": refuse}, "RuntimeError: unknown argument"),
        ({"_linear_pointwise": lambda *a: -ONEDNN._linear_pointwise(*a)}, "a cosine of -1.000"),
        ({"_linear_pointwise": lambda *_: torch.full((1, 6), torch.nan)}, "a cosine of nan"),
    ],
)
def test_a_broken_call_gives_the_plain_vectors_and_is_logged_once(
    encoder, monkeypatch, logged, replaced, cause
):
    onednn_with(monkeypatch, **replaced)
    np.testing.assert_array_equal(Replica(encoder, CPU, "float32")(TILES), encoder.encode([TILES]))
    fallback = check_fast_paths(encoder)[PACKED]
    assert cause in fallback
    assert "\n" not in fallback
    assert logged == [f"Packed oneDNN layers cannot be used, so encoding is slower ({fallback})."]


def test_a_missing_way_to_ask_for_bfloat16_is_logged_once(encoder, monkeypatch, logged):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    assert fastest_precision(CPU) == "bfloat16"
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    assert fastest_precision(CPU) == "float32"
    assert "_is_avx512_bf16_supported" in check_fast_paths(encoder)[BFLOAT16]
    assert sum("_is_avx512_bf16_supported" in line for line in logged) == 1


@needs_x86
def test_bfloat16_is_tried_and_not_only_asked_for(encoder, monkeypatch, logged):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    onednn_with(monkeypatch, _is_mkldnn_bf16_supported=None)
    packed, bfloat16 = check_fast_paths(encoder).values()
    assert "_is_mkldnn_bf16_supported" in packed
    assert bfloat16 == ""
    encoder.network.register_forward_hook(
        lambda *_: refuse() if torch.is_autocast_enabled("cpu") else None
    )
    assert check_fast_paths(encoder) == {PACKED: "", BFLOAT16: "a cosine of 0.000 with float32"}
    assert logged[-1].startswith("bfloat16 cannot be used")


def test_other_hardware_is_reported_but_not_logged(encoder, monkeypatch, logged):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    assert "not x86" in check_fast_paths(encoder)[PACKED]
    assert "no linear" in check_fast_paths(load_pretrained(tiny_spec(), SIDE))[PACKED]
    assert not logged
