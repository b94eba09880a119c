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

    A preset may add `swiglu`; `crop`, the share of the tile's side that the model sees;
    `with_mean`, which joins the mean of the patch tokens to the class token; and `without`, the
    name of a last stage that is cut off.
    """

    def __init__(
        self, description: dict[str, Any], weights: Mapping[str, Tensor] | None = None
    ) -> None:
        super().__init__()
        architecture = description["architecture"]
        if not timm.is_model(architecture) or ":" in architecture:
            raise PgcidlError(f"timm has no architecture named {architecture!r}. Upgrade timm.")
        if weights and timm.models.is_model_in_modules(architecture, ["vision_transformer"]):
            description = _completed(description, weights)
        self.description = description
        settings = description.get("model_args", {}) | {"pretrained": False, "num_classes": 0}
        if "checkpoint_path" in settings:
            raise PgcidlError("The model's config.json names another file to load. Remove that.")
        stated = description.get("pretrained_cfg", description)
        if stated.get("fixed_input_size"):
            settings.setdefault("img_size", tuple(stated["input_size"][-2:]))
        if description.get("swiglu"):
            settings |= {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
        if settings.get("global_pool") == "":  # it would give all tokens, so pool them as usual
            del settings["global_pool"]
        model: Any = timm.create_model(architecture, **settings)
        self.timm_model = model
        heads = model.pretrained_cfg.get("classifier") or ()
        unused = [heads] if isinstance(heads, str) else list(heads)
        if stage := description.get("without"):
            setattr(model, stage, nn.Identity())
            unused.append(stage)
        if weights is not None:
            prefixes = tuple(f"{name}." for name in unused)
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


def _completed(description: dict[str, Any], weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """A vision transformer's description, with what its weights show and a config.json omits.

    Makers ask for these settings in Python. The number of heads does not show in any shape, so
    a width or depth that differs from the config's is left to fail.
    """
    settings = dict(description.get("model_args", {}))
    if "blocks.0.ls1.gamma" in weights:
        settings.setdefault("init_values", 1e-5)
    if "reg_token" in weights:
        settings.setdefault("reg_tokens", weights["reg_token"].shape[1])
    widening = weights.get("blocks.0.mlp.fc1.weight")
    narrowing = weights.get("blocks.0.mlp.fc2.weight")
    if widening is not None and narrowing is not None and len(widening) == 2 * narrowing.shape[1]:
        # Half of the first layer gates the other half. timm rounds the ratio's product down.
        settings.setdefault("mlp_ratio", (len(widening) + 0.5) / len(narrowing))
        description = description | {"swiglu": True}
    return description | {"model_args": settings}


def _with_rim(grid: Tensor, width: int) -> Tensor:
    """Repeat the outer tokens of a grid (B, h, w, D) over the rim that a crop has cut off."""
    if not width:
        return grid
    nearest = torch.arange(-width, grid.shape[1] + width).clamp(0, grid.shape[1] - 1)
    return grid[:, nearest][:, :, nearest]
