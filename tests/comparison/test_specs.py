import pytest

from pgcidl import PgcidlError
from pgcidl.comparison.specs import parse_specs
from pgcidl.models.registry import MODELS
from pgcidl.settings import CompareSettings


def choices(models):
    return [spec.settings for spec in parse_specs(CompareSettings("", "", "out", models=models))]


def test_groups_stand_for_the_papers_rows():
    every = [choice.model for choice in choices("all")]
    assert every[0] == "pgcidl-v3" and sorted(every) == sorted(MODELS)
    assert len(choices("baselines")) == 16
    assert [choice.fit.end_to_end for choice in choices("end-to-end-baselines")] == [True] * 7
    effects = [choice.model_options["effect"] for choice in choices("ablation-effects")]
    assert effects == ["kl", "cosine", "hellinger", "jensen-shannon"]
    assert {choice.fit.epochs for choice in choices("ablation-steps:epochs=3")} == {3}


def test_commas_inside_an_option_do_not_start_another_model():
    first, second = choices("pgcidl-paper:weighting=fixed:fixed_weights=0.5,0.3,0.2,mean")
    assert (first.model_options["fixed_weights"], second.model) == ((0.5, 0.3, 0.2), "mean")


def test_an_option_needs_a_value():
    with pytest.raises(PgcidlError, match="must be KEY=VALUE"):
        choices("abmil:wide")
