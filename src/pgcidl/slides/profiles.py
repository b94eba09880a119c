"""Converting a scanner's colours to sRGB, by the ICC profile in its file."""

import functools
import io
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageCms

from pgcidl._errors import SlideError
from pgcidl.slides.pyramid import Pixels

_PROBE = np.array([[[240, 240, 240], [230, 150, 200], [110, 50, 140], [190, 60, 70]]], np.uint8)


@functools.lru_cache(8)
def to_srgb(profile: bytes | None, name: str) -> Callable[[Pixels], Pixels]:
    if not profile:
        return np.asarray
    try:
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        # Without its cache of the last pixel, threads can share a transform.
        transform = ImageCms.buildTransform(
            own, ImageCms.createProfile("sRGB"), "RGB", "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except (OSError, ImageCms.PyCMSError) as error:
        cause = f"{name} has a colour profile that cannot be used ({error})."
        raise SlideError("corrupt", f"{cause} Leave out --icc.") from error
    return lambda pixels: np.asarray(transform.apply(Image.fromarray(pixels)))


def profile_notices(profile: bytes | None, is_used: bool, name: str) -> list[tuple[str, str]]:
    """Say if a profile is missing, or is ignored though it would change the colours."""
    if is_used:
        to_srgb(profile, name)  # so that a damaged one fails before any long work
        return [] if profile else [("Slides without a colour profile are taken to be sRGB", "")]
    matters = bool(profile) and _changes_colours(profile)
    return [("Slides whose colour profile is ignored", "To apply it, train with --icc.")] * matters


@functools.lru_cache(8)
def _changes_colours(profile: bytes) -> bool:
    try:
        return bool(np.abs(to_srgb(profile, "")(_PROBE) - _PROBE.astype(int)).max() > 2)
    except SlideError:
        return False
