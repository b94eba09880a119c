"""The tissue that the quality filters left out of a slide, in the form that is stored."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pgcidl._units import Geometry
from pgcidl.slides.pyramid import Mask

REASONS = {"ink": "Pen", "blur": "Out of focus", "folds": "Folded"}  # by the layer's name
_MUCH = 0.25
_REMEDY = "Look at them with `inspect --preview`. --keep-ink, --keep-blur and --keep-folds keep it."


@dataclass(frozen=True)
class LeftOut:
    """One reason's `share` of the tissue's tiles, and all the tiles that it marks.

    `runs` has the first tile of each run and the one after its last, counted along the grid's rows.
    """

    share: float
    runs: str

    @classmethod
    def of(cls, layers: Mapping[str, Mask]) -> dict[str, "LeftOut"]:
        """Pen on bare glass is drawn, but is no share of the tissue."""
        marked = {name: layers[name] for name in REASONS if name in layers}
        lost = {name: own & layers.get(f"tissue under {name}", own) for name, own in marked.items()}
        tissue = layers["kept"].sum() + sum(own.sum() for own in lost.values())
        edges = {
            n: np.flatnonzero(np.diff(m.ravel(), prepend=False, append=False))
            for n, m in marked.items()
        }
        return {
            name: cls(round(float(own.sum() / tissue), 4), " ".join(map(str, edges[name])))
            for name, own in lost.items()
        }

    def coords(self, geometry: Geometry) -> NDArray[np.int64]:
        rows, columns = geometry.grid_shape
        edges = np.array(self.runs.split(), np.int64)
        numbers = np.flatnonzero(np.searchsorted(edges, np.arange(rows * columns), "right") % 2)
        return np.c_[numbers % columns, numbers // columns] * geometry.side_px


def notices_of(left_out: Mapping[str, LeftOut]) -> list[tuple[str, str]]:
    what = f"Slides that lose over {_MUCH:.0%} of their tissue to pen, blur or folds"
    return [(what, _REMEDY)] * (sum(own.share for own in left_out.values()) > _MUCH)
