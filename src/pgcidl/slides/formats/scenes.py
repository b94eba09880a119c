"""A file of several images as one slide: each scene at its sharpest plane, side by side."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, product

import numpy as np
from PIL import Image
from scipy import ndimage

from pgcidl.slides.pyramid import DamageError, Pixels, Pyramid, Size

_NO_SCAN = re.compile(r"(?<![a-z])(macro|label|overview|preview|thumbnail)(?![a-z])", re.IGNORECASE)
_STEP_PX = 1024  # a scene starts at a multiple of this, and at least this far from the last
_SAMPLE_PX, _SAMPLES, _SURVEYED_PX = 256, 6, 4_000_000
_SCENES = "Slides with several scenes, which are laid side by side from left to right", ""
_PLANES = "Slides with several planes, of which the sharpest is used", ""
_OTHERS = "Slides with further images at another scale, which are left out", "Export them apart."


@dataclass(frozen=True)
class StoredImage:
    """What a file says of one of its images. `planes` opens it at each depth of focus."""

    name: str
    size: Size
    mpp: tuple[float, float] | None
    planes: Callable[[], Sequence[Pyramid]]


class Scenes(Pyramid):
    def __init__(self, kind: str, images: Sequence[StoredImage], close: Callable[[], None]) -> None:
        scans = [image for image in images if not _NO_SCAN.search(image.name)] or list(images)
        scans = [image for image in scans if not any(_is_reduced(image, o) for o in scans)]
        finest = min(scans, key=lambda image: (_scale(image), -math.prod(image.size)))
        chosen = [
            image for image in scans if math.isclose(_scale(image), _scale(finest), rel_tol=0.02)
        ]
        self._planes = [image.planes() for image in chosen]
        depths = [_sharpest(planes) for planes in self._planes]
        self._scenes = [planes[n] for planes, n in zip(self._planes, depths, strict=True)]
        widths = [(math.ceil(image.size[0] / _STEP_PX) + 1) * _STEP_PX for image in chosen[:-1]]
        lefts = accumulate(widths, initial=0)
        self.scenes = tuple((x, *image.size) for x, image in zip(lefts, chosen, strict=True))
        main, self._close = self._scenes[chosen.index(finest)], close
        self.format, self.stated_mpp, self.icc_profile = kind, finest.mpp, main.icc_profile
        self.factors, self.sizes = main.factors, main.sizes
        if len(chosen) > 1:
            width, height = sum(self.scenes[-1][:2]), max(image.size[1] for image in chosen)
            self.sizes = [(math.ceil(width / n), math.ceil(height / n)) for n in self.factors]
        found = (
            len(chosen) > 1,
            any(len(own) > 1 for own in self._planes),
            any(image.mpp and image not in chosen for image in scans),
        )
        self.notices = tuple(
            n for n, is_so in zip((_SCENES, _PLANES, _OTHERS), found, strict=True) if is_so
        )
        self.reading = main.reading + f" planes {depths}" * any(depths)

    def region(self, level: int, corner: tuple[int, int], size: Size) -> Image.Image | Pixels:
        if len(self._scenes) == 1:
            return self._scenes[0].region(level, corner, size)
        image, factor = Image.new("RGB", size, "white"), self.factors[level]
        for scene, (x, width, height) in zip(self._scenes, self.scenes, strict=True):
            left = max(corner[0], math.ceil(x / factor))
            right = min(corner[0] + size[0], int((x + width) / factor))
            top, bottom = corner[1], min(corner[1] + size[1], int(height / factor))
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


def _scale(image: StoredImage) -> float:
    return image.mpp[0] if image.mpp else math.inf


def _is_reduced(image: StoredImage, other: StoredImage) -> bool:
    """Whether `image` is a level of the `other`'s pyramid, which converters store as a scene."""
    factor = round(other.size[0] / image.size[0])
    misfit = np.abs(np.divide(other.size, max(1, factor)) - image.size).max()
    return factor > 1 and misfit <= 1 and _scale(image) >= _scale(other)


def _sharpest(planes: Sequence[Pyramid]) -> int:
    """The plane with the most fine detail, at a few places that have tissue."""
    if len(planes) == 1:
        return 0
    corners = _places(planes[0])
    size = min(_SAMPLE_PX, planes[0].sizes[0][0]), min(_SAMPLE_PX, planes[0].sizes[0][1])

    def detail(plane: Pyramid, corner: tuple[int, int]) -> float:
        try:
            green = np.asarray(plane.region(0, corner, size), np.float32)[..., 1]
        except DamageError:
            return 0
        return float(ndimage.gaussian_laplace(green, 1).var())

    return int(np.argmax([sum(detail(plane, at) for at in corners) for plane in planes]))


def _places(plane: Pyramid) -> list[tuple[int, int]]:
    """The darkest places of the coarsest level or, without a small one, places all over."""
    room = np.subtract(plane.sizes[0], _SAMPLE_PX).clip(0)
    shares = np.array([*product(np.linspace(0.1, 0.9, _SAMPLES), repeat=2)])
    if math.prod(plane.sizes[-1]) <= _SURVEYED_PX:
        whole = plane.resampled(len(plane.sizes) - 1, (0, 0, *plane.sizes[0]), (24, 24))
        darkest = np.argsort(whole[..., 1], None, kind="stable")[:_SAMPLES]
        shares = (np.c_[darkest % 24, darkest // 24] + 0.5) / 24
    corners = (shares * plane.sizes[0] - _SAMPLE_PX / 2).clip(0, room).astype(int)
    return [(x, y) for x, y in corners.tolist()]
