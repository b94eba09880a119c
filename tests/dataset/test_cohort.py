import copy
import dataclasses

import pytest

from pgcidl._console import Warnings
from pgcidl._units import Tiling
from pgcidl.dataset.check import examine
from pgcidl.dataset.discover import discover
from pgcidl.dataset.splits import split
from pgcidl.runs.tables import labelled
from pgcidl.settings import SlideSettings, SplitSettings


def test_each_step_returns_a_new_value_and_leaves_its_input_as_it_was(cohort, tmp_path):
    (junk := tmp_path / "s99.svs").write_text("junk")
    found = discover([cohort.slides, junk], cohort.labels, SlideSettings(), Warnings())
    before = copy.deepcopy(found)
    checked = examine(found, Tiling(32.0, 32), 1, Warnings())
    splits = split(labelled(checked, SplitSettings(), Warnings()), SplitSettings(), Warnings())
    assert found == before and not found.failures
    assert list(checked.failures) == ["s99"] and len(checked.slides) == 21
    assert splits.folds[0].test == ("s16", "s17", "s18", "s19")
    for value in (checked, checked.slides[0], checked.slides[0].facts, splits, splits.target):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(value, dataclasses.fields(value)[0].name, None)
