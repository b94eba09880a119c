"""A paragraph for a paper's methods, and the count of slides, from what a run recorded."""

from collections.abc import Iterator

from pgcidl._names import counted, listed
from pgcidl._notices import LEAKS
from pgcidl.encoders.registry import PRESETS
from pgcidl.evaluation.intervals import RESAMPLES
from pgcidl.formats import Record
from pgcidl.reporting import operating, subgroups
from pgcidl.reporting.stability import StabilityStory
from pgcidl.reporting.story import Story
from pgcidl.runs.run import FinishedRun, TrainingDone, Tuning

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
    "bad_regions": "unusable outlines of its regions",
}
_FILTERS = {"ink": "pen marks", "blur": "blur", "folds": "tissue folds"}


def methods_text(story: Story) -> str:
    """The content of `methods.txt`."""
    lines = (f"{count:>6}  {what}" for what, count in flow_lines(story.metrics["flow"]))
    return "\n".join([methods_paragraph(story), "", *lines, ""])


def flow_lines(flow: Record) -> list[tuple[str, int]]:
    parts = {
        "of these, for training only": flow["training_only"],
        "of these, scored": flow["scored"],
    }
    return [
        ("slides given", flow["given"]),
        *(
            (f"excluded: {reason_text(status)}", count)
            for status, count in flow["excluded"].items()
        ),
        ("analysed", flow["analysed"]),
        *((what, count) for what, count in parts.items() if count),
    ]


def methods_paragraph(story: Story) -> str:
    run = story.run
    sentences = [
        _slides(story.metrics["flow"]),
        *_tiles(run, story.metrics["flow"]),
        *(_training(story, run.training) if run.training else [_applying(run)]),
        run.model.why_no_map,
        *_calibration(run),
        *(_scoring(story) if story.metrics["n"] else ()),
        *operating.methods(story),
        *subgroups.methods(story),
        *StabilityStory(story).methods(),
        *_map_scoring(story.metrics),
        *_tissue_types(story.metrics),
        *(notice.sentence for notice in story.notices if notice.severity != "note"),
        f"The software was pgcidl {run.versions['pgcidl']} with PyTorch {run.versions['torch']}.",
    ]
    return " ".join(filter(None, sentences))


def reason_text(status: str) -> str:
    return _REASONS.get(status, status.replace("_", " "))


def _slides(flow: Record) -> str:
    count = flow["given"] - flow["analysed"]
    excluded = "none was excluded"
    if count:
        reasons = "; ".join(f"{reason_text(status)}: {n}" for status, n in flow["excluded"].items())
        excluded = f"{count} {'was' if count == 1 else 'were'} excluded ({reasons})"
    given = counted(flow["given"], "slide")
    return f"Of {given}, {excluded}, leaving {flow['analysed']} for analysis with pgcidl."


def _tiles(run: FinishedRun, flow: Record) -> Iterator[str]:
    features = run.features
    if features.are_embeddings:
        yield f"Another tool gave one vector for each slide ({features.encoder})."
        return
    if features.regions:
        yield (
            f"Each outlined region of a slide ({features.regions:,} in all) was a case of its own, "
            "and counts here as a slide."
        )
    if not features.tile_px:
        yield f"Another tool gave the features of {flow['tiles']:,} tiles ({features.encoder})."
        return
    size = f"{features.tile_um:g} µm" if features.tile_um else "unstated size"
    yield (
        f"The usable slides gave {flow['tiles']:,} tiles of {size}, resized to "
        f"{features.tile_px} px."
    )
    if features.masked:
        yield f"Masks chose or excluded the tissue of {counted(features.masked, 'slide')}."
    for count in sorted(set(features.filters.values()), reverse=True):
        marks = [_FILTERS.get(name, name) for name, n in features.filters.items() if n == count]
        where = f" on {counted(count, 'slide')}" if count < features.slides else ""
        yield f"Tiles with {listed(marks, 'or')} were left out{where}."
    if features.has_edge_tiles:
        yield "Tiles that overhung a slide's edge were completed by mirroring."
    if features.stain:
        method = features.stain.title()
        yield f"Colours were normalised by {method}'s method, fitted once to each slide."
    preset = PRESETS.get(features.encoder)
    source = (
        f" (pretrained weights from {preset.repository})" if preset and preset.repository else ""
    )
    state = (
        "trained further, end to end" if run.model.end_to_end else "used without further training"
    )
    yield f"The tile encoder was {features.encoder}{source}, {state}."
    if features.precision:
        yield f"Features were computed in {features.precision}."
    if run.model.has_fine_maps:
        yield "For the maps, each tile's linear evidence was split among its tokens, and smoothed."


def _training(story: Story, training: TrainingDone) -> Iterator[str]:
    run = story.run
    level = run.model.level
    citation = f" ({training.citation})" if training.citation else ""
    column = f"; column {run.label_column}" if run.label_column else ""
    kind = "model" if run.features.are_embeddings else "multiple-instance model"
    yield (
        f"The {kind} {run.model.name}{citation} learnt one label a {level} "
        f"({run.target}{column}), with seed {training.seed}."
    )
    if level == "patient":
        yield "A patient's slides formed one bag."
    yield run.target.objective.description
    yield training.fitting
    if training.outlined_bags:
        yield (
            f"Outlines of {counted(training.outlined_bags, level)} joined the labels, in the folds "
            "that trained on them."
        )
    if training.damped_sites:
        yield "It could give less weight to features that differed between the training hospitals."
    if training.class_weighting:
        yield "All classes counted equally; calibration restored their true frequencies."
    yield story.design
    if not any(notice.code in LEAKS for notice in story.notices):
        yield "No patient was on two sides of a split."
    yield from _epochs(run, training)


def _epochs(run: FinishedRun, training: TrainingDone) -> Iterator[str]:
    kept = [[epoch for epoch in epochs if epoch.kept][-1] for epochs in run.history.values()]
    numbers = list(dict.fromkeys(str(epoch.epoch) for epoch in kept))
    frozen = sum(not epoch.end_to_end for epoch in kept)
    if training.tuning and training.tuning.recipe == "warm":
        yield _warm_recipe(training.tuning)
    elif max(map(len, run.history.values())) > 1:
        by_fold = " (by fold)" if len(numbers) > 1 else ""
        yield f"The weights were those of epoch {', '.join(numbers)}{by_fold}."
    if training.tuning and frozen:
        where = f" in {frozen} of the folds" if len(kept) > 1 else ""
        yield f"Training the encoder did not lower the validation loss{where}, and was undone."
    if frozen and not training.has_inner_folds and any(f.val_is_borrowed for f in run.splits):
        yield "On fixed features, the model was then fitted again with the validation slides."


def _warm_recipe(tuning: Tuning) -> str:
    length = f"{tuning.steps} steps" if tuning.steps else f"{tuning.epochs} epochs"
    return (
        f"Starting from the model on fixed features, the encoder was trained for {length}, on a "
        f"few tiles of {tuning.slides_per_step} slides at a time, and was held to that model by a "
        "second loss."
    )


def _applying(run: FinishedRun) -> str:
    bags = ", with a patient's slides as one bag" if run.model.level == "patient" else ""
    return f"A trained {run.model.name} model was applied without any change{bags}."


def _calibration(run: FinishedRun) -> Iterator[str]:
    model = run.model
    what = run.target.objective.calibrated
    if what and model.calibration:
        whose = "hospitals" if model.calibration.has_new_sites else "patients"
        yield (
            f"{what} were calibrated on the training cohort's {model.calibration.slides}, from "
            f"{whose} that the predicting copy of the model had not learnt from."
        )
    if model.false_alarms:
        called = "be called lesions" if model.map_follows_answer else "show tumour"
        yield (
            "A threshold was set on held-out training slides, so that at most about "
            f"{100 * model.false_alarms:g}% of normal slides would {called}."
        )


def _scoring(story: Story) -> Iterator[str]:
    metrics = story.metrics
    scores = story.run.target.scores
    title = scores.main_title
    level = metrics["level"]
    has_patients = metrics["n_patients"] < metrics["n"]
    whom = counted(metrics["n"], level)
    if has_patients:
        whom += f" of {counted(metrics['n_patients'], 'patient')}"
    if metrics["table"]:
        whom += ", against a table of labels that was given after the run"
    yield (
        f"Metrics were computed on {whom}, with 95% bias-corrected and accelerated intervals from "
        f"{RESAMPLES:,} bootstrap resamples of the {'patient' if has_patients else level}s."
    )
    if any(metrics[name]["value"] in (0, 1) for name in scores.headlines):
        yield "A perfect score has an exact binomial interval."
    if level == "patient" and story.run.model.level == "slide":
        yield f"A patient's answer was the {scores.patient_rule}."
    if metrics["p_against_chance"] is not None:
        doubled = ", with its variance doubled for cross-validation"
        yield (
            f"The {title} was tested against chance by a two-sided test of rank correlation over "
            f"patients{doubled if story.scoring.cross_validated else ''}; where that test and the "
            "interval disagreed, the more cautious one set both."
        )
    if metrics["within_sites"]:
        yield f"The {title} within sites pooled the comparisons of {level}s of the same site."
    if metrics.get("log_rank"):
        yield (
            "Risk groups were compared by the log-rank test, and by a Cox model with Efron's "
            "handling of ties and Wald intervals. Kaplan-Meier intervals were on the log-log scale."
        )
        if story.scoring.cross_validated:
            yield "The variances of the log-rank test and the hazard ratios were doubled alike."
    if metrics["covariates"]:
        yield (
            f"A ridge model of {', '.join(metrics['covariates']['columns'])} was fitted on the "
            "training slides, and joined to the slide model with weights from held-out ones."
        )


def _map_scoring(metrics: Record) -> Iterator[str]:
    if "dice" in metrics:
        outlined = counted(metrics["n_with_lesion"], "slide")
        yield f"Maps were compared with given outlines, by Dice's overlap of area on {outlined}."


def _tissue_types(metrics: Record) -> Iterator[str]:
    if found := metrics.get("tissue_types"):
        yield (
            f"The training slides' tiles were clustered into {len(found['share'])} tissue types by "
            "k-means, without labels, and with less weight for what differed between patients."
        )
        if found["part"]:
            yield "A type's part of the decision was its share of the variance of the answers."
