"""A fine map, and its three files in a slide's folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image, ImageColor

from pgcidl._atomic import atomic_path
from pgcidl._errors import PgcidlError
from pgcidl._images import IMAGE_ERRORS, open_image
from pgcidl.fine.raster import Plane

FACTORS_FILE = "fine-factors.png"
_SCORES_FILE = "fine-scores.tiff"
_CONTRIBUTIONS_FILE = "fine-contributions.tiff"
# The values of a raster of factors. A factor's index is one less.
NOT_ANALYSED, TUMOUR, MICROENVIRONMENT, OTHER = range(4)
Labels = NDArray[np.uint8]


@dataclass(frozen=True)
class FineMap:
    """Each cell's factor and heatmap score (H, W), and its contributions (outputs, H, W).

    `weights` (3,) are the factors' shares of the decision, where the cells give their own. A map
    that is read back lacks those, and has its `contributions` only if they are asked for.
    """

    factors: Labels
    scores: Plane
    contributions: Plane | None = None
    weights: NDArray[np.float64] | None = None

    def write(self, folder: Path, colours: tuple[str, str, str]) -> None:
        picture = Image.fromarray(self.factors)
        picture.putpalette(np.ravel([(0, 0, 0), *map(ImageColor.getrgb, colours)]).tolist())
        with atomic_path(folder / FACTORS_FILE) as partial:
            picture.save(partial, "PNG", transparency=NOT_ANALYSED)
        _write_planes(folder / _SCORES_FILE, self.scores)
        _write_planes(folder / _CONTRIBUTIONS_FILE, self.contributions)

    @classmethod
    def read(cls, folder: Path, with_contributions: bool = False) -> Self:
        try:
            with open_image(folder / FACTORS_FILE) as picture:
                factors = np.asarray(picture)
            scores = tifffile.imread(folder / _SCORES_FILE)
            if factors.shape != scores.shape or factors.max() > OTHER:
                raise ValueError("the factors do not fit the scores")
            contributions = None
            if with_contributions:
                planes = tifffile.imread(folder / _CONTRIBUTIONS_FILE)
                contributions = planes.reshape(-1, *scores.shape)
        except (*IMAGE_ERRORS, RuntimeError) as error:
            raise PgcidlError(
                f"The fine map in {folder} is not as pgcidl wrote it ({error}). Restore it, or "
                "predict again."
            ) from error
        return cls(factors, scores, contributions)


def _write_planes(path: Path, planes: Plane | None) -> None:
    with atomic_path(path) as file:
        tifffile.imwrite(
            file, planes, photometric="minisblack", compression="zlib", compressionargs={"level": 1}
        )
