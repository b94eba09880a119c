"""Finding a weights file, on the Hugging Face Hub or in a local folder."""

from pathlib import Path

from pgcidl._errors import PgcidlError

WEIGHTS_FILE = "model.safetensors"


def weights_file(repository: str, folder: Path | None) -> Path:
    """Safetensors only, so that loading weights never runs code."""
    if folder is not None:
        if not (folder / WEIGHTS_FILE).is_file():
            raise PgcidlError(
                f"{folder} has no {WEIGHTS_FILE}. Name a folder with that file from {repository}."
            )
        return folder / WEIGHTS_FILE

    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(repository, WEIGHTS_FILE))
    except errors.GatedRepoError as error:
        raise PgcidlError(
            f"{repository} is gated. Ask for access on its page at huggingface.co, "
            "then run `hf auth login`."
        ) from error
    except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
        raise PgcidlError(
            f"The weights of {repository} could not be downloaded "
            f"({str(error).strip().splitlines()[0]}). Check the network, or run "
            f"`hf download {repository}` on another machine and copy its Hugging Face cache here."
        ) from error
