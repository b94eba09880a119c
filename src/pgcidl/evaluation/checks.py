"""The notices that a run's scores call for.

To add one, write a function here and list it in `CHECKS`. It then appears in the console, the
report, `metrics.json` and `warnings.csv`. A grave one also leads every headline.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from scipy.special import bdtrc

from pgcidl._names import counted
from pgcidl._notices import DIVIDED_PATIENTS, NO_PATIENTS, Notice
from pgcidl.evaluation.chance import LEVEL
from pgcidl.evaluation.summary import Predicted
from pgcidl.formats import Record
from pgcidl.results.answers import OK, SEEN_PATIENT, SEEN_SLIDE
from pgcidl.results.slide import UNLIKE

Check = Callable[[Predicted, Record], Iterator[Notice]]  # it is given the metrics too

_FEW_PATIENTS = 20
_MAX_P_VALUE = 0.01
_LEAST_FOUND = 0.5
_LEAST_AGREEMENT = 0.7


def leaks(predicted: Predicted, metrics: Record) -> Iterator[Notice]:
    source = predicted.source
    if source.divided:
        yield replace(DIVIDED_PATIENTS, slides=source.divided)
    elif source.lacks_patients:
        yield NO_PATIENTS
    for kind, whose in ((SEEN_SLIDE, "Some slides"), (SEEN_PATIENT, "Some slides' patients")):
        slides = tuple(row.slide_id for row in predicted.rows if row.seen == kind)
        if slides and predicted.scoring.include_seen and metrics["n"]:
            text = f"{whose} had trained the model, so the scores are too good."
            yield Notice(f"seen_{kind}", text, "Leave out --include-seen.", "grave", slides)
        elif not predicted.learnt.issuperset(slides):  # training has named its own
            remedy = "They are left out of any metrics, unless you add --include-seen."
            yield Notice(f"seen_{kind}", f"{whose} had trained the model.", remedy, slides=slides)


def unlike_training(predicted: Predicted, metrics: Record) -> Iterator[Notice]:
    answered = [row for row in predicted.rows if row.answer]
    if slides := [row.slide_id for row in answered if row.unlike]:
        yield UNLIKE.among(slides, len(answered))


def most_failed(predicted: Predicted, metrics: Record) -> Iterator[Notice]:
    if metrics["n_failed"] > sum(row["status"] == OK for row in predicted.inputs):
        text = "Most slides failed, so the others may not stand for the cohort."
        yield Notice("most_failed", text, "Mend them, and run the same command again.", "grave")


def at_chance(predicted: Predicted, metrics: Record) -> Iterator[Notice]:
    scores = predicted.scoring.scores
    if metrics[scores.main]["value"] is not None and (metrics["p_against_chance"] or 0) >= LEVEL:
        text = "The predictions are not clearly better than chance."
        remedy = "The maps may mean nothing." if predicted.has_map else ""
        yield Notice("at_chance", text, remedy, "grave", about_model=True)


def between_sites(predicted: Predicted, metrics: Record) -> Iterator[Notice]:
    """Whether the score within sites keeps under half of the lead over chance."""
    scores = predicted.scoring.scores
    whole = metrics[scores.main]
    within = metrics["within_sites"] and metrics["within_sites"][scores.main]
    if not (within and within["ci"] and whole["ci"]) or whole["ci"][0] <= scores.chance:
        return
    is_clearly_lower = within["ci"][1] < whole["value"]
    if is_clearly_lower and within["value"] < (whole["value"] + scores.chance) / 2:
        yield Notice(
            "between_sites",
            f"Most of the {scores.main_title} comes from differences between the "
            f"sites: it is {whole['value']:.2f} over all, and {within['value']:.2f} within them.",
            "Within one hospital, expect the lower figure.",
            "caution",
            about_model=True,
        )


def labels(predicted: Predicted, metrics: Record) -> Iterator[Notice]:
    units = predicted.scoring.units(predicted.rows)
    source = predicted.source
    if source.relabelled:
        text = f"{source.name} gives some slides other labels than the run's own table did."
        yield Notice("relabelled", text, slides=source.relabelled)
    foreign = [f"{row.slide_id} ({row.label})" for row in units if row.label and row.truth is None]
    if foreign:
        text = "Slides with a label that the model was not trained on are left out of the metrics."
        yield Notice("other_class", text, slides=tuple(foreign))
    unlabelled = tuple(row.slide_id for row in units if not row.label)
    if unlabelled and metrics["n"]:
        whose = "Slides without a label"
        if metrics["level"] == "patient":
            whose = "Slides of patients without one shared label"
        where = f" in {source.name}" if source.name else ""
        yield Notice("no_label", f"{whose}{where} are left out of the metrics.", slides=unlabelled)


def too_few(predicted: Predicted, metrics: Record) -> Iterator[Notice]:
    if not metrics["n"]:
        return
    scores = predicted.scoring.scores
    if metrics["undefined"]:
        title = scores.main_title
        yield Notice("undefined", f"The {title} is undefined: {metrics['undefined']}.")
    yield from scores.notices(predicted.scoring.scored(predicted.rows))
    if metrics["n_patients"] < _FEW_PATIENTS:
        patients = counted(metrics["n_patients"], "patient")
        text = f"The metrics rest on only {patients}, so they are less sure than they look."
        yield Notice("few_patients", text)


def false_alarms(predicted: Predicted, metrics: Record) -> Iterator[Notice]:
    """Whether the maps keep to the rate that their threshold was set for."""
    rate = predicted.false_alarms
    if not (rate and metrics["slides_with_tumour"]):
        return
    normal = metrics["slides_with_tumour"]["normal"]
    lesion = metrics["slides_with_tumour"]["lesion"]
    if normal["count"] and bdtrc(normal["count"] - 1, normal["n"], rate) < _MAX_P_VALUE:
        yield Notice(
            "false_alarms",
            f"{normal['count']} of {normal['n']} normal slides show tumour, where at most about "
            f"{100 * rate:g}% should. Do not trust the maps.",
            "The slides may differ from the training slides in stain or tissue, or have wrong "
            "labels.",
            "caution",
            about_model=True,
        )
    # A patient's label need not hold for each slide, so there a lesion may rightly be absent.
    if not predicted.has_patient_bags and lesion["count"] < _LEAST_FOUND * lesion["n"]:
        yield Notice(
            "missed_lesions",
            f"Only {lesion['count']} of {lesion['n']} slides with a lesion show tumour, so a map "
            "without any says little.",
            "A higher --model-option false_alarms finds more.",
            "caution",
            about_model=True,
        )


def folds_disagree(predicted: Predicted, metrics: Record) -> Iterator[Notice]:
    if not (predicted.false_alarms or predicted.map_follows_answer):
        return
    shares = [found.agreement for _, found in predicted.tumours() if found.agreement is not None]
    if shares and np.mean(shares) < _LEAST_AGREEMENT:
        yield Notice(
            "folds_disagree",
            f"The models that predict together disagree: on average only {np.mean(shares):.0%} of "
            "them mark a red tile.",
            "Do not trust the maps; they depend on which slides trained the model.",
            "caution",
        )


CHECKS: list[Check] = [
    leaks,
    unlike_training,
    most_failed,
    at_chance,
    between_sites,
    labels,
    too_few,
    false_alarms,
    folds_disagree,
]
