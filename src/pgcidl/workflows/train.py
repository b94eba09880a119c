"""`pgcidl train`."""

from collections.abc import Mapping, Sequence

from pgcidl._console import Warnings
from pgcidl._units import StainMethod
from pgcidl.dataset.splits import SplitBy
from pgcidl.dataset.tables.rows import Level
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
    TileOptions,
    TileSide,
    TileUm,
    as_path,
    checked,
)
from pgcidl.workflows._cases import failures
from pgcidl.workflows._gathering import Given, gather
from pgcidl.workflows._planning import plan_of
from pgcidl.workflows._result import Result
from pgcidl.workflows._run_folder import check_out_folder
from pgcidl.workflows._runtime import Machine, running_on
from pgcidl.workflows._source import open_source
from pgcidl.workflows._torchrun import shared
from pgcidl.workflows._training import ModelChoice, Protocol, Training, check_request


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
    stain: StainMethod | None = None,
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
    ordinal: bool = False,
    level: Level = "slide",
    class_weighting: bool = False,
    folds: Count | None = None,
    split_by: SplitBy = "patient",
    epochs: Count | None = None,
    seed: Seed = 0,
    error_rate: Share = 0.1,
    sensitivity: Share | None = None,
    maps: Maps = "all",
    dry_run: bool = False,
    device: str = "auto",
    workers: Count | None = None,
    cache: PathLike | None = None,
    ray: str | None = None,
) -> Result:
    """Train on labelled slides or feature files; write the model, held-out metrics and maps.

    The arguments are the options of `pgcidl train`. The same call again resumes `out`. With
    no `labels`, each slide's folder is its class.
    """
    arguments = dict(locals())
    given, out, warnings = Given.among(arguments), as_path(out), Warnings()
    choice = ModelChoice.of(model, model_options or {}, end_to_end, epochs, arguments)
    protocol = Protocol.of(arguments, end_to_end)
    with running_on(Machine.among(arguments), inputs) as runtime:
        everything = gather(given, warnings, need_labels=True, prefer_pixels=end_to_end)
        cases = protocol.participants(everything, warnings)
        check_request(cases, folds, end_to_end, warnings)
        source = open_source(cases, encoder, TileOptions.among(arguments), runtime, warnings)
        training = Training(choice, protocol, source, cases, everything, out)
        check_out_folder(out, "train", training.settings)
        source.survey(cases, runtime, warnings)
        if dry_run:
            plan = plan_of(training, runtime, warnings)
            return Result(out=out, plan=plan, failed=failures(cases))
        return training.run(runtime, warnings)
