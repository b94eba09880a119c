"""Reading a tile folder: images that are already one slide's tiles, without positions."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from pgcidl._images import IMAGE_ERRORS, open_image
from pgcidl._names import TILE_SUFFIXES
from pgcidl.slides.opening import files_of
from pgcidl.slides.profiles import to_srgb
from pgcidl.slides.pyramid import Pixels, on_glass
from pgcidl.slides.reader import damaged


class TileFolder:
    """A folder of tile images, numbered in the order of their names."""

    def __init__(self, path: Path, icc: bool = False) -> None:
        self.path, self._icc = path, icc
        self._files = [file for file in files_of(path) if file.suffix.lower() in TILE_SUFFIXES]

    def __len__(self) -> int:
        return len(self._files)

    def side_px(self) -> int:
        """The tile size: the longest side in a sample, as tiles at a slide's edge may be cut."""
        sides = []
        for file in self._files[:: 1 + len(self) // 8]:
            with suppress(*IMAGE_ERRORS), open_image(file) as image:
                sides.append(max(image.size))
        if not sides:
            raise damaged(self.path.name, "its images cannot be opened")
        return max(sides)

    def read(self, index: int, side_px: int, tile_px: int) -> Pixels:
        """Read one image at `tile_px`. A small one is padded with white, to keep its scale."""
        try:
            with open_image(self._files[index]) as image:
                tile = Image.new("RGB", (max(side_px, *image.size),) * 2, "white")
                tile.paste(on_glass(image))
                convert = to_srgb(
                    image.info.get("icc_profile") if self._icc else None, self.path.name
                )
        except IMAGE_ERRORS as error:
            raise damaged(self.path.name, f"{self._files[index].name}: {error}") from error
        return convert(np.asarray(tile.resize((tile_px, tile_px), Image.Resampling.BICUBIC)))
