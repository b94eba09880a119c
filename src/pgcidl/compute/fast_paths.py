"""Which of the CPU's fast paths an encoder really gets, for `pgcidl doctor`."""

from pgcidl.compute.hardware import CPU_BFLOAT16, cpu_bfloat16_fallback
from pgcidl.compute.pipeline import PACKED_LAYERS, Replica
from pgcidl.compute.precision import FULL, MIN_COSINE, fidelity
from pgcidl.encoders.cpu_kernels import is_plain_linear
from pgcidl.encoders.encoder import Encoder


def check_fast_paths(encoder: Encoder) -> dict[str, str]:
    """Try each fast path on the CPU, and say why it is not used. The text is empty if it is."""
    bfloat16 = cpu_bfloat16_fallback()
    if not bfloat16 and (cosine := fidelity(encoder, encoder.device, "bfloat16")) < MIN_COSINE:
        bfloat16 = f"a cosine of {cosine:.3f} with {FULL}"
    packed = "the encoder has no linear layers"
    if any(map(is_plain_linear, encoder.modules())):
        packed = Replica(encoder, encoder.device, FULL if bfloat16 else "bfloat16").fallback
    return {PACKED_LAYERS: packed, CPU_BFLOAT16: bfloat16}
