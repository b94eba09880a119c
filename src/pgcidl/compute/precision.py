"""Choosing the precision of features: the fastest whose results stay close to float32's."""

import numpy as np
import torch
from PIL import Image

from pgcidl.compute.hardware import cpu_bfloat16_fallback, log_fallback
from pgcidl.compute.pipeline import Replica
from pgcidl.encoders.encoder import Encoder
from pgcidl.slides.pyramid import Pixels
from pgcidl.slides.synthetic import draw_slide

FULL = "float32"
MIN_COSINE = 0.995
_TRIAL_TILES, _TRIAL_UM = 12, 96


def fastest_precision(device: torch.device) -> str:
    """The name of the fastest floating-point type that the device has instructions for."""
    if device.type == "cuda":  # tensor cores came with compute capability 7, and bfloat16 with 8
        major = torch.cuda.get_device_capability(device)[0]
        return "bfloat16" if major >= 8 else "float16" if major >= 7 else FULL
    if device.type == "mps":
        return "float16"
    return FULL if cpu_bfloat16_fallback() else "bfloat16"


def fidelity(encoder: Encoder, device: torch.device, precision: str) -> float:
    """The mean cosine with float32's features, on synthetic tiles so that no cohort affects it."""
    tiles = drawn_tiles(encoder.tile_px)
    try:
        lower = torch.from_numpy(Replica(encoder, device, precision)(tiles))
    except RuntimeError as error:  # a layer that lacks this precision
        log_fallback(precision, error)
        return 0.0
    full = encoder.encode(np.array_split(tiles, _TRIAL_TILES // 4)).cpu()
    return float(torch.cosine_similarity(lower, full).nan_to_num().mean())


def drawn_tiles(tile_px: int) -> Pixels:
    slide = Image.fromarray(draw_slide(rng := np.random.default_rng(0), lesion=True))
    corners = rng.uniform(0.25, 0.65, (_TRIAL_TILES, 2)) * slide.size
    boxes = np.hstack([corners, corners + _TRIAL_UM]).round().tolist()
    return np.array([slide.resize((tile_px, tile_px), box=tuple(box)) for box in boxes])
