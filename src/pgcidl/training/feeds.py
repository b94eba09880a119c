"""Bags by slide id, read each time they are needed, so that a cohort need not fit in memory."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pgcidl.features.file import read_bag, read_header
from pgcidl.models.contract import Bag

Feed = Callable[[str], Bag]


def feed_from(files: Mapping[str, Path], device: torch.device) -> Feed:
    sides_px = {name: read_header(path).geometry.side_px for name, path in files.items()}

    def bag(slide_id: str) -> Bag:
        features, coords = read_bag(files[slide_id])
        return as_bag(torch.from_numpy(features).to(device), coords, sides_px[slide_id])

    return bag


def as_bag(features: Tensor, coords: NDArray[np.int64], side_px: int) -> Bag:
    return Bag(features, torch.from_numpy(coords // side_px).to(features.device))
