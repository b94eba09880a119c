"""Reading plain images, such as PNG and JPEG, as slides."""

import threading
from pathlib import Path

from PIL import Image

from pgcidl._images import IMAGE_ERRORS, open_image
from pgcidl.slides.pyramid import DamageError, Pyramid, Size, not_brightfield, on_glass

_JPEG_FACTORS = (1, 2, 4, 8)  # JPEG decodes at these sizes directly
_MICRONS_AN_INCH = 25400


class PlainPyramid(Pyramid):
    """A plain image. It can only be decoded whole, so each level is decoded once and kept."""

    def __init__(self, path: Path) -> None:
        with open_image(path) as image:
            self.format, (width, height) = str(image.format).lower(), image.size
            if Image.getmodebase(image.mode) == "L":
                raise not_brightfield(path.name)
            self.icc_profile = image.info.get("icc_profile") if image.mode != "CMYK" else None
            if all(dpi := image.info.get("dpi", (0, 0))):
                self.stated_mpp = _MICRONS_AN_INCH / float(dpi[0]), _MICRONS_AN_INCH / float(dpi[1])
        factors = _JPEG_FACTORS if self.format == "jpeg" and min(width, height) >= 64 else (1,)
        self.factors, self.sizes = factors, [(-(-width // n), -(-height // n)) for n in factors]
        self._path, self._lock = path, threading.Lock()
        self._decoded: dict[int, Image.Image | DamageError] = {}

    def region(self, level: int, corner: tuple[int, int], size: Size) -> Image.Image:
        with self._lock:
            if level not in self._decoded:
                self._decoded[level] = self._decode(level)
        if isinstance(whole := self._decoded[level], DamageError):
            raise whole
        (x, y), image = corner, Image.new("RGB", size, "white")
        inside = x, y, max(x, min(x + size[0], whole.width)), max(y, min(y + size[1], whole.height))
        image.paste(on_glass(whole.crop(inside)))
        return image

    def _decode(self, level: int) -> Image.Image | DamageError:
        try:
            with open_image(self._path) as image:
                factor = int(self.factors[level])
                image.draft(None, (image.width // factor, image.height // factor))
                image.load()
        except IMAGE_ERRORS as error:
            return DamageError(error)
        return image

    def close(self) -> None:
        self._decoded.clear()
