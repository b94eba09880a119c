"""Training a comparison's models: each on each encoder, all on the same slides."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from pgcidl._console import Advance, Warnings, log, progress, quietly, silence
from pgcidl._errors import PgcidlError
from pgcidl.comparison.specs import ModelSpec
from pgcidl.compute.runtime import Runtime
from pgcidl.dataset.check import check, choose_space, encode
from pgcidl.dataset.cohort import Cohort
from pgcidl.features.space import FeatureSpace
from pgcidl.settings import CompareSettings, FeatureSettings, FitSettings, Module, OutlineSettings
from pgcidl.training.run import needed_first, recorded_settings

Spaces = Mapping[str, FeatureSpace]  # by the encoder's name in the comparison
Cohorts = Mapping[str, Cohort]  # the same slides, with each encoder's own tiles and features


def shared_settings(settings: CompareSettings) -> dict[str, object]:
    """The settings of a comparison's own `run.json`. Models and encoders may be added later."""
    own = (
        settings.values(OutlineSettings)
        | settings.values(FitSettings)
        | settings.values(FeatureSettings)
    )
    return {name: v for name, v in recorded_settings(settings, None).items() if name not in own}


def choose_spaces(
    cohort: Cohort, settings: CompareSettings, runtime: Runtime, warnings: Warnings
) -> tuple[Cohorts, Spaces]:
    """Load each encoder. Two trained ones can share a name, and are told apart by their weights."""
    given = settings.encoder
    choices = [given] if given is None or isinstance(given, str | Path | Module) else given
    found = [choose_space(cohort, one, settings, runtime, warnings) for one in choices or [None]]
    identities = [space.identity for _, space in found]
    if len(set(identities)) < len(identities):
        raise PgcidlError("--encoder names the same encoder twice. Leave one out.")
    cohorts, spaces = {}, {}
    for own, space in found:
        name = space.identity.name
        if sum(identity.name == name for identity in identities) > 1:
            name += f"-{space.identity.weights_sha256[:8]}"
        cohorts[name], spaces[name] = own, space
    return cohorts, spaces


def check_all(cohorts: Cohorts, spaces: Spaces, runtime: Runtime, warnings: Warnings) -> Cohorts:
    return _sharing_failures({n: check(cohorts[n], spaces[n], runtime, warnings) for n in spaces})


def encode_all(
    specs: Sequence[ModelSpec], cohorts: Cohorts, spaces: Spaces, runtime: Runtime
) -> Cohorts:
    """Encode before any training, because a slide that fails here changes the splits."""
    encoded = dict(cohorts)
    for name, cohort in cohorts.items():
        if modes := [spec.settings.end_to_end for spec in specs if spec.encoder == name]:
            own = encode(needed_first(cohort, all(modes)), spaces[name].extractor, runtime)
            encoded[name] = cohort.updated(own.slides)
    return _sharing_failures(encoded)


def _sharing_failures(cohorts: Cohorts) -> Cohorts:
    """A slide that fails for one encoder fails for all, so that their splits stay the same."""
    errors = {s.path: s.error for own in [*cohorts.values()][::-1] for s in own.slides if s.error}
    return {n: own.failing(lambda s: errors.get(s.path), shown=False) for n, own in cohorts.items()}


def train_all(
    noun: str,
    names: Sequence[str],
    train: Callable[[str, Runtime], object],
    runtime: Runtime,
    processes: int = 0,
) -> dict[str, str]:
    """Call `train` for each model or target, here or on the cluster. Return each failure's cause.

    With several `processes`, each trains one at a time, and says nothing.
    """

    def attempt(runtime: Runtime, number: int, advance: Advance) -> str:
        try:
            with silence(processes > 1), runtime.in_one_job(processes > 1) as own:
                log.info(f"{noun.title()} {number + 1} of {len(names)}: {names[number]}.")
                train(names[number], own)
        except OSError:  # a full disk would fail all the others too
            raise
        except Exception as error:
            known = isinstance(error, PgcidlError)
            return str(error) if known else f"{type(error).__name__}: {error}"
        finally:
            advance(1)
        return ""

    failed, is_quiet = {}, runtime.cluster or processes > 1
    with progress(f"Training {noun}s", len(names) if is_quiet else 0) as advance:
        causes = runtime.each(
            attempt, range(len(names)), advance if is_quiet else quietly, processes=processes
        )
        for name, cause in zip(names, causes, strict=True):
            if cause:
                failed[name] = str(cause)
                log.warning(f"{name} failed. {cause}")
    if len(failed) == len(names):
        raise PgcidlError(f"No {noun} could be trained. {next(iter(failed.values()))}")
    return failed
