"""`pgcidl train`."""

from collections.abc import Mapping, Sequence

from pgcidl._console import Warnings
from pgcidl.training.recipes import Precision, RecipeName, SecondPass
from pgcidl.workflows._arguments import (
    Count,
    EncoderChoice,
    Inputs,
    Maps,
    Mpp,
    PathLike,
    Rate,
    Seed,
    Share,
    TileSide,
    TileUm,
    as_names,
    as_path,
    checked,
)
from pgcidl.workflows._gathering import Given, gather
from pgcidl.workflows._result import Result
from pgcidl.workflows._run_folder import check_out_folder
from pgcidl.workflows._runtime import running_on
from pgcidl.workflows._source import open_source
from pgcidl.workflows._study import DEFAULT_FOLDS, participants
from pgcidl.workflows._torchrun import shared
from pgcidl.workflows._training import ModelChoice, Protocol, Training, announce, check_request


@checked
@shared
def train(
    inputs: Inputs,
    labels: Inputs | None,
    out: PathLike,
    *,
    slide_column: str | None = None,
    label_column: str | None = None,
    patient_column: str | None = None,
    site_column: str | None = None,
    tile_folders: bool = False,
    masks: PathLike | None = None,
    keep_ink: bool = False,
    model: str = "pgcidl",
    model_options: Mapping[str, object] | None = None,
    encoder: EncoderChoice | None = None,
    end_to_end: bool = False,
    recipe: RecipeName | None = None,
    second_pass: SecondPass | None = None,
    encoder_stages: Count | None = None,
    encoder_lr: Rate | None = None,
    head_lr: Rate | None = None,
    slides_per_step: Count | None = None,
    augment: bool | None = None,
    precision: Precision | None = None,
    tile_um: TileUm | None = None,
    tile_px: TileSide | None = None,
    slide_mpp: Mpp | None = None,
    classes: str | Sequence[str] | None = None,
    normal_class: str | None = None,
    folds: Count | None = None,
    epochs: Count | None = None,
    seed: Seed = 0,
    error_rate: Share = 0.1,
    sensitivity: Share | None = None,
    maps: Maps = "all",
    device: str = "auto",
    workers: Count | None = None,
    cache: PathLike | None = None,
) -> Result:
    """Train on labelled slides or feature files; write the model, held-out metrics and maps.

    The arguments are the options of `pgcidl train`. The same call again resumes `out`. With
    no `labels`, each slide's folder is its class.
    """
    arguments = dict(locals())
    given, out, warnings = Given.among(arguments), as_path(out), Warnings()
    choice = ModelChoice.of(model, model_options or {}, end_to_end, epochs, arguments)
    fold_count = folds or (1 if end_to_end else DEFAULT_FOLDS)
    protocol = Protocol(
        slide_mpp, as_names(classes), normal_class, fold_count, seed, maps, error_rate, sensitivity
    )
    with running_on(device, workers, cache) as runtime:
        everything = gather(given, warnings, need_labels=True, prefer_pixels=end_to_end)
        cases = participants(everything, protocol.classes, warnings)
        check_request(cases, folds, end_to_end, warnings)
        source = open_source(cases, encoder, tile_um, tile_px, keep_ink, runtime, warnings)
        training = Training(choice, protocol, source, cases, everything, out)
        check_out_folder(out, "train", training.settings)
        source.survey(cases, runtime, warnings)
        with warnings.noting_fault():
            announce(protocol.plan(cases, warnings), cases)
        return training.run(runtime, warnings)
