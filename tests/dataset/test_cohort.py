import copy
import dataclasses

import pytest

from pgcidl._notices import Notices
from pgcidl._units import Tiling
from pgcidl.dataset.check import examine
from pgcidl.dataset.select import discover_study, training_cohort
from pgcidl.dataset.splits import split
from pgcidl.settings import TrainSettings


def test_each_step_returns_a_new_value_and_leaves_its_input_as_it_was(cohort, tmp_path):
    (junk := tmp_path / "s99.svs").write_text("junk")
    settings = TrainSettings.of(inputs=[cohort.slides, junk], labels=cohort.labels, out="run")
    found = discover_study(settings, Notices())
    before = copy.deepcopy(found)
    checked = examine(found, Tiling(32.0, 32), 1, Notices())
    splits = split(training_cohort(checked, settings, Notices()), settings, Notices())
    assert found == before and not found.failures
    assert list(checked.failures) == ["s99"] and len(checked.slides) == 21
    assert splits.folds[0].test == ("s16", "s17", "s18", "s19")
    for value in (checked, checked.slides[0], checked.slides[0].facts, splits, splits.target):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(value, dataclasses.fields(value)[0].name, None)
