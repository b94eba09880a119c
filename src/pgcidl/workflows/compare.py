"""`pgcidl compare`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pgcidl._console import log, saying_each_once
from pgcidl._errors import PgcidlError
from pgcidl._names import listed
from pgcidl._notices import Notices
from pgcidl._options import as_list, as_path, as_paths, command
from pgcidl.comparison.paired import write_paired
from pgcidl.comparison.report import write_comparison
from pgcidl.comparison.specs import ModelSpec, on_encoders, parse_specs
from pgcidl.compute.runtime import Runtime, on_first_rank, running_on
from pgcidl.dataset.check import check, choose_space, encode
from pgcidl.dataset.cohort import Cohort
from pgcidl.dataset.select import at_level, discover_study, training_cohort
from pgcidl.dataset.splits import checked_split
from pgcidl.evaluation.annotations import DIGEST, Annotations
from pgcidl.features.space import FeatureSpace
from pgcidl.inference.fine import check_cells, check_fine
from pgcidl.runs.resume import Request, check_out_folder, refuse_retired_entry, start_or_resume
from pgcidl.runs.run import FinishedRun, Run
from pgcidl.runs.slides import SlideRecords
from pgcidl.runs.tables import read_first_predictions, read_predictions
from pgcidl.settings import CompareSettings, Module
from pgcidl.training.run import check_own_model, needed_first, recorded_settings
from pgcidl.workflows.results import Result
from pgcidl.workflows.scoring import own_table, score_and_report, score_outlines, write_tables
from pgcidl.workflows.study import Entry, train_several

Spaces = Mapping[str, FeatureSpace]  # by the encoder's name in the comparison
Cohorts = Mapping[str, Cohort]  # the same slides, with each encoder's own tiles and features

_OWN_TO_A_MODEL = "annotation", "fit", "tuning", "tiles"  # groups of settings


@command(CompareSettings)
@on_first_rank
def compare(settings: CompareSettings) -> Result:
    """Train several models on the same splits; write a run for each, and tables and figures.

    The same call again resumes `out`. Models and encoders may be added to it. With `runs`, nothing
    is trained: finished runs or predictions are paired on the slides that they share.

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
    out = as_path(settings.out)
    if settings.runs:
        return _compare_runs(settings)
    notices = Notices()
    if len(as_list(settings.table.label_column)) > 1:
        raise PgcidlError("compare takes one --label-column. For several, use train.")
    if not settings.split.folds and any(spec.is_end_to_end for spec in parse_specs(settings)):
        settings = _with_earlier_folds(settings)
    specs = parse_specs(settings)
    settings = settings.changed(end_to_end=any(spec.is_end_to_end for spec in specs))
    outlines = Annotations.given(settings.annotation)
    if outlines and settings.maps != "all":
        raise PgcidlError("--annotations scores every slide's map. Leave out --maps.")
    with running_on(settings.compute, as_paths(settings.inputs)) as runtime, saying_each_once():
        cohort = discover_study(settings, notices)
        settings = at_level(settings, cohort)
        shared = _shared_settings(settings)
        check_out_folder(out, "compare", shared)
        cohort = training_cohort(cohort, settings, notices)
        cohorts, spaces = _choose_spaces(cohort, settings, runtime, notices)
        specs = [spec.changed(level=settings.split.level) for spec in specs]
        specs = on_encoders(specs, spaces, settings)
        for spec in specs:
            refuse_retired_entry(spec.settings)
            recorded = recorded_settings(spec.settings, spaces[spec.encoder])
            check_out_folder(spec.out, "train", recorded)
        checked = {name: check(cohorts[name], spaces[name], runtime, notices) for name in spaces}
        cohort, *_ = _sharing_failures(checked).values()
        if outlines:
            with notices.noting_fault():
                outlines.lesions(dict.fromkeys(cohort.by_id), notices)
        target = checked_split(cohort, settings, runtime.cache, notices).target
        for spec in specs:
            check_own_model(spec.settings, spaces[spec.encoder], target)
        # The folder is for these slides, whatever the encoders and their tiles.
        plain = cohort.updated(replace(s, tileset=None, features=None) for s in cohort.slides)
        start_or_resume(Request(out, "compare", shared, target, plain), runtime)
        cohorts = _encode_all(specs, _sharing_failures(checked), spaces, runtime)
        stored = filter(None, map(Run.read, sorted(out.glob("*/"))))
        folds = next((run.splits for run in stored if run.splits), ())
        entries = {
            s.label: Entry(
                s.settings,
                spaces[s.encoder],
                cohorts[s.encoder],
                Notices(notices),
                shared_folds=folds,
            )
            for s in specs
        }
        failed = train_several("model", entries, runtime, together=False)
        for spec in specs:
            if spec.label not in failed:
                _score_alike(FinishedRun.open(spec.out), outlines)
        record = write_comparison(out, specs, failed, target, outlines, notices)
    return Result.in_folder(out, record, failed | next(iter(cohorts.values())).failures)


def _compare_runs(settings: CompareSettings) -> Result:
    """A flag takes one value, so the command line gives all but the first run as inputs."""
    declared = settings.declarations()
    unused = [
        declared[name].flag
        for name, value in settings.options().items()
        if value and value != declared[name].default
        if name not in ("runs", "inputs", "out", "level") and declared[name].group != "compute"
    ]
    if unused:
        raise PgcidlError(f"--runs trains nothing and reads no table. Leave out {listed(unused)}.")
    out = as_path(settings.out)
    folders = as_paths(settings.runs or ()) + as_paths(settings.inputs)
    return Result.in_folder(out, write_paired(folders, out, settings.split.level), {})


def _with_earlier_folds(settings: CompareSettings) -> CompareSettings:
    """All models share their splits, and training an encoder has one by default."""
    if earlier := Run.read(as_path(settings.out)):
        return settings.changed(folds=earlier.settings.get("folds"))
    if not settings.fit.end_to_end:
        log.warning(
            "One model trains its encoder. So unless the table has folds or a split, all models "
            "share one split in place of five folds. For five, give --folds 5."
        )
    return settings


def _shared_settings(settings: CompareSettings) -> dict[str, object]:
    """The settings of a comparison's own `run.json`. Models and encoders may be added later."""
    declared = settings.declarations()
    recorded = recorded_settings(settings, None)
    return {name: v for name, v in recorded.items() if declared[name].group not in _OWN_TO_A_MODEL}


def _choose_spaces(
    cohort: Cohort, settings: CompareSettings, runtime: Runtime, notices: Notices
) -> tuple[Cohorts, Spaces]:
    """Load each encoder. Two trained ones can share a name, and are told apart by their weights."""
    if settings.tiles.fine:
        check_fine(cohort, None, False)
    given = settings.encoder
    choices = [given] if given is None or isinstance(given, str | Path | Module) else given
    found = [choose_space(cohort, c, settings.tiles, runtime, notices) for c in choices or [None]]
    identities = [space.identity for _, space in found]
    if len(set(identities)) < len(identities):
        raise PgcidlError("--encoder names the same encoder twice. Leave one out.")
    cohorts = {}
    spaces = {}
    for examined, space in found:
        if settings.tiles.fine and space.extractor:
            check_cells(space.extractor.encoder)
        name = space.identity.name
        if sum(identity.name == name for identity in identities) > 1:
            name += f"-{space.identity.weights_sha256[:8]}"
        cohorts[name] = examined
        spaces[name] = space
    return cohorts, spaces


def _encode_all(
    specs: Sequence[ModelSpec], cohorts: Cohorts, spaces: Spaces, runtime: Runtime
) -> Cohorts:
    """Encode before any training, because a slide that fails here changes the splits."""
    encoded = dict(cohorts)
    for name, cohort in cohorts.items():
        if modes := [spec.is_end_to_end for spec in specs if spec.encoder == name]:
            needed = encode(needed_first(cohort, all(modes)), spaces[name].extractor, runtime)
            encoded[name] = cohort.updated(needed.slides)
    return _sharing_failures(encoded)


def _sharing_failures(cohorts: Cohorts) -> Cohorts:
    """A slide that fails for one encoder fails for all, so that their splits stay the same."""
    slides = [slide for cohort in reversed([*cohorts.values()]) for slide in cohort.slides]
    errors = {slide.key: slide.error for slide in slides if slide.error}
    return {
        name: cohort.failing(lambda slide: errors.get(slide.key), shown=False)
        for name, cohort in cohorts.items()
    }


def _score_alike(run: FinishedRun, outlines: Annotations | None) -> None:
    """Score a model against the comparison's own table and outlines, unless it already is."""
    rows = read_first_predictions(run)
    metrics = run.metrics()
    is_same_table = rows == read_predictions(run) and metrics["level"] == run.model.level
    if is_same_table and (not outlines or metrics.get(DIGEST) == outlines.digest(rows)):
        return
    records = SlideRecords(run)
    notices = Notices()
    answered = [row for row in rows if row.answer]
    found = score_outlines(run, answered, records, outlines, notices) if outlines else None
    if not is_same_table:
        write_tables(run, rows, records)
    score_and_report(
        run, rows, records, own_table(run), run.scoring, map_scores=found, shown=notices
    )
