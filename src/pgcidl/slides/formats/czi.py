"""Reading Zeiss CZI: a directory of subblocks, each a rectangle of one scene, plane and level.

OpenSlide and slideio each lack some codecs, and they differ in colours, depth and layout.
"""

import functools
import struct
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import imagecodecs
import numpy as np
from defusedxml import ElementTree
from numpy.typing import NDArray

from pgcidl._errors import SlideError
from pgcidl._images import CONVERT, check_size
from pgcidl.slides.formats.arrays import as_bytes, depth_of, rgb_order
from pgcidl.slides.formats.scenes import Scenes, StoredImage
from pgcidl.slides.pyramid import DamageError, Pixels, Point, Pyramid, Size, not_brightfield

_SEGMENT = struct.Struct("<16sq8x")  # name, allocated length
_FILE_HEADER = struct.Struct("<52xqq")  # positions of the directory and the metadata
_ENTRY = struct.Struct("<2xiqii6xi")  # pixel type, position, file part, compression, dimensions
_DIMENSION = struct.Struct("<4sii4xi")  # name, start, level-0 size, stored size
_SUBBLOCK = struct.Struct("<i4xq28xi")  # lengths of the metadata and the pixels, dimensions
_DIRECTORY_HEADER_BYTES = 128
_USUAL_HEADER_BYTES = 256  # of the metadata, and at least of a subblock
# The samples in a pixel and the bytes in a sample: Gray8, Gray16, Bgr24, Bgr48 and Bgra32.
_PIXEL_TYPES = {0: (1, 1), 1: (1, 2), 3: (3, 1), 4: (3, 2), 9: (4, 1)}
_RAW = 0
_ZSTD0 = 5
_ZSTD1 = 6
# These give red first, whatever the pixel type's name says.
_IMAGE_CODECS: dict[int, Any] = {1: imagecodecs.jpeg8_decode, 4: imagecodecs.jpegxr_decode}
_LOW_BYTES_FIRST = b"\x03\x01\x01"  # a zstd1 header: all low bytes come before all high bytes
_CACHE_BYTES = 128 * 2**20
_SAMPLED_SUBBLOCKS = 8


@dataclass(frozen=True, eq=False)
class _Subblock:
    """A directory entry. `starts` has its place in each dimension, and `extent` is at level 0."""

    position: int
    pixel_type: int
    compression: int
    starts: dict[str, int]
    extent: Size
    size: Size

    def at(self, dimensions: str) -> tuple[int, ...]:
        return tuple(self.starts.get(name, 0) for name in dimensions)

    @property
    def factor(self) -> int:
        return max(1, round(max(self.extent) / max(self.size)))

    @property
    def samples(self) -> int:
        """The samples in a pixel, or 0 for the pixel types that no brightfield camera has."""
        return _PIXEL_TYPES.get(self.pixel_type, (0, 0))[0]

    @property
    def sample_bytes(self) -> int:
        return _PIXEL_TYPES.get(self.pixel_type, (0, 0))[1]

    @property
    def decoded_bytes(self) -> int:
        return self.size[0] * self.size[1] * self.samples * self.sample_bytes


def open_czi(path: Path) -> Pyramid:
    file = _CziFile(path)
    try:
        scenes = _grouped(file.subblocks, lambda block: block.at("SB"))
        return Scenes("czi", [_scene(file, subblocks) for subblocks in scenes], file.close)
    except Exception:
        file.close()
        raise


class _CziFile:
    """An open file, which threads may share. `decoded` gives a subblock's samples, red first."""

    def __init__(self, path: Path) -> None:
        self.name = path.name
        self._bytes = path.stat().st_size
        self._file = path.open("rb")
        self._lock = threading.Lock()
        try:
            directory, metadata = _FILE_HEADER.unpack_from(self._segment(0, b"ZISRAWFILE"))
            self.subblocks = self._directory(self._segment(directory, b"ZISRAWDIRECTORY"))
            self.metadata = self._metadata(metadata)
        except Exception:
            self._file.close()
            raise
        largest = max(1, *(block.decoded_bytes for block in self.subblocks))
        self.decoded = functools.lru_cache(max(1, _CACHE_BYTES // largest))(self._decode)

    def close(self) -> None:
        self.decoded.cache_clear()
        self._file.close()

    def _segment(self, position: int, name: bytes) -> bytes:
        with self._lock:
            self._file.seek(position)
            found, length = _SEGMENT.unpack(self._file.read(_SEGMENT.size))
            if found.rstrip(b"\0") != name or length < 0:
                raise ValueError(f"it has no {name.decode()} at byte {position}")
            return self._file.read(min(length, self._bytes - position))

    def _metadata(self, position: int) -> Element:
        if not position:
            return Element("ImageDocument")
        segment = self._segment(position, b"ZISRAWMETADATA")
        length = int.from_bytes(segment[:4], "little")
        root: Element = ElementTree.fromstring(segment[_USUAL_HEADER_BYTES:][:length].rstrip(b"\0"))
        return root

    def _directory(self, segment: bytes) -> list[_Subblock]:
        subblocks = []
        offset = _DIRECTORY_HEADER_BYTES
        for _ in range(int.from_bytes(segment[:4], "little")):
            pixel_type, position, part, compression, count = _ENTRY.unpack_from(segment, offset)
            if part or compression not in (_RAW, _ZSTD0, _ZSTD1, *_IMAGE_CODECS):
                cause = "is split over several files" if part else f"has compression {compression}"
                message = f"{self.name} {cause}, which pgcidl does not read; {CONVERT}."
                raise SlideError("unsupported", message)
            first = offset + _ENTRY.size
            offset = first + count * _DIMENSION.size
            starts = {}
            extents = {}
            sizes = {}
            for label, start, length, stored in _DIMENSION.iter_unpack(segment[first:offset]):
                name = label.rstrip(b"\0").decode()
                starts[name] = start
                extents[name] = length
                sizes[name] = stored or length
            extent = extents["X"], extents["Y"]
            size = sizes["X"], sizes["Y"]
            check_size(self.name, size)
            subblocks.append(_Subblock(position, pixel_type, compression, starts, extent, size))
        if not subblocks:
            raise ValueError("it holds no image")
        return subblocks

    def _decode(self, block: _Subblock) -> NDArray[Any]:
        try:
            segment = self._segment(block.position, b"ZISRAWSUBBLOCK")
            metadata_bytes, length, count = _SUBBLOCK.unpack_from(segment)
            header_bytes = max(_USUAL_HEADER_BYTES, _SUBBLOCK.size + count * _DIMENSION.size)
            start = header_bytes + metadata_bytes
            if start + length > len(segment):
                raise ValueError("a subblock is cut off")
            return _samples(block, segment[start : start + length])
        except (ValueError, RuntimeError, IndexError, OSError, struct.error) as error:
            raise DamageError(error) from error


def _samples(block: _Subblock, data: bytes) -> NDArray[Any]:
    """Decode a subblock to (H, W, 3) in red, green and blue, or to (H, W, 1)."""
    if decode := _IMAGE_CODECS.get(block.compression):
        return np.atleast_3d(decode(data))[..., :3]
    width, height = block.size
    length = block.decoded_bytes
    if block.compression == _RAW:
        stored = np.frombuffer(data, np.uint8, length)
    else:
        header = data[: data[0]] if block.compression == _ZSTD1 else b""
        stored = np.frombuffer(imagecodecs.zstd_decode(data[len(header) :], out=length), np.uint8)
        if header == _LOW_BYTES_FIRST and block.sample_bytes == 2:
            stored = stored.reshape(2, -1).T.ravel()
    blue_first = stored.view(f"<u{block.sample_bytes}").reshape(height, width, block.samples)
    return blue_first[..., 2::-1]


def _grouped(blocks: Iterable[_Subblock], key: Callable[[_Subblock], Any]) -> list[list[_Subblock]]:
    """The subblocks that share a key, in the order of the keys."""
    groups = defaultdict(list)
    for block in blocks:
        groups[key(block)].append(block)
    return [groups[found] for found in sorted(groups)]


def _scene(file: _CziFile, subblocks: list[_Subblock]) -> StoredImage:
    """One scene, at its first time point, rotation, illumination, phase and view."""
    subblocks = _grouped(subblocks, lambda block: block.at("TRIHV"))[0]
    finest = [block for block in subblocks if block.factor == 1]
    origin = np.min([block.at("XY") for block in finest], 0)
    far_corner = np.max([np.add(block.at("XY"), block.extent) for block in finest], 0)
    width, height = (far_corner - origin).tolist()

    def planes() -> list[Pyramid]:
        colours = _colours(file, subblocks)
        shown = [block for block in subblocks if block.at("C") in colours]
        by_plane = _grouped(shown, lambda block: block.at("Z"))
        return [_Plane(file, blocks, colours, origin, (width, height)) for blocks in by_plane]

    distance = "Metadata/Scaling/Items/Distance[@Id='{}']/Value"
    across, down = (1e6 * float(file.metadata.findtext(distance.format(n)) or 0) for n in "XY")
    mpp = (across, down) if across and down else None
    return StoredImage("", (width, height), mpp, planes, may_be_level=False)


def _colours(file: _CziFile, subblocks: list[_Subblock]) -> dict[tuple[int, ...], slice]:
    """Which of red, green and blue each channel gives: the first in colour, or three grey ones."""
    channels = [blocks[0] for blocks in _grouped(subblocks, lambda block: block.at("C"))]
    for channel in channels:
        if channel.samples >= 3:
            return {channel.at("C"): slice(3)}
    if [channel.samples for channel in channels] != [1, 1, 1]:
        raise not_brightfield(file.name)
    stated = file.metadata.iterfind("Metadata/DisplaySetting/Channels/Channel/Color")
    order = rgb_order([(colour.text or "")[-6:] for colour in stated])
    return {channels[number].at("C"): slice(n, n + 1) for n, number in enumerate(order)}


class _Plane(Pyramid):
    """One scene at one depth of focus. `origin` is its corner among the file's positions."""

    reading = "czi"

    def __init__(
        self,
        file: _CziFile,
        subblocks: list[_Subblock],
        colours: dict[tuple[int, ...], slice],
        origin: NDArray[np.int64],
        size: Size,
    ) -> None:
        self._file = file
        self._colours = colours
        # Where subblocks overlap, the one with the higher mosaic index is on top.
        in_order = sorted(subblocks, key=lambda block: block.at("M"))
        levels = _grouped(in_order, lambda block: block.factor)
        # A sliver at an edge can round to a factor of its own, which is no level.
        self._levels = [level for level in levels if _area(level) >= _area(levels[0]) / 2]
        factors = [level[0].factor for level in self._levels]
        super().__init__([(max(1, size[0] // n), max(1, size[1] // n)) for n in factors], factors)
        self._boxes = []  # for each level: (subblocks, 4), in its own pixels
        for level, factor in zip(self._levels, factors, strict=True):
            corners = np.rint(([block.at("XY") for block in level] - origin) / factor).astype(int)
            self._boxes.append(np.c_[corners, corners + [block.size for block in level]])

    @functools.cached_property
    def _depth(self) -> int:
        coarsest = self._levels[-1]
        depths = []
        for block in coarsest[:: max(1, len(coarsest) // _SAMPLED_SUBBLOCKS)]:
            with suppress(DamageError):
                depths.append(depth_of(self._file.decoded(block)[::4, ::4]))
        return max(depths, default=16)

    def region(self, level: int, corner: Point, size: Size) -> Pixels:
        pixels = np.full((size[1], size[0], 3), 255, np.uint8)
        boxes = self._boxes[level] - np.tile(corner, 2)
        for index in np.flatnonzero((boxes[:, :2] < size).all(1) & (boxes[:, 2:] > 0).all(1)):
            block = self._levels[level][index]
            x, y = boxes[index, :2]
            left, top = max(x, 0), max(y, 0)
            part = self._file.decoded(block)[top - y : size[1] - y, left - x : size[0] - x]
            height, width, _ = part.shape
            depth = 8 if part.itemsize == 1 else self._depth
            colours = self._colours[block.at("C")]
            pixels[top : top + height, left : left + width, colours] = as_bytes(part, depth)
        return pixels


def _area(subblocks: Sequence[_Subblock]) -> int:
    return sum(block.extent[0] * block.extent[1] for block in subblocks)
