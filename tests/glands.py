"""Drawn slides whose lesions are discs with a rim, and a small encoder made of tokens."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from support import LESION, STROMA, tiny_spec, write_slide, write_table
from torch import nn

from pgcidl.encoders.tokens import StageMeans

WIDTH, HEIGHT = 325, 260  # no whole number of tiles
RIM, RIM_PX = (200, 110, 120), 26
VALUES = "1=tumour,2=microenvironment,3=background"


class _Patches(nn.Conv2d):
    def forward(self, pixels):
        return super().forward(pixels).permute(0, 2, 3, 1)


def _network(tile_px):
    stages = (nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2))
    return StageMeans(_Patches(3, 8, 4, stride=4), nn.Sequential(*stages))


def token_spec():
    def pretrained(tile_px, folder):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return _network(tile_px)

    return dataclasses.replace(
        tiny_spec(), name="tiny-tokens", build=_network, pretrained=pretrained
    )


def stored_token_spec(weights):
    """The same with weights from a file, since PyTorch's random numbers may change."""

    def pretrained(tile_px, folder):
        network = _network(tile_px)
        network.load_state_dict(load_file(weights))
        return network

    return dataclasses.replace(token_spec(), pretrained=pretrained)


def lesion_of(number):
    """The centre and radius."""
    return tuple(np.random.default_rng(number).uniform((100, 95, 40), (170, 140, 60)))


def mask_of(number):
    """1 in the lesion that odd slides have, 2 in its rim, and 3 elsewhere."""
    x, y, radius = lesion_of(number)
    rows, columns = np.mgrid[:HEIGHT, :WIDTH] + 0.5
    beyond = np.hypot(columns - x, rows - y) - radius if number % 2 else np.inf * rows
    return np.select([beyond < 0, beyond < RIM_PX], [1, 2], 3).astype(np.uint8)


def picture_of(number):
    rng = np.random.default_rng(number)
    colours = np.array([STROMA, LESION, RIM, STROMA])[mask_of(number)]
    patches = rng.normal(0, 5, (HEIGHT // 5, WIDTH // 5, 3)).repeat(5, 0).repeat(5, 1)
    return (colours + patches).clip(0, 255).astype(np.uint8)


def gland_cohort(folder):
    """22 slides of 11 patients. The last six are the test split."""
    (masks := folder / "masks").mkdir()
    rows = []
    for number in range(22):
        name = f"g{number:02d}"
        write_slide(folder / "slides" / f"{name}.tiff", picture_of(number))
        Image.fromarray(mask_of(number)).save(masks / f"{name}.png")
        rows.append(
            {
                "slide_id": name,
                "label": "tumour" if number % 2 else "normal",
                "patient_id": f"p{number // 2}",
                "split": "test" if number >= 16 else "train",
            }
        )
    labels = write_table(folder / "labels.csv", rows)
    return SimpleNamespace(slides=folder / "slides", masks=masks, rows=rows, labels=labels)
