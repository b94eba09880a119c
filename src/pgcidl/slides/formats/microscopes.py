"""Reading Zeiss CZI with JPEG XR, and Olympus VSI, through slideio."""

import functools
import threading
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from pgcidl.slides.formats.arrays import ArrayPyramid
from pgcidl.slides.formats.scenes import Scenes, StoredImage
from pgcidl.slides.pyramid import Pyramid, needs_extra, not_brightfield

_SMALLEST_LEVEL_PX = 512


def open_microscope_file(path: Path) -> Pyramid:
    try:
        import slideio
    except ImportError:
        raise needs_extra(path.name, "slideio") from None
    kind, lock = path.suffix[1:].lower(), threading.Lock()
    slide = slideio.open_slide(str(path), kind.upper())

    def planes(scene: Any) -> list[Pyramid]:
        if scene.num_channels != 3 or scene.get_channel_data_type(0) not in ("u1", "u2"):
            raise not_brightfield(path.name)
        sizes = [scene.size]
        while min(sizes[-1]) >= 2 * _SMALLEST_LEVEL_PX:  # slideio picks the stored level itself
            sizes.append((sizes[-1][0] // 2, sizes[-1][1] // 2))

        def read(depth: int, level: int, *block: int) -> NDArray[Any]:
            wanted = {"size": block[2:], "slices": (depth, depth + 1)}
            with lock:
                samples = scene.read_block(tuple(n << level for n in block), **wanted)
            return samples[..., ::-1] if kind == "czi" else samples  # Zeiss stores blue first

        depths = range(max(1, scene.num_z_slices))
        return [ArrayPyramid(sizes, functools.partial(read, depth)) for depth in depths]

    def described(scene: Any) -> StoredImage:
        across, down = (1e6 * metres for metres in scene.resolution)
        # A CZI scene's name starts with the file's, which may have any word in it.
        name = "" if kind == "czi" else scene.name
        mpp = (across, down) if across and down else None
        return StoredImage(name, scene.size, mpp, functools.partial(planes, scene))

    return Scenes(
        kind, [described(slide.get_scene(n)) for n in range(slide.num_scenes)], slide.close
    )
