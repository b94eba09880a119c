"""A file of several images as one slide: each scene at its sharpest plane, side by side."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, product

import numpy as np
from PIL import Image
from scipy import ndimage

from pgcidl._notices import Notice
from pgcidl.slides.pyramid import DamageError, Pixels, Point, Pyramid, Size

_NO_SCAN = re.compile(r"(?<![a-z])(macro|label|overview|preview|thumbnail)(?![a-z])", re.IGNORECASE)
_STEP_PX = 1024  # a scene starts at a multiple of this, and at least this far from the last
_SAMPLE_PX = 256
_SAMPLES = 6
_SURVEYED_PX = 4_000_000
_SCENES = Notice(
    "scenes", "Slides with several scenes, which are laid side by side from left to right"
)
_PLANES = Notice("planes", "Slides with several planes, of which the sharpest is used")
_OTHERS = Notice(
    "other_images",
    "Slides with further images at another scale, which are left out",
    "Export them apart.",
)


@dataclass(frozen=True)
class StoredImage:
    """What a file says of one of its images. `planes` opens it at each depth of focus.

    `may_be_level` is false where the format tells its scenes from its pyramid levels.
    """

    name: str
    size: Size
    mpp: tuple[float, float] | None
    planes: Callable[[], Sequence[Pyramid]]
    may_be_level: bool = True

    @property
    def scale(self) -> float:
        return self.mpp[0] if self.mpp else math.inf


class Scenes(Pyramid):
    """The scans among a file's `images` that have the finest scale, from left to right."""

    def __init__(self, kind: str, images: Sequence[StoredImage], close: Callable[[], None]) -> None:
        named = [image for image in images if not _NO_SCAN.search(image.name)] or images
        scans = [image for image in named if not (image.may_be_level and _is_reduced(image, named))]
        finest = min(scans, key=lambda image: (image.scale, -math.prod(image.size)))
        chosen = [image for image in scans if math.isclose(image.scale, finest.scale, rel_tol=0.02)]
        self._planes = [image.planes() for image in chosen]
        sharpest = [_sharpest(planes) for planes in self._planes]
        self._scenes = [planes[n] for planes, n in zip(self._planes, sharpest, strict=True)]
        self._close = close
        widths = [(math.ceil(image.size[0] / _STEP_PX) + 1) * _STEP_PX for image in chosen[:-1]]
        lefts = accumulate(widths, initial=0)
        self.scenes = tuple((x, *image.size) for x, image in zip(lefts, chosen, strict=True))
        main = self._scenes[chosen.index(finest)]
        super().__init__(main.sizes, main.factors)
        self.format = kind
        self.stated_mpp = finest.mpp
        self.icc_profile = main.icc_profile
        self.reading = f"{main.reading} planes {sharpest}" if any(sharpest) else main.reading
        if len(chosen) > 1:
            width = sum(widths) + chosen[-1].size[0]
            height = max(image.size[1] for image in chosen)
            self.sizes = [(math.ceil(width / n), math.ceil(height / n)) for n in self.factors]
            self.notices += (_SCENES,)
        if any(len(planes) > 1 for planes in self._planes):
            self.notices += (_PLANES,)
        if any(image.mpp and image not in chosen for image in scans):
            self.notices += (_OTHERS,)

    def region(self, level: int, corner: Point, size: Size) -> Image.Image | Pixels:
        if len(self._scenes) == 1:
            return self._scenes[0].region(level, corner, size)
        image = Image.new("RGB", size, "white")
        factor = self.factors[level]
        top = corner[1]
        for scene, (x, width, height) in zip(self._scenes, self.scenes, strict=True):
            left = max(corner[0], math.ceil(x / factor))
            right = min(corner[0] + size[0], int((x + width) / factor))
            bottom = min(top + size[1], int(height / factor))
            if left < right and top < bottom:
                box = left * factor - x, top * factor, right * factor - x, bottom * factor
                part = scene.resampled(scene.level_for(factor), box, (right - left, bottom - top))
                image.paste(Image.fromarray(part), (left - corner[0], 0))
        return image

    def block(self, level: int) -> Size:
        return self._scenes[0].block(level) if len(self._scenes) == 1 else super().block(level)

    def close(self) -> None:
        for planes in self._planes:
            for plane in planes:
                plane.close()
        self._close()


def _is_reduced(image: StoredImage, others: Sequence[StoredImage]) -> bool:
    """Whether `image` is a pyramid level of another, which converters store as a scene."""
    for other in others:
        factor = round(other.size[0] / image.size[0])
        misfit = np.abs(np.divide(other.size, max(1, factor)) - image.size).max()
        if factor > 1 and misfit <= 1 and image.scale >= other.scale:
            return True
    return False


def _sharpest(planes: Sequence[Pyramid]) -> int:
    """The plane with the most fine detail, at a few places that have tissue."""
    if len(planes) == 1:
        return 0
    corners = _places(planes[0])
    size = min(_SAMPLE_PX, planes[0].sizes[0][0]), min(_SAMPLE_PX, planes[0].sizes[0][1])

    def detail(plane: Pyramid, corner: Point) -> float:
        try:
            green = np.asarray(plane.region(0, corner, size), np.float32)[..., 1]
        except DamageError:
            return 0
        return float(ndimage.gaussian_laplace(green, 1).var())

    totals = [sum(detail(plane, corner) for corner in corners) for plane in planes]
    return int(np.argmax(totals))


def _places(plane: Pyramid) -> list[Point]:
    """The darkest places of the coarsest level or, without a small one, places all over."""
    room = np.subtract(plane.sizes[0], _SAMPLE_PX).clip(0)
    shares = np.array([*product(np.linspace(0.1, 0.9, _SAMPLES), repeat=2)])
    if math.prod(plane.sizes[-1]) <= _SURVEYED_PX:
        whole = plane.resampled(len(plane.sizes) - 1, (0, 0, *plane.sizes[0]), (24, 24))
        darkest = np.argsort(whole[..., 1], None, kind="stable")[:_SAMPLES]
        shares = (np.c_[darkest % 24, darkest // 24] + 0.5) / 24
    corners = (shares * plane.sizes[0] - _SAMPLE_PX / 2).clip(0, room).astype(int)
    return [(x, y) for x, y in corners.tolist()]
