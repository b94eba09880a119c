"""A model's repository, on the Hugging Face Hub or in a folder: its files, and its network."""

from __future__ import annotations

import json
import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pgcidl._errors import PgcidlError

if TYPE_CHECKING:
    from torch import Tensor, nn

WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")
CONFIG_FILE = "config.json"
Description = dict[str, Any]  # a config.json of timm or transformers, or a preset's stand-in


def weights_file(
    repository: str, folder: Path | None, names: Sequence[str] = WEIGHTS_FILES
) -> Path:
    for name in names:
        try:
            path = _file(repository, folder, name)
        except PgcidlError:  # offline, the cache cannot tell that there is no such file
            path = _cached(repository, WEIGHTS_FILES[1])
            if not path:
                raise
        if path:
            return path
    source = f" Name a folder with that file from {repository}." if folder and repository else ""
    raise PgcidlError(f"{folder or repository} has no {' or '.join(names)}.{source}")


def read_weights(
    repository: str, folder: Path | None, names: Sequence[str] = WEIGHTS_FILES
) -> dict[str, Tensor]:
    """Load a repository's state dict. Only tensors are accepted, so loading never runs code."""
    import torch
    from safetensors.torch import load_file

    path = weights_file(repository, folder, names)
    if path.name == WEIGHTS_FILES[0]:
        return load_file(path)
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except (pickle.UnpicklingError, EOFError, TypeError, ValueError) as error:
        raise PgcidlError(
            f"{path} is damaged, or holds more than tensors. Download it again, or convert it "
            f"to {WEIGHTS_FILES[0]}."
        ) from error


def read_settings(repository: str, folder: Path | None, name: str) -> dict[str, Any]:
    """Read a repository's JSON file, or return {} if there is no such file."""
    path = _file(repository, folder, name)
    try:
        return dict(json.loads(path.read_bytes())) if path else {}
    except (ValueError, TypeError) as error:
        raise PgcidlError(f"{path} is damaged. Download the model again.") from error


def read_description(repository: str, folder: Path | None) -> Description:
    """Read a repository's config.json, which must be that of timm or transformers."""
    config = read_settings(repository, folder, CONFIG_FILE)
    if not config.keys() & {"architecture", "model_type"}:
        raise PgcidlError(
            f"{folder or repository} has no {CONFIG_FILE} of timm or transformers. For a preset's "
            "weights give --encoder NAME=FOLDER, or load the model in Python and give it as "
            "`encoder`."
        )
    if "architecture" in config and "global_pool" in config:
        config["model_args"] = {"global_pool": config["global_pool"]} | config.get("model_args", {})
    return {key: value for key, value in config.items() if key != "_name_or_path"}


def read_card(repository: str, folder: Path | None) -> str:
    """A repository's README.md, or "" if it has none or that cannot be fetched."""
    with suppress(PgcidlError, OSError):
        if path := _file(repository, folder, "README.md"):
            return path.read_text("utf-8", "replace")
    return ""


def network_from(
    description: Description, weights: Mapping[str, Tensor] | None = None
) -> nn.Module:
    """Build a timm or transformers network. Its `description` is stored with trained weights."""
    if description.get("conch"):
        from pgcidl.encoders.conch import ConchNetwork

        return ConchNetwork(description, weights)
    if "architecture" in description:
        from pgcidl.encoders.timm_networks import TimmNetwork

        return TimmNetwork(description, weights)
    from pgcidl.encoders.transformers_network import TransformersNetwork

    return TransformersNetwork(description, weights)


def _file(repository: str, folder: Path | None, name: str) -> Path | None:
    """The local path of a repository's file, downloaded if need be, or None if it has none."""
    if folder is not None:
        return folder / name if (folder / name).is_file() else None

    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(repository, name))
    except errors.HFValidationError as error:
        raise PgcidlError(f"{repository!r} is no repository name. Write hf:OWNER/NAME.") from error
    except errors.GatedRepoError as error:
        raise PgcidlError(
            f"{repository} is gated. Ask for access on its page at huggingface.co, then run "
            f"`hf auth login`. {_elsewhere(repository)}"
        ) from error
    except errors.LocalEntryNotFoundError as error:
        if try_to_load_from_cache(repository, name) is not None:  # it is known not to exist
            return None
        refusal = isinstance(error.__cause__, errors.HfHubHTTPError)
        cause = str(error.__cause__) if refusal else "there is no network connection to it"
        raise _not_downloaded(repository, cause) from error
    except errors.EntryNotFoundError:
        return None
    except errors.HfHubHTTPError as error:
        raise _not_downloaded(repository, str(error)) from error


def _cached(repository: str, name: str) -> Path | None:
    from huggingface_hub import errors, try_to_load_from_cache

    with suppress(errors.HFValidationError):
        path = try_to_load_from_cache(repository, name)
        return Path(path) if isinstance(path, str) else None
    return None


def _not_downloaded(repository: str, cause: str) -> PgcidlError:
    return PgcidlError(
        f"The weights of {repository} could not be downloaded from huggingface.co: "
        f"{cause.strip().splitlines()[0].rstrip('.:')}. {_elsewhere(repository)}"
    )


def _elsewhere(repository: str) -> str:
    return (
        f"Or run `hf download {repository} --local-dir FOLDER` on a machine that can, and give "
        "--encoder FOLDER, or for a preset --encoder NAME=FOLDER."
    )
