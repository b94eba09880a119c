"""The runs of models that can no longer be trained. They are refused, and left as they are."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pgcidl._errors import PgcidlError
from pgcidl._options import Option, as_path
from pgcidl.encoders.registry import PRESETS
from pgcidl.models.registry import RETIRED
from pgcidl.runs.folder import Run
from pgcidl.runs.layout import TARGETS_FOLDER
from pgcidl.runs.resume import run_with_results
from pgcidl.settings import TrainSettings


def refuse_retired_run(settings: TrainSettings) -> None:
    """Refuse to train into such a run, and give the command that trains it anew."""
    out = as_path(settings.out)
    folders = [out, *sorted((out / TARGETS_FOLDER).glob("*"))]
    earlier = next(filter(None, map(_retired_run, folders)), None)
    if earlier is None:
        return
    anew = replace(settings, out=f"{out}-new")
    if settings.model in RETIRED:
        anew = replace(anew, model="pgcidl")
    # The default encoder has changed, and the cached features are those of the run's own.
    if settings.encoder is None and earlier.settings["encoder"] in PRESETS:
        anew = replace(anew, encoder=earlier.settings["encoder"])
    raise PgcidlError(
        f"{_described(earlier)} To train anew, with the features that are cached, run: "
        + shlex.join(["pgcidl", "train", *_words(anew)])
    )


def refuse_retired_entry(settings: TrainSettings) -> None:
    """Refuse an entry of a comparison whose folder holds such a run."""
    if earlier := _retired_run(as_path(settings.out)):
        raise PgcidlError(
            f"{_described(earlier)} In --models, leave that entry out, or write {settings.model} "
            "for its model, which then gets a folder of its own."
        )


def _retired_run(folder: Path) -> Run | None:
    run = run_with_results(folder) if folder.is_dir() else None
    if run and run.command == "train" and run.settings["model"] in RETIRED:
        return run
    return None


def _described(run: Run) -> str:
    state = "a finished" if run.finished else "an unfinished"
    return (
        f"{run.folder} holds {state} run of {run.settings['model']}, which can no longer be "
        "trained. It is left as it is."
    )


def _words(settings: TrainSettings) -> Iterator[str]:
    """The arguments and flags that give these settings. A module from Python has none."""
    for name, declared in settings.declarations().items():
        value = getattr(settings, name)
        if value is None or value == declared.default:
            continue
        option = declared.option
        flags = (option.flag or f"--{name.replace('_', '-')}").split("/")
        if isinstance(value, bool):
            yield flags[0] if value else flags[-1]
            continue
        for text in _texts(value, option):
            yield from [text] if option.argument else [flags[0], text]


def _texts(value: object, option: Option) -> list[str]:
    if isinstance(value, str | Path | int | float):
        return [str(value)]
    if isinstance(value, Mapping):
        texts = [f"{key}={item}" for key, item in value.items()]
    elif isinstance(value, Sequence):
        texts = [str(item) for item in value]
    else:
        return []
    return texts if option.repeats else [",".join(texts)]
