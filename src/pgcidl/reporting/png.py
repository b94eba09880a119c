"""A quick PNG encoder for the overviews.

Pillow's and libpng's take two to ten times as long at their quickest settings: one tries every
filter on each row, and the other has plain zlib.
"""

import struct
import zlib

import imagecodecs
import numpy as np
from numpy.typing import NDArray

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_BITS = 8
_RGB = 2  # the colour type
_UP = 2  # the filter that stores each row as its difference from the one above


def png_bytes(pixels: NDArray[np.uint8]) -> bytes:
    """Encode RGB pixels (H, W, 3) without loss."""
    height, width, _ = pixels.shape
    rows = pixels.reshape(height, -1)
    filtered = np.empty((height, 1 + rows.shape[1]), np.uint8)
    filtered[:, 0] = _UP
    filtered[0, 1:] = rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    header = struct.pack(">IIBB3x", width, height, _BITS, _RGB)
    data = bytes(imagecodecs.zlibng_encode(filtered, level=1))  # type: ignore[arg-type]
    return b"".join([_SIGNATURE, _chunk(b"IHDR", header), _chunk(b"IDAT", data), _chunk(b"IEND")])


def _chunk(name: bytes, data: bytes = b"") -> bytes:
    checksum = zlib.crc32(data, zlib.crc32(name))
    return b"".join([len(data).to_bytes(4), name, data, checksum.to_bytes(4)])
