"""A mistake in a call from Python gets a `PgcidlError`, with the command's message."""

import inspect
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pgcidl
from pgcidl import PgcidlError
from pgcidl.settings import COMMANDS, TrainSettings

FUNCTIONS = [name for name in pgcidl.__all__ if name != "PgcidlError"]
TABLE = pd.DataFrame({"a": range(100)})
WRONG = object(), TABLE, {1: 2}, [[None]], np.ones((2, 2, 2, 2))


@pytest.fixture(scope="module")
def calls(train, trained, cohort):
    """Each public function and method, with arguments that it accepts."""
    model = pgcidl.load(trained)
    answer = model(np.ones((4, 12)))
    result = train(trained, epochs=20, maps="all")
    paths = {"run": trained, "folder": trained, "inputs": cohort.slides, "labels": cohort.labels}
    values = paths | {"out": "out", "name": "mean", "in_features": 4, "classes": 2}
    values |= {"slide": np.ones((4, 12)), "slide_id": "s17"}
    functions = [getattr(pgcidl, name) for name in FUNCTIONS]
    functions += [model, model.vectors, answer.map, answer.fine_map, answer.to_anndata, answer.plot]
    functions += [result.map, result.fine_map, result.to_anndata, result.plot]
    found = []
    for function in functions:
        parameters = inspect.signature(function).parameters.values()
        required = [p.name for p in parameters if p.default is p.empty]
        found.append((function, {name: values[name] for name in required}))
    return found


def test_arguments_that_do_not_fit_the_signature_are_named(calls):
    for function, given in calls:
        with pytest.raises(PgcidlError, match=r"is one too many|takes no arguments"):
            function(*"abcde")
        with pytest.raises(PgcidlError, match="no setting named 'colour'"):
            function(**given, colour=1)
        for name in given.keys() - {"labels"}:
            others = {other: value for other, value in given.items() if other != name}
            with pytest.raises(PgcidlError, match=rf"{name} is required|needs slides"):
                function(**others)
            with pytest.raises(PgcidlError, match=f"Did you mean {name}"):
                function(**others, **{f"{name}s": given[name]})
        if given:
            with pytest.raises(PgcidlError, match="by its name, and by position"):
                function("a", **given)


def test_a_value_of_the_wrong_type_gets_a_short_message(calls, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for function, given in calls:
        for name in inspect.signature(function).parameters:
            for value in WRONG:
                if value is TABLE and name == "labels":
                    continue
                if isinstance(value, dict) and name in ("model_options", "models"):  # names
                    continue
                with pytest.raises(PgcidlError) as caught:
                    function(**given | {name: value})
                assert len(str(caught.value)) < 250, name
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("given", "options", "cause"),
    [
        (None, {}, "slide cannot be None"),
        ([], {}, "list of slides is empty"),
        ([[1, 2], [3]], {}, "Give a path, or an array"),
        (["a.svs", np.ones((4, 12))], {}, "all paths or all arrays"),
        ([np.ones((4, 12)), np.ones((4, 5))], {}, "The array 1 has 5 values"),
        ([np.ones((4, 12))] * 2, {"coords": np.ones((4, 2))}, "a list of as many"),
    ],
)
def test_a_bad_list_of_slides_names_its_cause(trained, given, options, cause):
    with pytest.raises(PgcidlError, match=cause):
        pgcidl.load(trained)(given, **options)


def test_a_wrong_device_and_a_path_through_a_file_are_bad_input(train, trained, cohort):
    with pytest.raises(PgcidlError, match="Use auto, cpu"):
        pgcidl.load(trained, device="gpu")
    with pytest.raises(PgcidlError, match="Check the path"):
        train(cohort.labels / "run")


def test_the_values_that_a_notebook_has_are_taken():
    settings = TrainSettings.of(
        inputs=map(Path, "ab"), out="out", folds=np.int64(3), covariates=TABLE.columns
    )
    assert settings == TrainSettings.of(
        inputs=[Path("a"), Path("b")], labels=None, out="out", folds=3, covariates=["a"]
    )
    assert COMMANDS["compare"].of(inputs=pd.Series(["a", "b"]), out="out").inputs == ["a", "b"]
