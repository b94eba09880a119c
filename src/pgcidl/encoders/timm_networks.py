"""timm's architectures with a repository's own settings and weights."""

import math
from collections.abc import Mapping
from typing import Any

import timm
import torch
from timm.layers import SwiGLUPacked
from torch import Tensor, nn

from pgcidl._errors import PgcidlError
from pgcidl.encoders.tokens import Tokens, as_grid, timm_tokens


class TimmNetwork(nn.Module):
    """A timm model without its classifier: (B, 3, P, P) -> (B, D).

    `description` has the `architecture` and `model_args` of timm's config.json.

    A preset may add `swiglu`; `crop`, the share of the tile's side that the model sees; and
    `with_mean`, which joins the mean of the patch tokens to the class token.
    """

    def __init__(
        self, description: dict[str, Any], weights: Mapping[str, Tensor] | None = None
    ) -> None:
        super().__init__()
        self.description, architecture = description, description["architecture"]
        if not timm.is_model(architecture) or ":" in architecture:
            raise PgcidlError(f"timm has no architecture named {architecture!r}. Upgrade timm.")
        settings = description.get("model_args", {}) | {"pretrained": False, "num_classes": 0}
        if "checkpoint_path" in settings:
            raise PgcidlError("The model's config.json names another file to load. Remove that.")
        if (stated := description.get("pretrained_cfg", description)).get("fixed_input_size"):
            settings.setdefault("img_size", tuple(stated["input_size"][-2:]))
        if description.get("swiglu"):
            settings |= {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
        model: Any = timm.create_model(architecture, **settings)
        self.timm_model = model
        if weights is not None:
            heads = model.pretrained_cfg.get("classifier") or ()
            prefixes = tuple(f"{name}." for name in ([heads] if isinstance(heads, str) else heads))
            model.load_state_dict(
                {name: tensor for name, tensor in weights.items() if not name.startswith(prefixes)}
            )

    def forward(self, pixels: Tensor) -> Tensor:
        if self.description.get("with_mean"):
            return self._class_and_mean(self.timm_model.forward_features(self._cropped(pixels)))
        return self.timm_model(self._cropped(pixels))

    def with_tokens(self, pixels: Tensor) -> Tokens:
        seen = self._cropped(pixels)
        if self.description.get("with_mean"):
            sequence = self.timm_model.forward_features(seen)
            side = math.isqrt(sequence.shape[1] - self.timm_model.num_prefix_tokens)
            vectors = self._class_and_mean(sequence)
            grid = as_grid(sequence, side).repeat(1, 1, 1, 2)
        else:
            vectors, grid = timm_tokens(self.timm_model, seen)
        unseen = round(grid.shape[1] * (pixels.shape[-1] / seen.shape[-1] - 1) / 2)
        return Tokens(vectors, _with_rim(grid, unseen))

    def _cropped(self, pixels: Tensor) -> Tensor:
        margin = round(pixels.shape[-1] * (1 - self.description.get("crop", 1)) / 2)
        return pixels[:, :, margin:-margin, margin:-margin] if margin else pixels

    def _class_and_mean(self, sequence: Tensor) -> Tensor:
        patches = sequence[:, self.timm_model.num_prefix_tokens :]
        return torch.cat([sequence[:, 0], patches.mean(1)], 1)


def _with_rim(grid: Tensor, width: int) -> Tensor:
    """Repeat the outer tokens of a grid (B, h, w, D) over the rim that a crop has cut off."""
    for axis in (1, 2) if width else ():
        first = grid.narrow(axis, 0, 1)
        last = grid.narrow(axis, -1, 1)
        grid = torch.cat([first] * width + [grid] + [last] * width, axis)
    return grid
