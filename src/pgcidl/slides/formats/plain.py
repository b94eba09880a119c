"""Reading plain images, such as PNG and JPEG, as slides."""

import threading
from math import ceil
from pathlib import Path

from PIL import Image

from pgcidl._images import IMAGE_ERRORS, open_image
from pgcidl.slides.pyramid import DamageError, Point, Pyramid, Size, not_brightfield, on_glass

_JPEG_FACTORS = (1, 2, 4, 8)  # JPEG decodes at these sizes directly
_MICRONS_AN_INCH = 25400


class PlainPyramid(Pyramid):
    """A plain image. It can only be decoded whole, so each level is decoded once and kept."""

    def __init__(self, path: Path) -> None:
        with open_image(path) as image:
            if Image.getmodebase(image.mode) == "L":
                raise not_brightfield(path.name)
        self.format = str(image.format).lower()
        self.icc_profile = image.info.get("icc_profile") if image.mode != "CMYK" else None
        across, down = image.info.get("dpi", (0, 0))
        if across and down:
            self.stated_mpp = _MICRONS_AN_INCH / float(across), _MICRONS_AN_INCH / float(down)
        factors = _JPEG_FACTORS if self.format == "jpeg" and min(image.size) >= 64 else (1,)
        sizes = [(ceil(image.width / n), ceil(image.height / n)) for n in factors]
        super().__init__(sizes, factors)
        self._path = path
        self._lock = threading.Lock()
        self._decoded: dict[int, Image.Image | DamageError] = {}

    def region(self, level: int, corner: Point, size: Size) -> Image.Image:
        with self._lock:
            if level not in self._decoded:
                self._decoded[level] = self._decode(level)
        whole = self._decoded[level]
        if isinstance(whole, DamageError):
            raise whole
        x, y = corner
        inside = x, y, max(x, min(x + size[0], whole.width)), max(y, min(y + size[1], whole.height))
        image = Image.new("RGB", size, "white")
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
