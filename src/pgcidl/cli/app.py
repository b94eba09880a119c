"""The `pgcidl` command. Each command's parameters are named as its workflow's are."""

import io
import json
import logging
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from rich.filesize import decimal

import pgcidl
from pgcidl._errors import LeaderError, PgcidlError
from pgcidl._launch import ranks
from pgcidl.cli import options
from pgcidl.cli.output import (
    StderrHandler,
    print_comparison,
    print_findings,
    print_inspection,
    print_plan,
    print_result,
)
from pgcidl.cli.settings import merged_settings
from pgcidl.workflows._result import Result

_SOME_FAILED, _NOTHING_DONE = 1, 2

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("pgcidl"))
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train and apply whole-slide classifiers that show their reasons. For research only."""


@app.command()
def demo(
    out: options.Out = Path("pgcidl-demo"),
    device: options.Device = None,
    workers: options.Workers = None,
    cache: options.Cache = None,
) -> None:
    """Draw a small synthetic cohort, train on it, and print the report's path."""
    settings = merged_settings(locals())
    from pgcidl.workflows.demo import demo

    _conclude(demo(**settings))


@app.command()
def inspect(
    inputs: options.Inputs,
    labels: options.OptionalLabels = None,
    as_json: options.Json = False,
    preview: options.Preview = None,
    encoder: options.Encoder = None,
    tile_um: options.TileUm = None,
    tile_px: options.TilePx = None,
    keep_ink: options.KeepInk = None,
    slide_mpp: options.SlideMpp = None,
    masks: options.Masks = None,
    slide_column: options.SlideColumn = None,
    label_column: options.LabelColumn = None,
    patient_column: options.PatientColumn = None,
    site_column: options.SiteColumn = None,
    tile_folders: options.TileFolders = None,
    workers: options.Workers = None,
    config: options.Config = None,
) -> None:
    """Say what would be used, and list the problems, before any long work."""
    inspection = pgcidl.inspect(**merged_settings(locals() | {"as_json": None}))
    if as_json:
        print(json.dumps(inspection, indent=2))
    else:
        print_inspection(inspection)
    if not inspection["usable"]:
        raise typer.Exit(_NOTHING_DONE)
    if any(slide["status"] != "ok" for slide in inspection["slides"]):
        raise typer.Exit(_SOME_FAILED)


@app.command()
def extract(
    inputs: options.Inputs,
    out: options.Out,
    labels: options.OptionalLabels = None,
    encoder: options.Encoder = None,
    tile_um: options.TileUm = None,
    tile_px: options.TilePx = None,
    keep_ink: options.KeepInk = None,
    stain: options.Stain = None,
    slide_mpp: options.SlideMpp = None,
    masks: options.Masks = None,
    slide_column: options.SlideColumn = None,
    label_column: options.LabelColumn = None,
    patient_column: options.PatientColumn = None,
    site_column: options.SiteColumn = None,
    tile_folders: options.TileFolders = None,
    device: options.Device = None,
    workers: options.Workers = None,
    cache: options.Cache = None,
    precision: options.Precision = None,
    ray: options.Ray = None,
    shard: options.Shard = None,
    config: options.Config = None,
) -> None:
    """Turn slides into feature files, which train and predict take as input."""
    _conclude(pgcidl.extract(**merged_settings(locals())))


@app.command()
def train(
    inputs: options.Inputs,
    out: options.Out,
    labels: options.TrainingLabels = None,
    maps: options.Maps = None,
    dry_run: options.DryRun = None,
    model: options.Model = None,
    model_options: options.ModelOptions = None,
    end_to_end: options.EndToEnd = None,
    classes: options.Classes = None,
    normal_class: options.NormalClass = None,
    ordinal: options.Ordinal = None,
    level: options.Level = None,
    class_weighting: options.ClassWeighting = None,
    folds: options.Folds = None,
    split_by: options.SplitBy = None,
    epochs: options.Epochs = None,
    seed: options.Seed = None,
    recipe: options.Recipe = None,
    second_pass: options.SecondPass = None,
    encoder_stages: options.EncoderStages = None,
    encoder_lr: options.EncoderLr = None,
    head_lr: options.HeadLr = None,
    slides_per_step: options.SlidesPerStep = None,
    augment: options.Augment = None,
    error_rate: options.ErrorRate = None,
    sensitivity: options.Sensitivity = None,
    encoder: options.Encoder = None,
    tile_um: options.TileUm = None,
    tile_px: options.TilePx = None,
    keep_ink: options.KeepInk = None,
    stain: options.Stain = None,
    slide_mpp: options.SlideMpp = None,
    masks: options.Masks = None,
    slide_column: options.SlideColumn = None,
    label_column: options.LabelColumn = None,
    patient_column: options.PatientColumn = None,
    site_column: options.SiteColumn = None,
    tile_folders: options.TileFolders = None,
    device: options.Device = None,
    workers: options.Workers = None,
    cache: options.Cache = None,
    precision: options.Precision = None,
    ray: options.Ray = None,
    config: options.Config = None,
) -> None:
    """Train on labelled slides; write the model, held-out metrics, maps and a report."""
    settings = merged_settings(locals())
    result = pgcidl.train(labels=settings.pop("labels", None), **settings)
    _conclude(result, print_plan if result.plan else print_result)


@app.command()
def predict(
    run: options.Run,
    inputs: options.Inputs,
    out: options.Out,
    labels: options.OptionalLabels = None,
    maps: options.Maps = None,
    level: options.RunsLevel = None,
    include_seen: options.IncludeSeen = None,
    error_rate: options.ErrorRate = None,
    sensitivity: options.Sensitivity = None,
    encoder: options.EncoderFolder = None,
    slide_mpp: options.SlideMpp = None,
    masks: options.Masks = None,
    slide_column: options.SlideColumn = None,
    label_column: options.LabelColumn = None,
    patient_column: options.PatientColumn = None,
    site_column: options.SiteColumn = None,
    tile_folders: options.TileFolders = None,
    device: options.Device = None,
    workers: options.Workers = None,
    cache: options.Cache = None,
    precision: options.Precision = None,
    ray: options.Ray = None,
    shard: options.Shard = None,
    config: options.Config = None,
) -> None:
    """Apply a trained model to new slides; write predictions, maps and a report."""
    _conclude(pgcidl.predict(**merged_settings(locals())))


@app.command()
def evaluate(
    folder: options.Folder,
    labels: options.Labels,
    level: options.RunsLevel = None,
    include_seen: options.IncludeSeen = None,
    annotations: options.Annotations = None,
    tumour_classes: options.TumourClasses = None,
    slide_column: options.SlideColumn = None,
    label_column: options.LabelColumn = None,
    patient_column: options.PatientColumn = None,
    site_column: options.SiteColumn = None,
    tile_folders: options.TileFolders = None,
) -> None:
    """Score predictions against a table, and maps against outlines; refresh the report."""
    _conclude(pgcidl.evaluate(**merged_settings(locals())))


@app.command()
def compare(
    inputs: options.Inputs,
    out: options.Out,
    labels: options.TrainingLabels = None,
    models: options.Models = None,
    annotations: options.Annotations = None,
    tumour_classes: options.TumourClasses = None,
    maps: options.Maps = None,
    end_to_end: options.EndToEnd = None,
    classes: options.Classes = None,
    normal_class: options.NormalClass = None,
    ordinal: options.Ordinal = None,
    level: options.Level = None,
    class_weighting: options.ClassWeighting = None,
    folds: options.Folds = None,
    split_by: options.SplitBy = None,
    epochs: options.Epochs = None,
    seed: options.Seed = None,
    recipe: options.Recipe = None,
    second_pass: options.SecondPass = None,
    encoder_stages: options.EncoderStages = None,
    encoder_lr: options.EncoderLr = None,
    head_lr: options.HeadLr = None,
    slides_per_step: options.SlidesPerStep = None,
    augment: options.Augment = None,
    encoder: options.Encoders = None,
    tile_um: options.TileUm = None,
    tile_px: options.TilePx = None,
    keep_ink: options.KeepInk = None,
    stain: options.Stain = None,
    slide_mpp: options.SlideMpp = None,
    masks: options.Masks = None,
    slide_column: options.SlideColumn = None,
    label_column: options.LabelColumn = None,
    patient_column: options.PatientColumn = None,
    site_column: options.SiteColumn = None,
    tile_folders: options.TileFolders = None,
    device: options.Device = None,
    workers: options.Workers = None,
    cache: options.Cache = None,
    precision: options.Precision = None,
    ray: options.Ray = None,
    config: options.Config = None,
) -> None:
    """Train several models on the same splits; write a run for each, and tables and figures."""
    settings = merged_settings(locals())
    result = pgcidl.compare(labels=settings.pop("labels", None), **settings)
    _conclude(result, print_comparison)


@app.command()
def view(
    folder: options.Viewed,
    slides: options.Slides = None,
    run: options.MovedRun = None,
    port: options.Port = None,
    cache: options.Cache = None,
) -> None:
    """Zoom into the slides and their maps in a browser, ask what if, and mark the maps."""
    settings = merged_settings(locals())
    from pgcidl.viewer.server import view

    view(**settings)


@app.command()
def qupath(
    folder: options.Folder,
    out: options.Out,
    tiles: options.Tiles = None,
    crop: options.Crop = None,
) -> None:
    """Export a run's maps, with a script that adds them to a QuPath project."""
    settings = merged_settings(locals())
    from pgcidl.workflows.qupath import qupath

    _conclude(qupath(**settings))


@app.command()
def doctor(device: options.Device = None, cache: options.Cache = None) -> None:
    """Check the readers, devices, weights and speed, and say how to mend what is missing."""
    settings = merged_settings(locals())
    from pgcidl.workflows.doctor import doctor

    if not print_findings(doctor(**settings)):
        raise typer.Exit(_SOME_FAILED)


@app.command()
def cache(
    prune: options.Prune = None,
    keep_days: options.KeepDays = None,
    keep_gb: options.KeepGb = None,
    cache: options.Cache = None,
) -> None:
    """Show the size of the feature cache, or prune it."""
    settings = merged_settings(locals())
    from pgcidl.workflows import cache as workflow

    usage = workflow.cache(**settings)
    print(f"{usage.folder}: {usage.files:,} feature files, {decimal(usage.size)}")
    if prune:
        print(f"Freed {decimal(usage.freed)}.")


def _conclude(result: Result, show: Callable[[Result], None] = print_result) -> None:
    if ranks().rank:  # the first process speaks for all
        return
    show(result)
    if result.failed:
        raise typer.Exit(_SOME_FAILED)


def _stop(number: int, frame: object) -> NoReturn:
    """Ctrl-C, or a scheduler's SIGTERM. Leaving by an exception removes any half-written file."""
    if not ranks().rank:
        print("Stopped. Run the same command again to go on.", file=sys.stderr)
    sys.exit(128 + number)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console may lack the letters of an id
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("pgcidl")
    log.handlers, log.propagate = [StderrHandler()], False
    log.setLevel(logging.INFO)
    handlers = {number: signal.signal(number, _stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        app(arguments, prog_name="pgcidl")
    except LeaderError:
        pass  # failing first would have torchrun stop the leader before it says why
    except PgcidlError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(_NOTHING_DONE)
    except OSError as error:
        print(
            f"error: {error}. Check the path, its permissions and the free space, then run the "
            "same command again.",
            file=sys.stderr,
        )
        sys.exit(_NOTHING_DONE)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
