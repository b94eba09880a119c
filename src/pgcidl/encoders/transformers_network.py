"""Encoders built from the image models of the `transformers` library."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pgcidl._errors import PgcidlError
from pgcidl.encoders.tokens import Tokens, as_grid


class TransformersNetwork(nn.Module):
    """A `transformers` image model as a tile encoder: (B, 3, P, P) -> (B, D).

    The vector is CLIP's projected output, or else the class token, or else the mean over all
    positions. A preset's `with_mean` joins the mean of the patch tokens to the class token.
    Only the library's own classes are built, so no repository's code is run.
    """

    renames_weights = True  # from one version of the library to the next

    def __init__(
        self, description: dict[str, Any], weights: Mapping[str, Tensor] | None = None
    ) -> None:
        super().__init__()
        self.description = description
        self.model = _model(description, weights)
        self._has_class_token = any("cls_token" in name for name, _ in self.named_parameters())
        self._any_size = _if_taken(self.model.forward, interpolate_pos_encoding=True)

    def forward(self, pixels: Tensor) -> Tensor:
        return self._vectors(self.model(pixel_values=pixels, **self._any_size))

    def with_tokens(self, pixels: Tensor) -> Tokens:
        if self.model.config.model_type == "vit_mae":
            raise ValueError("a masked autoencoder shuffles its tokens")
        output = self.model(pixel_values=pixels, **self._any_size)
        states = output.last_hidden_state
        if states.ndim == 4:
            grid = states.permute(0, 2, 3, 1)
        else:
            registers = getattr(self.model.config, "num_register_tokens", 0)
            grid = as_grid(states, math.isqrt(states.shape[1] - registers))
        if "image_embeds" in output:
            grid = self.model.visual_projection(self.model.vision_model.post_layernorm(grid))
        if self.description.get("with_mean"):
            grid = grid.repeat(1, 1, 1, 2)
        return Tokens(self._vectors(output), grid)

    def _vectors(self, output: Any) -> Tensor:
        if "image_embeds" in output:
            return output.image_embeds
        states = output.last_hidden_state
        if states.ndim == 4:
            return states.mean((2, 3))
        if self.description.get("with_mean"):
            return torch.cat([states[:, 0], states[:, 1:].mean(1)], 1)
        return states[:, 0] if self._has_class_token else states.mean(1)

    def load_state_dict(self, state_dict: Mapping[str, Any], *_: Any, **__: Any) -> Any:
        """Load weights through the library's loader, which knows their older names."""
        weights = {name.removeprefix("model."): tensor for name, tensor in state_dict.items()}
        self.model = _model(self.description, weights)

    def group_matcher(self, coarse: bool) -> dict[str, str]:
        """Patterns for the parameter names of each stage, in timm's convention."""
        return {
            "stem": r"^model\.(?:vision_model\.)?(?:embed|pre_)",
            "blocks": r"^.*?\.(?:layer|layers|stages)\.(\d+)\.",
        }


def _model(description: dict[str, Any], weights: Mapping[str, Tensor] | None) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise PgcidlError(
            "This encoder needs the transformers library: pip install 'pgcidl[transformers]'."
        ) from error

    kind, config = _architecture(transformers, description)
    without_pooler = _if_taken(kind.__init__, add_pooling_layer=False)
    if weights is None:
        return kind(config, **without_pooler)
    # The library would list the classifier and the text tower, which are left out on purpose.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, report = kind.from_pretrained(
        None,
        config=config,
        state_dict=dict(weights),
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # its own error would point to the report that is hidden
        **without_pooler,
    )
    if mismatched := report["mismatched_keys"]:
        raise ValueError(f"the weights' shapes do not fit the config, as in {min(mismatched)}")
    if missing := [name for name in report["missing_keys"] if "num_batches" not in name]:
        raise ValueError(f"no weights for {min(missing)}")
    return model.to(torch.float32)


def _architecture(transformers: Any, description: dict[str, Any]) -> tuple[Any, Any]:
    name = description["model_type"]
    if name in transformers.CONFIG_MAPPING and "auto_map" not in description:
        config = transformers.CONFIG_MAPPING[name].from_dict(dict(description))
        if name == "clip":
            config.vision_config.projection_dim = config.projection_dim
        config = getattr(config, "vision_config", config)
        if config.model_type == "clip_vision_model":
            return transformers.CLIPVisionModelWithProjection, config
        kind = transformers.MODEL_MAPPING.get(type(config), None)
        if getattr(kind, "main_input_name", "") == "pixel_values":
            return kind, config
    raise PgcidlError(
        f"A model of the type {name!r} is no image encoder that transformers has built in, and "
        "pgcidl runs no repository's code. For a preset's weights give --encoder NAME=FOLDER, or "
        "load the model in Python and give it as `encoder`."
    )


def _if_taken(function: Any, **arguments: bool) -> dict[str, bool]:
    """Those of the keyword `arguments` that `function` accepts."""
    taken = inspect.signature(function).parameters
    return {name: value for name, value in arguments.items() if name in taken}
