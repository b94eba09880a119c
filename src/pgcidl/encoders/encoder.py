"""The `Encoder` class, and loading one with its pretrained weights."""

import hashlib
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from torch import Tensor, nn

from pgcidl._errors import PgcidlError
from pgcidl._units import TilePx
from pgcidl.encoders.spec import MAX_WIDTH, EncoderIdentity, EncoderSpec

# The pixels in a batch: enough to keep the device busy.
_BATCH_PIXELS = {"cpu": 32 * 96**2, "mps": 128 * 96**2, "cuda": 256 * 96**2}
# The libraries report weights or sizes that do not fit by all of these.
_LOAD_ERRORS = RuntimeError, AssertionError, KeyError, TypeError, ValueError, SafetensorError
_CAUSE_CHARACTERS = 200  # of each line of a library's message


@contextmanager
def exact_float32() -> Iterator[None]:
    """Keep float32 from being rounded to TF32 or bfloat16, and then restore the caller's settings.

    cuDNN rounds by default, which can move a tile to another group. All threads share these
    settings, so only those that differ are touched, and a nested use touches none.
    """
    backends: Any = torch.backends
    has_levels = hasattr(backends, "fp32_precision")  # from PyTorch 2.9
    with ExitStack() as restoring:

        def hold(owner: Any, name: str, value: object) -> None:
            if getattr(owner, name) != value:
                restoring.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)

        hold(backends.cudnn, "enabled", True)
        hold(backends.cudnn, "benchmark", False)
        hold(backends.cudnn, "deterministic", True)
        products = [backends.cuda.matmul, backends.mkldnn.matmul] if has_levels else []
        with suppress(RuntimeError):  # the older setting cannot be read beside the newer ones
            if (older := torch.get_float32_matmul_precision()) != "highest":
                for level in products:
                    restoring.callback(setattr, level, "fp32_precision", level.fp32_precision)
                restoring.callback(torch.set_float32_matmul_precision, older)
                torch.set_float32_matmul_precision("highest")
        if has_levels:
            # From the top, so that a level that only inherits its value goes on inheriting.
            convolutions = backends.cudnn, backends.cudnn.conv, backends.mkldnn.conv
            for level in (backends, *convolutions, *products):
                hold(level, "fp32_precision", "ieee")
        else:
            hold(backends.cudnn, "allow_tf32", False)
        yield


class Encoder(nn.Module):
    """A network with its pixel normalisation: RGB bytes in, `width` values for each tile out."""

    def __init__(self, spec: EncoderSpec, network: nn.Module, tile_px: TilePx) -> None:
        super().__init__()
        self.spec = spec
        self.network = network
        self.tile_px = tile_px
        self.mean = nn.Buffer(torch.tensor(spec.mean).view(3, 1, 1), persistent=False)
        self.std = nn.Buffer(torch.tensor(spec.std).view(3, 1, 1), persistent=False)
        self.eval()
        with torch.no_grad():
            vectors = self(np.zeros((1, tile_px, tile_px, 3), np.uint8))
        if not isinstance(vectors, Tensor) or vectors.ndim != 2 or len(vectors) != 1:
            found = tuple(vectors.shape) if isinstance(vectors, Tensor) else type(vectors).__name__
            raise PgcidlError(
                f"{spec.name} must give one vector for each tile, but for one tile it gave "
                f"{found}. Wrap it in a module that pools its output, and give that as `encoder`."
            )
        self.width = vectors.shape[1]
        if self.width > MAX_WIDTH:
            raise PgcidlError(
                f"{spec.name} gives {self.width:,} values for each tile, and the limit is "
                f"{MAX_WIDTH:,}. Wrap it in a module that pools them, and give that as `encoder`."
            )

    @property
    def description(self) -> dict[str, Any] | None:
        """The config that rebuilds the network, or None if its name is enough."""
        return None if self.spec.is_module else getattr(self.network, "description", None)

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @property
    def batch_size(self) -> int:
        return max(1, _BATCH_PIXELS[self.device.type] // self.tile_px**2)

    def forward(self, tiles: NDArray[np.uint8]) -> Tensor:
        """Encode a batch of RGB bytes: (B, P, P, 3) -> (B, D)."""
        return self.embed(self.pixels(tiles))

    def pixels(self, tiles: NDArray[np.uint8]) -> Tensor:
        """Copy bytes (B, P, P, 3) to the device, and there make them (B, 3, P, P) in [0, 1]."""
        held = torch.from_numpy(tiles)
        if self.device.type == "cuda":
            held = held.pin_memory().to(self.device, non_blocking=True)
        return held.to(self.device).permute(0, 3, 1, 2).to(self.mean.dtype) / 255

    def normalised(self, pixels: Tensor) -> Tensor:
        """Pixels in [0, 1] as the network takes them."""
        return (pixels - self.mean) / self.std

    def embed(self, pixels: Tensor) -> Tensor:
        with exact_float32():
            return self.network(self.normalised(pixels))

    def train(self, mode: bool = True) -> "Encoder":
        """Stay in evaluation mode, so that no tile's vector depends on its batch."""
        return super().train(False)

    def train_last(self, count: int | None) -> None:
        """Freeze all but the last `count` stages. With None, all stages train."""
        stages = _stages_of(self.network)
        if count is not None and count > len(stages):
            raise PgcidlError(
                f"--encoder-stages is {count}, but {self.spec.name} has {len(stages)}. Lower it."
            )
        self.requires_grad_(False)
        for stage in stages[-count:] if count else stages:
            for parameter in stage:
                parameter.requires_grad_()

    def trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    @torch.no_grad()
    def encode(self, batches: Iterable[NDArray[np.uint8]]) -> Tensor:
        """All tiles' feature vectors, (N, D), computed without gradients."""
        return torch.cat([self(tiles) for tiles in batches])

    def identity(self) -> EncoderIdentity:
        """The encoder's name, width and normalisation, with a hash of its current weights."""
        digest = hashlib.sha256()
        weights = sorted(self.network.state_dict().items())
        if getattr(self.network, "renames_weights", False):
            hashes = [hashlib.sha256(_bytes(tensor)).digest() for _, tensor in weights]
            digest.update(b"".join(sorted(hashes)))
        else:
            for name, tensor in weights:
                digest.update(name.encode() + _bytes(tensor))
        spec = self.spec
        return EncoderIdentity(spec.name, digest.hexdigest(), self.width, spec.mean, spec.std)

    def code_stamp(self) -> str:
        """Hash a user's module's output for a fixed tile, as its code can change on its own."""
        if not self.spec.is_module:
            return ""
        shape = 1, self.tile_px, self.tile_px, 3
        tile = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        return hashlib.sha256(_bytes(self.encode([tile]).half())).hexdigest()


def _stages_of(network: nn.Module) -> list[list[nn.Parameter]]:
    """Group a network's parameters by stage, from the input to the output.

    The stages are timm's, which in a vision transformer are its blocks, or else the top-level
    modules. The stem belongs to the first stage, and a lone normalisation to the stage before it.
    """
    from timm.models import group_parameters

    network = getattr(network, "timm_model", network)
    if matcher := getattr(network, "group_matcher", None):
        stem, *parts = group_parameters(network, matcher(coarse=True), return_values=True).values()
    else:
        stem = list(network.parameters(recurse=False))
        parts = [list(child.parameters()) for child in network.children()]
    stages = [stem + (parts[0] if parts else [])]
    for part in parts[1:]:
        if any(parameter.ndim > 1 for parameter in part):
            stages.append(part)
        else:
            stages[-1] += part
    return stages


def _bytes(tensor: Tensor) -> bytes:
    return tensor.cpu().contiguous().numpy().tobytes()


def load_pretrained(spec: EncoderSpec, tile_px: TilePx, folder: Path | None = None) -> Encoder:
    """Build the encoder with its pretrained weights, from `folder` or else from the hub."""
    usual = spec.tiling.tile_px
    try:
        network = spec.pretrained(tile_px, folder)
    except _LOAD_ERRORS as error:
        size = "" if tile_px == usual else f" Or try --tile-px {usual}."
        raise PgcidlError(
            f"The weights could not be loaded as {spec.name}: {_cause(error)}. Check the weights "
            f"file and its config.json. For a preset's weights give --encoder NAME=FOLDER.{size}"
        ) from error
    try:
        return Encoder(spec, network, tile_px)
    except _LOAD_ERRORS as error:
        remedy = "Try another --tile-px" if tile_px == usual else f"Try --tile-px {usual}"
        raise PgcidlError(
            f"{spec.name} cannot run on tiles of {tile_px} px: {_cause(error)}. {remedy}."
        ) from error


def _cause(error: Exception) -> str:
    """The start of a library's message. PyTorch names the weights at fault after its first line."""
    if isinstance(error, KeyError):
        return f"{error} is missing"
    lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    if lines[0].startswith("Error(s) in loading"):
        lines = lines[1:]
    shortened = (textwrap.shorten(line, _CAUSE_CHARACTERS, placeholder=" …") for line in lines[:3])
    return " ".join(shortened).rstrip(".")
