"""A network with its pixel normalisation: RGB bytes in, one vector per tile out."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from torch import Tensor, nn

from pgcidl._errors import PgcidlError
from pgcidl._units import TilePx
from pgcidl.encoders.spec import EncoderIdentity, EncoderSpec
from pgcidl.encoders.stages import stages_of

_BATCH_PIXELS = {"cpu": 32 * 96**2, "cuda": 256 * 96**2}  # enough to keep the device busy


class Encoder(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, spec: EncoderSpec, network: nn.Module, tile_px: TilePx) -> None:
        super().__init__()
        self.spec, self.network, self.tile_px = spec, network, tile_px
        self.register_buffer("mean", torch.tensor(spec.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(spec.std).view(3, 1, 1), persistent=False)
        self.eval()
        self.width = self.encode([np.zeros((1, tile_px, tile_px, 3), np.uint8)]).shape[1]

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @property
    def batch_size(self) -> int:
        return max(1, _BATCH_PIXELS[self.device.type] // self.tile_px**2)

    def forward(self, tiles: NDArray[np.uint8]) -> Tensor:
        """(B, P, P, 3) -> (B, D)."""
        return self.embed(self.pixels(tiles))

    def pixels(self, tiles: NDArray[np.uint8]) -> Tensor:
        """(B, P, P, 3) -> (B, 3, P, P) in [0, 1], on the device."""
        return torch.from_numpy(tiles).to(self.device).permute(0, 3, 1, 2).to(self.mean.dtype) / 255

    def embed(self, pixels: Tensor) -> Tensor:
        # By default cuDNN rounds to TF32, which is enough to move a tile to another group.
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            return self.network((pixels - self.mean) / self.std)

    def train(self, mode: bool = True) -> "Encoder":
        """Always as in evaluation, so that no tile's vector depends on its batch."""
        return super().train(False)

    def train_last(self, count: int | None) -> None:
        """Let only the last `count` stages learn, or with None all of them."""
        stages = stages_of(self.network)
        if count is not None and count > len(stages):
            raise PgcidlError(
                f"--encoder-stages is {count}, but {self.spec.name} has {len(stages)}. Lower it."
            )
        self.requires_grad_(False)
        for stage in stages[-(count or 0) :]:
            for parameter in stage:
                parameter.requires_grad_()

    def trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    @torch.no_grad()
    def encode(self, batches: Iterable[NDArray[np.uint8]]) -> Tensor:
        """All tiles' vectors, (N, D), without a graph."""
        return torch.cat([self(tiles) for tiles in batches])

    def identity(self) -> EncoderIdentity:
        """Hashes the weights as they are now."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.network.state_dict().items()):
            digest.update(name.encode())
            digest.update(tensor.cpu().contiguous().numpy().tobytes())
        spec = self.spec
        return EncoderIdentity(spec.name, digest.hexdigest(), self.width, spec.mean, spec.std)


def load_pretrained(spec: EncoderSpec, tile_px: TilePx, folder: Path | None = None) -> Encoder:
    try:
        return Encoder(spec, spec.pretrained(tile_px, folder), tile_px)
    # PyTorch and timm report weights or sizes that do not fit by all of these.
    except (RuntimeError, AssertionError, KeyError, SafetensorError) as error:
        source = f"the weights in {folder}" if folder else "its weights"
        raise PgcidlError(
            f"{spec.name} cannot run on tiles of {tile_px} px with {source} "
            f"({str(error).splitlines()[0]}). Check the weights file, or try --tile-px "
            f"{spec.tiling.tile_px}."
        ) from error
