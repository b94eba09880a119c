"""Correcting a slide's colours: to sRGB by its ICC profile, and its stain to a fixed reference."""

import functools
import io
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from pgcidl._errors import SlideError
from pgcidl._notices import Notice
from pgcidl._units import StainMethod
from pgcidl.slides.pyramid import Pixels

_Values = NDArray[np.float64]

_GLASS = np.log(240 / 255)
_MIN_DENSITY = 0.15
_MIN_PIXELS = 100
_MAX_PIXELS = 200_000
_MAX_GAIN = 4  # a slide of one flat colour must not have its noise blown up
# The usual reference for Macenko's method: haematoxylin and eosin, and their high amounts.
_STAINS = np.array([[0.5626, 0.7201, 0.4062], [0.2159, 0.8012, 0.5581]])
_AMOUNTS = np.array([1.9705, 1.0308])
# Reinhard's colour space, and the mean and spread in it of OpenSlide's test slide CMU-1.
_CONES = np.array([[0.3811, 0.5783, 0.0402], [0.1967, 0.7244, 0.0782], [0.0241, 0.1288, 0.8444]]).T
_OPPONENTS = (np.array([[1, 1, 1], [1, 1, -2], [1, -1, 0]]) / np.sqrt([[3], [6], [2]])).T
_MEAN = np.array([-1.464, -0.150, 0.058])
_SPREAD = np.array([0.836, 0.155, 0.039])
# Glass, eosin, haematoxylin and blood, on which a colour profile is tried.
_PROBE = np.array([[[240, 240, 240], [230, 150, 200], [110, 50, 140], [190, 60, 70]]], np.uint8)


@dataclass(frozen=True)
class StainMap:
    """One slide's stain normalisation: log colour -> log colour · `matrix` + `offset`."""

    method: StainMethod
    matrix: list[list[float]] = field(hash=False)
    offset: list[float] = field(hash=False)

    def __call__(self, pixels: Pixels) -> Pixels:
        basis = _CONES if self.method == "reinhard" else np.eye(3)
        logs = _logs(pixels, basis) @ np.array(self.matrix) + self.offset
        return np.rint(255 * np.exp(logs) @ np.linalg.inv(basis)).clip(0, 255).astype(np.uint8)


def fit_stain(method: StainMethod, sample: Pixels) -> StainMap:
    """Fit a normalisation to sample tiles. With hardly any stained pixel, it changes nothing."""
    pixels = sample.reshape(-1, 3)
    pixels = pixels[:: 1 + len(pixels) // _MAX_PIXELS]
    densities = _GLASS - _logs(pixels, np.eye(3))
    stained = densities.max(1) > _MIN_DENSITY
    if stained.sum() < _MIN_PIXELS:
        matrix, offset = np.eye(3), np.zeros(3)
    elif method == "macenko":
        matrix, offset = _macenko(densities[stained])
    else:
        matrix, offset = _reinhard(pixels[stained])
    return StainMap(method, matrix.tolist(), offset.tolist())


def _macenko(densities: _Values) -> tuple[_Values, _Values]:
    """Fit by Macenko et al., ISBI 2009: stains are the extreme directions of optical density."""
    # Where one channel is nearly clear, rounding decides a pixel's direction.
    dense = densities[densities.min(1) > _MIN_DENSITY]
    dense = dense if len(dense) >= _MIN_PIXELS else densities
    plane = np.linalg.eigh(dense.T @ dense)[1][:, [2, 1]]
    plane[:, 0] *= np.sign(plane[:, 0].sum())
    along, across = (dense @ plane).T
    angles = np.percentile(np.arctan2(across, along), [1, 99])
    stains = np.c_[np.cos(angles), np.sin(angles)] @ plane.T
    unmix = np.linalg.pinv(stains[np.argsort(-stains[:, 0])], 1e-3)  # haematoxylin absorbs more red
    high = np.percentile(densities @ unmix, 99, axis=0)
    matrix = unmix * _gains(_AMOUNTS, high) @ _STAINS
    return matrix, _GLASS * (1 - matrix.sum(0))


def _reinhard(pixels: Pixels) -> tuple[_Values, _Values]:
    """Fit by Reinhard et al., IEEE CG&A 2001: match the mean and spread of opponent channels."""
    values = _logs(pixels, _CONES) @ _OPPONENTS
    gains = _gains(_SPREAD, values.std(0))
    return _OPPONENTS * gains @ _OPPONENTS.T, (_MEAN - gains * values.mean(0)) @ _OPPONENTS.T


def _gains(wanted: _Values, found: _Values) -> _Values:
    return wanted / np.maximum(found, wanted / _MAX_GAIN)


def _logs(pixels: Pixels, basis: _Values) -> _Values:
    return np.log(np.maximum(pixels, 1) / 255 @ basis)


@functools.lru_cache(8)
def to_srgb(profile: bytes | None, name: str) -> Callable[[Pixels], Pixels]:
    """A function that converts the colours of the slide `name` by its ICC profile, if any."""
    if not profile:
        return np.asarray
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        # Without its cache of the last pixel, threads can share a transform.
        transform = ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), "RGB", "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, ImageCms.PyCMSError) as error:
        cause = f"{name} has a colour profile that cannot be used ({error})."
        raise SlideError("corrupt", f"{cause} Leave out --icc.") from error
    return lambda pixels: np.asarray(transform.apply(Image.fromarray(pixels)))


def profile_notices(profile: bytes | None, is_used: bool, name: str) -> list[Notice]:
    """Say if a profile is missing, or is ignored though it would change the colours."""
    if is_used:
        to_srgb(profile, name)  # so that a damaged one fails before any long work
        text = "Slides without a colour profile are taken to be sRGB"
        return [] if profile else [Notice("no_profile", text)]
    if profile and _changes_colours(profile):
        text = "Slides whose colour profile is ignored"
        return [Notice("profile_ignored", text, "To apply it, train with --icc.")]
    return []


@functools.lru_cache(8)
def _changes_colours(profile: bytes) -> bool:
    try:
        return bool(np.abs(to_srgb(profile, "")(_PROBE) - _PROBE.astype(int)).max() > 2)
    except SlideError:
        return False
