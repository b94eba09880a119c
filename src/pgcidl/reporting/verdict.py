"""A run's and a slide's answer in plain sentences, with how far to trust each."""

import re
from collections.abc import Iterable

from pgcidl._console import FEWEST_FOR_INTERVAL
from pgcidl._names import counted
from pgcidl.evaluation.chance import LEVEL
from pgcidl.evaluation.predictions import Answer
from pgcidl.formats import Record
from pgcidl.runs.folder import Run
from pgcidl.runs.scoring import Score

_FEW_PATIENTS = 50
_CONFIDENT = 0.85
_GRAVE = "Do not trust|too good|trained on|chance|unreliable|site alone"


def main_score(run: Run, metrics: Record) -> Score | None:
    """The run's main score, if it has one."""
    if not metrics["n"] or (own := metrics[name := run.target.main_metric])["value"] is None:
        return None
    counts = metrics["n"], metrics["n_patients"], metrics["level"]
    return Score(run.target.headlines[name], own["value"], own["ci"], *counts)


def score_text(score: Score) -> str:
    ci = score.ci if score.patients >= FEWEST_FOR_INTERVAL else None
    interval = f" (95% interval {ci[0]:.2f} to {ci[1]:.2f})" if ci and ci[0] < ci[1] else ""
    return f"{score.name} {score.value:.2f}{interval} on {counted(score.count, score.level)}"


def tested_sentence(score: Score | None) -> str:
    if score is None:
        return "The model does not record how well it did when it was tested."
    return f"When it was tested, the model had {score_text(score)} that it had not learnt from."


def headline(run: Run, metrics: Record) -> tuple[str, str]:
    """The answer, and one line on how far to trust it."""
    if (score := main_score(run, metrics)) is None:
        count = counted(metrics["flow"]["analysed"] - metrics["flow"]["training_only"], "slide")
        return f"The model answered for {count}.", tested_sentence(run.tested)
    answer = f"{score_text(score)}."
    if confusion := metrics.get("confusion"):
        right = sum(row[number] for number, row in enumerate(confusion))
        answer = f"The model was right on {right} of {counted(score.count, score.level)}: "
        answer += f"{score_text(score).rpartition(' on ')[0]}."
    return answer, _trust(run, metrics)


def _trust(run: Run, metrics: Record) -> str:
    is_training, patients = run.command == "train", metrics["n_patients"]
    if run.divided_patients or (metrics["n_seen"] and run.scoring.include_seen):
        return "This is too good: the model had learnt from some of these patients."
    if (metrics.get("p_against_chance") or 0) >= LEVEL:
        return "Do not rely on it: this is not clearly better than chance."
    if is_training and not run.knows_patients:
        return (
            "Take care: patients were not all given, so it may have learnt from these patients' "
            "other slides."
        )
    if patients < _FEW_PATIENTS:
        return f"Take it as a first hint: it rests on only {counted(patients, 'patient')}."
    if not is_training:
        return f"This is a test on new slides. {tested_sentence(run.tested)}"
    if run.settings.get("split_by", "patient") != "patient":
        return "The model had not seen these hospitals, so this is a fair guide to a new one."
    return "The model had not seen these patients. Expect it to do less well in another hospital."


def slide_trust(answer: Answer, is_unlike: bool | None) -> str:
    if is_unlike:
        return "Do not rely on it: the slide is unlike those that the model learnt from."
    if len(answer.could_be) > 1:
        return f"Uncertain: it could be {' or '.join(answer.could_be)}."
    if answer.could_be and answer.confidence >= _CONFIDENT:
        return "The model is confident, though it can be wrong."
    if answer.could_be:
        return f"Likely, but about {10 * (1 - answer.confidence):.0f} in 10 such answers are wrong."
    if isinstance(answer.prediction, str):
        return "Too few slides trained the model to say how sure this is."
    return "One slide's estimate is rough."


def gravest_first(warnings: Iterable[str]) -> list[str]:
    """Each warning once, starting with those that put the answer in doubt."""
    return sorted(dict.fromkeys(warnings), key=lambda text: not re.search(_GRAVE, text))
