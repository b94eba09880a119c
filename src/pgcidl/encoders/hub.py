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
            f"{repository} is gated. Ask for access on its page at huggingface.co, then run "
            f"`hf auth login`. {_elsewhere(repository)}"
        ) from error
    except (errors.EntryNotFoundError, errors.HfHubHTTPError) as error:
        offline = isinstance(error, errors.LocalEntryNotFoundError)
        cause = "there is no network connection to it" if offline else str(error).strip()
        raise PgcidlError(
            f"The weights of {repository} could not be downloaded from huggingface.co: "
            f"{cause.splitlines()[0].rstrip('.')}. {_elsewhere(repository)}"
        ) from error


def _elsewhere(repository: str) -> str:
    return (
        f"Or run `hf download {repository} --local-dir FOLDER` on a machine that can, and give "
        "--encoder FOLDER."
    )
