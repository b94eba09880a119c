"""What is said of a run's repeats, its learning curve and the simpler model beside it."""

from collections.abc import Iterator
from dataclasses import dataclass

from pgcidl.evaluation.chance import LEVEL
from pgcidl.evaluation.stability import PERMUTATIONS
from pgcidl.formats import Record
from pgcidl.reporting.story import Story, has_interval

_SLIGHT_GAIN = 0.01
_SIMPLER_MODELS = {
    "classification": "logistic regression",
    "regression": "ridge regression",
    "survival": "proportional-hazards ridge model",
}


@dataclass(frozen=True)
class StabilityStory:
    """Each sentence is empty where it does not apply. Earlier releases' metrics have none."""

    story: Story

    @property
    def repeats(self) -> Record:
        return self.story.metrics.get("repeats") or {}

    @property
    def curve(self) -> Record:
        return self.story.metrics.get("learning_curve") or {}

    @property
    def mean_features(self) -> Record:
        return self.story.metrics.get("mean_features") or {}

    @property
    def simpler_model(self) -> str:
        kind = _SIMPLER_MODELS.get(self.story.run.target.labels.family, "ridge model")
        return f"{kind} on the {self.story.run.model.level}s' mean features"

    @property
    def _title(self) -> str:
        return self.story.run.target.scores.main_title

    def refit_lines(self) -> list[str]:
        """The console's lines on what `--repeats` and `--learning-curve` showed."""
        return [line for line in (self.spread, self.more_patients) if line]

    def lines(self) -> list[str]:
        """All of the console's lines."""
        return [line for line in (self.beside_simpler, *self.refit_lines()) if line]

    @property
    def spread(self) -> str:
        repeats = self.repeats
        if not repeats:
            return ""
        count = len(repeats["rows"])
        if repeats["sd"] is None:
            return f"The {self._title} is defined in only {repeats['n']} of {count} repeats."
        low, high = repeats["range"]
        sentences = [
            f"Over {repeats['n']} repeats, the {self._title} has a mean of {repeats['mean']:.3f} "
            f"(SD {repeats['sd']:.3f}, from {low:.3f} to {high:.3f})."
        ]
        if repeats["n_splits"] == 1:
            sentences.append(
                "Each had the same test slides in the same folds, so this shows only the seed's "
                "effect, and not the luck of the split."
            )
        elif repeats["n_splits"] < count:
            sentences.append(f"They had only {repeats['n_splits']} different splits.")
        if repeats["first_is_lucky"]:
            what = "seed" if repeats["n_splits"] == 1 else "split"
            sentences.append(f"This run's own {what} was clearly the lucky one: report the mean.")
        return " ".join(sentences)

    @property
    def more_patients(self) -> str:
        if not self.curve:
            return ""
        *smaller, whole = (point["training_patients"] for point in self.curve["points"])
        gain = self.curve["gain"]
        unknown = "These data cannot tell whether more patients would help"
        if not smaller:
            return f"{unknown}: there are too few to train on a part of them."
        if not gain:
            return f"{unknown}: the {self._title} is undefined."
        verdict = unknown
        if self._has_interval(gain) and gain["ci"][1] < _SLIGHT_GAIN:
            verdict = "More patients like these would probably help little"
        elif self._sign(gain) > 0:
            verdict = "More patients would probably help"
        return (
            f"{verdict}: going from {smaller[-1]:,} to {whole:,} training patients changed the "
            f"{self._title} by {self._difference_text(gain)}."
        )

    @property
    def beside_simpler(self) -> str:
        difference = self.mean_features.get("difference")
        if not difference:
            return ""
        verdicts = {
            1: "The model does better than",
            0: "The model does not clearly do better or worse than",
            -1: "The model does worse than",
        }
        score = self.mean_features[self.mean_features["metric"]]["value"]
        return (
            f"{verdicts[self._sign(difference)]} a {self.simpler_model}, whose {self._title} is "
            f"{score:.3f}. The difference is {self._difference_text(difference)}."
        )

    def methods(self) -> Iterator[str]:
        if self.mean_features:
            frozen = " from the frozen encoder" if self.story.run.model.end_to_end else ""
            is_widened = self.story.scoring.cross_validated
            widened = ", both with their variance doubled" if is_widened else ""
            yield (
                f"For comparison, a {self.simpler_model}{frozen} was fitted on the same splits, "
                "with an L2 penalty chosen by inner folds of the training slides. The difference "
                f"in {self._title} had a paired bootstrap interval, and a p from "
                f"{PERMUTATIONS:,} paired permutations of the patients{widened}."
            )
        if self.repeats:
            rows = self.repeats["rows"]
            splits = f"{self.repeats['n_splits']} different splits"
            if self.repeats["n_splits"] == 1:
                splits = "the same split"
            yield (
                f"Training and testing were done {len(rows)} times, with seeds {rows[0]['seed']} "
                f"to {rows[-1]['seed']} and on {splits}; all other results are those of the first."
            )
        if self.curve and len(self.curve["points"]) > 1:
            yield (
                "For a learning curve, the model was trained again on nested, stratified subsets "
                "of each split's training patients, and tested on the same slides."
            )

    def _has_interval(self, difference: Record) -> bool:
        ci = difference["ci"]
        return has_interval(ci, self.story.metrics["n_patients"])

    def _sign(self, difference: Record) -> int:
        """The side of 0 on which both the interval and the test put a difference, or else 0."""
        if not self._has_interval(difference) or difference["p"] >= LEVEL:
            return 0
        low, high = difference["ci"]
        return int(low > 0) - int(high < 0)

    def _difference_text(self, difference: Record) -> str:
        p = "p < 0.001" if difference["p"] < 0.001 else f"p = {difference['p']:.3f}"
        if not self._has_interval(difference):
            return f"{difference['value']:+.3f} ({p})"
        low, high = difference["ci"]
        return f"{difference['value']:+.3f} (95% interval {low:+.3f} to {high:+.3f}, {p})"
