"""What stored samples mean, where files often misstate it: their depth and their colour space."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pgcidl.slides.pyramid import Pixels

_DEPTHS = 8, 10, 12, 14, 16
_FRAMES = (0xC0, 0xC1, 0xC2)
_JFIF, _ADOBE, _SCAN = 0xE0, 0xEE, 0xDA
_GREY_CHROMA, _CHROMA_RANGE = 128, 25


def depth_of(sample: NDArray[Any]) -> int:
    """The bits that a camera filled. A brightfield image's brightest parts are near the top."""
    needed = int(np.percentile(sample, 99.9)).bit_length()
    return next(depth for depth in _DEPTHS if depth >= needed)


def as_bytes(samples: NDArray[Any], depth: int) -> Pixels:
    return samples if samples.itemsize == 1 else (samples >> depth - 8).clip(0, 255).astype("u1")


def is_ycbcr(sample: Pixels) -> bool:
    """Whether pixels (N, 3) hold brightness and two colour differences, as pale ones then show."""
    palest = sample[sample[:, 0] >= np.percentile(sample[:, 0], 95)]
    return bool(np.abs(np.median(palest[:, 1:3], 0) - _GREY_CHROMA).max() < _CHROMA_RANGE)


def jpeg_colours(stream: bytes) -> Literal["RGB", "YCbCr"] | None:
    """The colour space that a JPEG of three channels states in its own header, if any."""
    at, segments = 2, dict[int, bytes]()
    while at + 4 <= len(stream) and stream[at] == 0xFF and stream[at + 1] != _SCAN:
        end = at + 2 + int.from_bytes(stream[at + 2 : at + 4])
        segments[stream[at + 1]], at = stream[at + 4 : end], end
    frame = next((segments[marker] for marker in _FRAMES if marker in segments), b"")
    if frame[5:6] != b"\x03":
        return None
    if (adobe := segments.get(_ADOBE, b"")).startswith(b"Adobe"):
        return "YCbCr" if any(adobe[11:12]) else "RGB"
    if frame[6::3] == b"RGB":
        return "RGB"
    is_subsampled = len(set(frame[7::3])) > 1
    return "YCbCr" if is_subsampled or segments.get(_JFIF, b"").startswith(b"JFIF") else None
