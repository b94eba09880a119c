"""`pgcidl compare`."""

from dataclasses import replace

from pgcidl._console import Warnings, log, saying_each_once
from pgcidl._errors import PgcidlError
from pgcidl._options import as_list, as_path, as_paths, command
from pgcidl.comparison import runs
from pgcidl.comparison.report import write_comparison
from pgcidl.comparison.specs import on_encoders, parse_specs
from pgcidl.compute.runtime import Runtime, running_on
from pgcidl.compute.torchrun import on_first_rank
from pgcidl.dataset.select import at_level, discover_study, training_cohort
from pgcidl.dataset.splits import checked_split
from pgcidl.inference.fine import check_cells, check_fine
from pgcidl.reporting.annotations import Annotations
from pgcidl.runs.folder import Run
from pgcidl.runs.layout import REPORT_FILE
from pgcidl.runs.result import Result
from pgcidl.runs.resume import check_out_folder, start_or_resume
from pgcidl.runs.retired import refuse_retired_entry
from pgcidl.settings import CompareSettings
from pgcidl.training.run import plan_run, recorded_settings
from pgcidl.workflows.results import with_tables
from pgcidl.workflows.train import fit_and_test


@command(CompareSettings)
@with_tables
@on_first_rank
def compare(settings: CompareSettings) -> Result:
    """Train several models on the same splits; write a run for each, and tables and figures.

    The same call again resumes `out`. Models and encoders may be added to it.

    Returns
    -------
    Result
        As from `train`. `metrics` is the content of `comparison.json`, and `failed` also names
        the models that failed.

    Examples
    --------
    >>> result = pgcidl.compare("slides", "labels.csv", "compared", models="mean,max", epochs=2)
    >>> [row["model"] for row in result.metrics["models"]]
    ['mean', 'max']
    """
    out, warnings = as_path(settings.out), Warnings()
    if len(as_list(settings.label_column)) > 1:
        raise PgcidlError("compare takes one --label-column. For several, use train.")
    if not settings.folds and any(spec.settings.end_to_end for spec in parse_specs(settings)):
        settings = _with_earlier_folds(settings)
    specs = parse_specs(settings)
    settings = replace(settings, end_to_end=any(spec.settings.end_to_end for spec in specs))
    if (outlines := Annotations.given(settings)) and settings.maps != "all":
        raise PgcidlError("--annotations scores every slide's map. Leave out --maps.")
    with running_on(settings, as_paths(settings.inputs)) as runtime, saying_each_once():
        settings = at_level(settings, cohort := discover_study(settings, warnings))
        specs = [replace(spec, settings=at_level(spec.settings, cohort)) for spec in specs]
        check_out_folder(out, "compare", shared := runs.shared_settings(settings))
        cohort = training_cohort(cohort, settings, warnings)
        if settings.fine:
            check_fine(cohort, None, False)
        cohorts, spaces = runs.choose_spaces(cohort, settings, runtime, warnings)
        for space in spaces.values():
            if settings.fine and space.extractor:
                check_cells(space.extractor.encoder)
        for spec in (specs := on_encoders(specs, spaces, settings)):
            refuse_retired_entry(spec.settings)
            recorded = recorded_settings(spec.settings, spaces[spec.encoder])
            check_out_folder(spec.out, "train", recorded)
        cohort, *_ = (cohorts := runs.check_all(cohorts, spaces, runtime, warnings)).values()
        if outlines:
            with warnings.noting_fault():
                outlines.lesions(dict.fromkeys(cohort.by_id), warnings)
        splits = checked_split(cohort, settings, runtime.cache, warnings)
        # The folder is for these slides, whatever the encoders and their tiles.
        plain = cohort.updated(replace(s, tileset=None, features=None) for s in cohort.slides)
        start_or_resume(out, "compare", shared, splits.target, plain, "", runtime)
        cohort, *_ = (cohorts := runs.encode_all(specs, cohorts, spaces, runtime)).values()

        def train(label: str, runtime: Runtime) -> None:
            (spec,) = (spec for spec in specs if spec.label == label)
            space, slides, own = spaces[spec.encoder], cohorts[spec.encoder], Warnings(warnings)
            fit_and_test(plan_run(spec.settings, space, slides, runtime.cache, own), runtime, own)
            if outlines:
                outlines.score_once(Run.read_finished(spec.out))

        failed = runs.train_all("model", [spec.label for spec in specs], train, runtime)
        record = write_comparison(out, specs, failed, splits.target, outlines, warnings)
    failed |= cohort.failures
    return Result(out=out, report=out / REPORT_FILE, metrics=record, failed=failed)


def _with_earlier_folds(settings: CompareSettings) -> CompareSettings:
    """All models share their splits, and training an encoder has one by default."""
    if earlier := Run.read(as_path(settings.out)):
        return replace(settings, folds=earlier.settings.get("folds"))
    if not settings.end_to_end:
        log.warning(
            "One model trains its encoder. So unless the table has folds or a split, all models "
            "share one split in place of five folds. For five, give --folds 5."
        )
    return settings
