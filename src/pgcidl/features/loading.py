"""Loading bags as tensors on demand, so that a cohort need not fit in memory."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pgcidl.compute.runtime import Runtime
from pgcidl.features.arrays import ALIGNMENT
from pgcidl.features.bags import BagArrays, BagFile
from pgcidl.models.bag import Bag

BagLoader = Callable[[str], Bag]
BagReader = Callable[[Sequence[str]], Iterator[Bag]]  # one pass over some bags
_ROWS_BETWEEN_SLIDES = 16  # so that no tile has a neighbour on another slide


def bag_loader(
    files: Mapping[str, BagFile], slides_of: Mapping[str, Sequence[str]], runtime: Runtime
) -> BagLoader:
    memory, device = runtime.memory, runtime.device
    return lambda name: on_device([files[slide].read(memory) for slide in slides_of[name]], device)


def one_by_one(load: BagLoader) -> BagReader:
    return partial(map, load)


def on_device(slides: Sequence[BagArrays], device: torch.device) -> Bag:
    """One bag of all these slides' tiles."""
    parts = [torch.from_numpy(slide.features) for slide in slides]
    features = parts[0].float() if len(parts) == 1 else torch.cat([part.float() for part in parts])
    if features.data_ptr() % ALIGNMENT:
        features = features.clone()
    return as_bag(features.to(device), [slide.cells for slide in slides])


def as_bag(features: Tensor, cells_by_slide: Sequence[NDArray[np.int64] | None]) -> Bag:
    """Make a bag with the slides' grids one below the other, or with none if one lacks it."""
    grids: list[NDArray[np.int64]] = []
    for cells in cells_by_slide:
        if cells is None:
            return Bag(features)
        down = grids[-1][:, 1].max() + _ROWS_BETWEEN_SLIDES - cells[:, 1].min() if grids else 0
        grids.append(cells + np.array([0, down]))
    return Bag(features, torch.from_numpy(np.concatenate(grids)).to(features.device))
