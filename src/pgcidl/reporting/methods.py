"""A paragraph for a paper's methods, and the count of slides, from what a run recorded."""

from collections.abc import Iterator

from pgcidl._atomic import write_text
from pgcidl._names import counted, listed
from pgcidl._units import NEWEST_FILTERS
from pgcidl.encoders.registry import PRESETS
from pgcidl.evaluation.intervals import RESAMPLES
from pgcidl.formats import Record
from pgcidl.runs.folder import Run

_REASONS = {
    "no_label": "no label",
    "other_class": "a label outside the classes",
    "no_split": "in none of the given splits",
    "seen_slide": "used to train the model",
    "seen_patient": "from a patient who trained the model",
    "unreadable": "unreadable",
    "unsupported": "an unsupported format",
    "corrupt": "damaged image data",
    "no_scale": "no stated scale",
    "bad_scale": "an impossible scale",
    "no_tissue": "no tissue",
}
_CITATIONS = {
    "pgcidl": "based on PG-CIDL; Li, Bozorgtabar, Ping, Huang and Qin",
    "abmil": "Ilse et al. 2018",
    "clam": "Lu et al. 2021",
    "transmil": "Shao et al. 2021",
    "dtfd": "Zhang et al. 2022",
    "dsmil": "Li et al. 2021",
    "ibmil": "Lin et al. 2023",
    "ilra": "Xiang and Zhang 2023",
    "s4mil": "Fillioux et al. 2023",
    "frmil": "Chikontwe et al. 2022",
    "dgr": "Zhu et al. 2024",
    "acmil": "Zhang et al. 2024",
    "rrt": "Tang et al. 2024",
    "mfc": "Cui et al. 2025",
}
_GROUPS = {
    "site": "folds that kept each site whole",
    "leave-one-site-out": "folds that each left one site out",
}


def write_methods(run: Run, metrics: Record) -> None:
    """Write `methods.txt`. `metrics` is the content of `metrics.json`."""
    lines = (f"{count:>6}  {what}" for what, count in flow_lines(metrics["flow"]))
    write_text(
        run.folder / "methods.txt", "\n".join([methods_paragraph(run, metrics), "", *lines, ""])
    )


def flow_lines(flow: Record) -> list[tuple[str, int]]:
    parts = {
        "of these, for training only": flow["training_only"],
        "of these, scored": flow["scored"],
    }
    return [
        ("slides given", flow["given"]),
        *((f"excluded: {_reason(status)}", count) for status, count in flow["excluded"].items()),
        ("analysed", flow["analysed"]),
        *((what, count) for what, count in parts.items() if count),
    ]


def methods_paragraph(run: Run, metrics: Record) -> str:
    training = _training(run, metrics) if run.command == "train" else _applying(run)
    parts = _slides(metrics["flow"]), _tiles(run, metrics), training, _scoring(run, metrics)
    return " ".join(filter(None, [run.note, *(sentence for part in parts for sentence in part)]))


def _reason(status: str) -> str:
    return _REASONS.get(status, status.replace("_", " "))


def _slides(flow: Record) -> Iterator[str]:
    reasons = "; ".join(f"{_reason(status)}: {count}" for status, count in flow["excluded"].items())
    excluded = f" ({reasons})" if reasons else ""
    yield (
        f"Of {counted(flow['given'], 'slide')}, {flow['given'] - flow['analysed'] or 'none'} "
        f"{'was' if flow['given'] - flow['analysed'] < 2 else 'were'} excluded{excluded}, "
        f"leaving {flow['analysed']} for analysis with pgcidl."
    )


def _tiles(run: Run, metrics: Record) -> Iterator[str]:
    settings, count = run.settings, f"{metrics['flow']['tiles']:,}"
    if not settings["tile_px"]:
        yield f"The features of {count} tiles came from another tool ({settings['encoder']})."
        return
    size = f"{settings['tile_um']:g} µm" if settings["tile_um"] else "unstated size"
    yield f"The usable slides gave {count} tiles of {size}, resized to {settings['tile_px']} px."
    if run.has_fine_maps:
        yield "For the maps, each tile's linear evidence was split among its tokens, and smoothed."
    if stain := settings.get("stain"):
        yield f"Colours were normalised by {stain.title()}'s method, fitted once to each slide."
    if settings.get("filters") == NEWEST_FILTERS:
        marks = {"keep_ink": "pen marks", "keep_blur": "blur", "keep_folds": "tissue folds"}
        if left_out := [what for name, what in marks.items() if not settings.get(name)]:
            yield f"Tiles with {listed(left_out, 'or')} were left out."
    state = (
        "trained further, end to end" if settings["end_to_end"] else "used without further training"
    )
    preset = PRESETS.get(settings["encoder"])
    source = (
        f" (pretrained weights from {preset.repository})" if preset and preset.repository else ""
    )
    yield f"The tile encoder was {settings['encoder']}{source}, {state}."
    if precision := run.feature_precision:
        yield f"Features were computed in {precision}."


def _training(run: Run, metrics: Record) -> Iterator[str]:
    settings, folds = run.settings, run.splits
    level, column = settings["level"], f"; column {run.label_column}" * bool(run.label_column)
    yield (
        f"The multiple-instance model {settings['model']}{_citation(settings['model'])} learnt "
        f"one label a {level} ({run.target}{column}), with seed {settings['seed']}."
    )
    if run.optimiser and max(map(len, run.history.values())) > 1:
        yield f"On fixed features it was optimised by {run.optimiser}."
    if level == "patient":
        yield "A patient's slides formed one bag."
    if run.target.family == "survival":
        yield (
            "It maximised a proportional-hazards likelihood with the training patients' "
            "Nelson-Aalen hazard as the baseline. Each model's risks were standardised by its "
            "training patients, whose median divided the low from the high risk group."
        )
    if run.outlined_slides:
        yield (
            f"Outlines of {run.outlined_slides} {level}s joined the labels, in the folds that "
            "trained on them."
        )
    if run.cross_validates:
        yield "Its penalty, threshold and map were set by inner folds of the training slides."
    if run.ignored_sites:
        yield "It could give less weight to features that differed between the training hospitals."
    if run.false_alarms and run.target.has_normal_label:
        called = "be called lesions" if run.map_follows_answer else "show tumour"
        yield (
            "A threshold was set on held-out training slides, so that at most about "
            f"{100 * run.false_alarms:g}% of normal slides would {called}."
        )
    if settings.get("class_weighting"):
        yield "All classes counted equally; calibration restored their true frequencies."
    if run.has_given_splits and len(folds) > 1:
        yield f"It was trained and tested on each of {len(folds)} given splits."
    elif metrics["folds"]:
        kind = _GROUPS.get(settings["split_by"], "folds")
        yield f"It was cross-validated in {len(folds)} {kind}, and the predictions were pooled."
    elif len(folds) > 1:
        yield f"{len(folds)} folds' models together predicted {len(folds[0].test)} test slides."
    else:
        train, val, test = (len(getattr(folds[0], side)) for side in ("train", "val", "test"))
        if run.is_calibrated_within:
            yield f"{train + val} slides trained the model and {test} tested it."
        else:
            yield f"{train} slides trained the model, {val} validated it and {test} tested it."
    if not run.divided_patients:  # the run's note says that
        yield (
            "No patient was on two sides of a split."
            if run.knows_patients
            else "Patients were not all known, so one may have been on two sides of a split."
        )
    yield from _epochs(run)


def _citation(model: str) -> str:
    found = next((own for name, own in _CITATIONS.items() if model.startswith(name)), "")
    return f" ({found})" * bool(found)


def _epochs(run: Run) -> Iterator[str]:
    last_kept = [[e for e in epochs if e.kept][-1] for epochs in run.history.values()]
    numbers = ", ".join(dict.fromkeys(str(epoch.epoch) for epoch in last_kept))
    is_warm = run.settings["end_to_end"] and run.settings["second_pass"] is None
    if is_warm:
        steps = run.settings["steps"]
        length = f"{steps} steps" if steps else f"{run.settings['epochs']} epochs"
        yield (
            f"Starting from the model on fixed features, the encoder was trained for {length}, on "
            f"a few tiles of {run.settings['slides_per_step']} slides at a time, and was held to "
            "that model by a second loss."
        )
    elif run.settings["epochs"] and (
        max(map(len, run.history.values())) > 1 or not run.target.is_number
    ):
        yield f"The weights were those of epoch {numbers}{' (by fold)' * (',' in numbers)}."
    frozen = sum(not epoch.end_to_end for epoch in last_kept)
    if run.settings["end_to_end"] and frozen:
        where = f" in {frozen} of the folds" if len(last_kept) > 1 else ""
        yield f"Training the encoder did not lower the validation loss{where}, and was undone."
    if run.target.family == "regression":
        yield "Prediction intervals were split-conformal, from the errors on validation slides."
    elif run.is_calibrated_within:
        yield "Probabilities were calibrated on the inner folds' held-out slides."
    elif all(fold.val for fold in run.splits) and not run.target.is_number:
        slides = "held-out training slides" if is_warm and frozen else "validation slides"
        yield f"Probabilities were calibrated by a temperature on {slides}."
    if frozen and not run.is_calibrated_within and any(fold.val_is_borrowed for fold in run.splits):
        yield "On fixed features, the model was then fitted again with the validation slides."


def _applying(run: Run) -> Iterator[str]:
    settings = run.settings
    bags = ", with a patient's slides as one bag" if settings.get("level") == "patient" else ""
    yield f"A trained {settings['model']} model was applied without any change{bags}."


def _scoring(run: Run, metrics: Record) -> Iterator[str]:
    if metrics["n"]:
        level, patients = metrics["level"], metrics["n_patients"]
        of = f" of {patients} patients" if patients < metrics["n"] else ""
        yield (
            f"Metrics were computed on {metrics['n']} {level}s{of}, with 95% bias-corrected and "
            f"accelerated intervals from {RESAMPLES:,} bootstrap resamples of the "
            f"{'patients' if of or level == 'patient' else 'slides'}."
        )
        if any((metrics[name]["value"] in (0, 1)) for name in run.target.headlines):
            yield "A perfect score has an exact binomial interval."
        if level != run.settings.get("level", "slide") and level == "patient":
            yield f"A patient's answer was the {run.target.patient_rule}."
        if metrics.get("log_rank"):
            yield (
                "Risk groups were compared by the log-rank test, and by a Cox model with Efron's "
                "handling of ties."
            )
            if run.scoring.cross_validated:
                yield "To allow for cross-validation, the log-rank statistic was halved."
        if found := metrics.get("covariates"):
            yield (
                f"A ridge model of {', '.join(found['columns'])} was fitted on the training "
                "slides, and joined to the slide model with weights from the validation slides."
            )
    versions = run.versions
    yield f"The software was pgcidl {versions['pgcidl']} with PyTorch {versions['torch']}."
