"""timm's architectures with a repository's own settings and weights."""

from collections.abc import Mapping
from typing import Any

import timm
import torch
from timm.layers import SwiGLUPacked
from torch import Tensor, nn

from pgcidl._errors import PgcidlError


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
        if margin := round(pixels.shape[-1] * (1 - self.description.get("crop", 1)) / 2):
            pixels = pixels[:, :, margin:-margin, margin:-margin]
        if not self.description.get("with_mean"):
            return self.timm_model(pixels)
        tokens = self.timm_model.forward_features(pixels)
        return torch.cat([tokens[:, 0], tokens[:, self.timm_model.num_prefix_tokens :].mean(1)], 1)
