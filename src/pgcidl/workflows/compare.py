"""`pgcidl compare`."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pgcidl._console import Advance, Warnings, log, progress, saying_each_once
from pgcidl._errors import PgcidlError
from pgcidl._records import read_record, write_json
from pgcidl._units import StainMethod
from pgcidl.dataset.splits import SplitBy
from pgcidl.dataset.tables.rows import Level
from pgcidl.evaluation import embedding
from pgcidl.evaluation.comparison import COMPARISON_FILE, FORMAT, comparison_rows
from pgcidl.features.cache import digest_of
from pgcidl.reporting.comparison.report import write_comparison
from pgcidl.reporting.layout import REPORT_FILE
from pgcidl.training.recipes import Precision, RecipeName, SecondPass
from pgcidl.workflows import _arms
from pgcidl.workflows._arguments import (
    Count,
    EncoderChoice,
    Inputs,
    Maps,
    Module,
    Mpp,
    PathLike,
    Rate,
    Seed,
    TileOptions,
    TileSide,
    TileUm,
    as_path,
    checked,
)
from pgcidl.workflows._cases import Case, failures
from pgcidl.workflows._contenders import read_contender
from pgcidl.workflows._entries import parse_entries
from pgcidl.workflows._gathering import Given, gather
from pgcidl.workflows._outlines import Annotations
from pgcidl.workflows._result import Result
from pgcidl.workflows._run_folder import Run, check_out_folder, inputs_digest, start_or_resume
from pgcidl.workflows._runtime import Machine, Runtime, running_on
from pgcidl.workflows._source import open_source
from pgcidl.workflows._study import Study
from pgcidl.workflows._torchrun import shared
from pgcidl.workflows._training import Protocol, Training, check_request


@checked
@shared
def compare(
    inputs: Inputs,
    labels: Inputs | None,
    out: PathLike,
    *,
    models: str | Sequence[str] = "all",
    annotations: PathLike | None = None,
    tumour_classes: str | Sequence[str] | None = None,
    slide_column: str | None = None,
    label_column: str | None = None,
    patient_column: str | None = None,
    site_column: str | None = None,
    tile_folders: bool = False,
    masks: PathLike | None = None,
    keep_ink: bool = False,
    stain: StainMethod | None = None,
    encoder: EncoderChoice | Sequence[EncoderChoice] | None = None,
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
    maps: Maps = "all",
    device: str = "auto",
    workers: Count | None = None,
    cache: PathLike | None = None,
    ray: str | None = None,
) -> Result:
    """Train several models on the same splits; write a run for each, and tables and figures.

    The arguments are the options of `pgcidl compare`. The same call again resumes `out`.
    """
    arguments = dict(locals())
    given, out, warnings = Given.among(arguments), as_path(out), Warnings()
    entries = parse_entries(models, end_to_end, epochs, arguments)
    tuned = any(entry.choice.tuning for entry in entries)
    protocol = Protocol.of(arguments, tuned)
    outlines = Annotations.given(annotations, tumour_classes)
    if outlines and maps != "all":
        raise PgcidlError("--annotations scores every slide's map. Leave out --maps.")
    check_out_folder(out, "compare", dataclasses.asdict(protocol))
    is_one = encoder is None or isinstance(encoder, str | Path | Module)
    choices: Any = [encoder] if is_one else encoder or [None]
    with running_on(Machine.among(arguments), inputs) as runtime, saying_each_once():
        everything = gather(given, warnings, need_labels=True, prefer_pixels=tuned)
        cases = protocol.participants(everything, warnings)
        check_request(cases, folds, tuned, warnings)
        sources = []
        for choice in choices:
            own = _arms.copies(cases)
            source = open_source(own, choice, TileOptions.among(arguments), runtime, warnings)
            sources.append((source, own))
        encodings = _arms.named(sources)
        arms = _arms.plan_arms(entries, encodings)
        for arm in arms:
            training = arm.training(protocol, everything, out)
            check_out_folder(training.out, "train", training.settings)
        _arms.survey_all(encodings, runtime, warnings)
        cases = encodings[0].cases
        if outlines:
            with warnings.noting_fault():
                outlines.lesions({case.slide_id: (0, 0) for case in cases}, warnings)
        study = protocol.checked_plan(cases, runtime.cache, warnings)
        _claim(out, protocol, cases, runtime)

        _arms.extract_all(arms, encodings, runtime)
        trainings = {arm.label: arm.training(protocol, everything, out) for arm in arms}
        failed = _train_all(trainings, outlines, runtime, warnings)
        record = _tabulate(arms, failed, out, study, outlines, warnings)
    failed |= failures(cases)
    return Result(out=out, report=out / REPORT_FILE, metrics=record, failed=failed)


def _claim(out: Path, protocol: Protocol, cases: list[Case], runtime: Runtime) -> None:
    """The folder is for these slides and this protocol. Models and encoders may be added."""
    slides = [dataclasses.replace(case, tiled=None, bag=None) for case in cases]
    digest = inputs_digest(slides, runtime.cache, "")
    start_or_resume(
        out, Run("compare", dataclasses.asdict(protocol), digest, str(runtime)), runtime
    )


def _train_all(
    trainings: Mapping[str, Training],
    outlines: Annotations | None,
    runtime: Runtime,
    warnings: Warnings,
) -> dict[str, str]:
    """The cause for each model that failed."""

    def train_one(runtime: Runtime, label: str, _: Advance) -> str:
        training = trainings[label]
        log.info(f"Model {list(trainings).index(label) + 1} of {len(trainings)}: {label}.")
        try:
            metrics = training.run(runtime, Warnings(warnings)).metrics
            if outlines:
                outlines.score_once(training.out, metrics or {})
        except OSError:  # a full disk would fail all the others too
            raise
        except Exception as error:
            known = isinstance(error, PgcidlError)
            return str(error) if known else f"{type(error).__name__}: {error}"
        return ""

    failed = {}
    with progress("Training models", len(trainings) if runtime.cluster else 0) as advance:
        causes = runtime.each(train_one, list(trainings), advance)
        for label, cause in zip(trainings, causes, strict=True):
            if cause:
                failed[label] = str(cause)
                log.warning(f"{label} failed. {cause}")
    if len(failed) == len(trainings):
        raise PgcidlError(f"No model could be trained. {next(iter(failed.values()))}")
    return failed


def _tabulate(
    arms: list[_arms.Arm],
    failed: dict[str, str],
    out: Path,
    study: Study,
    outlines: Annotations | None,
    warnings: Warnings,
) -> dict[str, Any]:
    contenders = [read_contender(arm, out, failed.get(arm.label)) for arm in arms]
    path, digest = out / COMPARISON_FILE, digest_of(list(map(repr, contenders)), embedding.method())
    earlier = read_record(path, dict[str, Any], FORMAT) if path.exists() else {}
    if earlier.get("runs_sha256") == digest and (out / REPORT_FILE).exists():
        log.info(f"{out} already holds this comparison, finished. Nothing was changed.")
        return earlier
    path.unlink(missing_ok=True)
    rows = comparison_rows(contenders, study.classes)
    lesion_of = outlines.lesion_of if outlines else None
    write_comparison(out, contenders, rows, study.classes, lesion_of, warnings)
    # Last, because it marks the tables and figures as whole.
    write_json(path, {"runs_sha256": digest, "classes": study.classes, "models": rows}, FORMAT)
    return read_record(path, dict[str, Any], FORMAT)
