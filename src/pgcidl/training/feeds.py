"""Bags by slide id, read each time they are needed, so that a cohort need not fit in memory."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pgcidl.features.bags import BagArrays, BagFile
from pgcidl.models.contract import Bag

Feed = Callable[[str], Bag]


def feed_from(files: Mapping[str, BagFile], device: torch.device) -> Feed:
    return lambda slide_id: on_device(files[slide_id].read(), device)


def on_device(stored: BagArrays, device: torch.device) -> Bag:
    return as_bag(torch.from_numpy(stored.features).to(device), stored.cells)


def as_bag(features: Tensor, cells: NDArray[np.int64] | None) -> Bag:
    return Bag(features, None if cells is None else torch.from_numpy(cells).to(features.device))
