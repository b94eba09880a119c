"""Flags, TOML, Python and `run.json` must agree on every option."""

import dataclasses
import doctest
import importlib
import inspect
import json
import shutil
from pathlib import Path

import pytest
from support import LESION, json_of, scene, tiny_spec, write_slide

import pgcidl
from pgcidl.cli.app import main
from pgcidl.encoders import registry
from pgcidl.settings import COMMANDS

# A value for every option that is not its default.
VALUES = {
    **dict.fromkeys(("slide_column", "label_column", "patient_column", "site_column"), "007"),
    **dict.fromkeys(("tile_px", "folds", "seed", "epochs", "workers", "slides_per_step"), 32),
    **dict.fromkeys(("tile_um", "slide_mpp", "encoder_lr", "head_lr", "sensitivity"), 0.25),
    **dict.fromkeys(("tile_folders", "keep_ink", "ordinal", "class_weighting", "augment"), True),
    **dict.fromkeys(
        ("end_to_end", "dry_run", "include_seen", "icc", "keep_blur", "keep_folds"), True
    ),
    **dict.fromkeys(("masks", "cache", "annotations", "preview"), "/some/where"),
    **dict.fromkeys(("classes", "tumour_classes", "models"), "a,b"),
    **dict.fromkeys(("normal_class", "model", "encoder", "device", "ray", "shard"), "word"),
    **{"stain": "macenko", "level": "patient", "split_by": "site", "maps": "none"},
    **{"recipe": "paper", "second_pass": "exact", "precision": "float32"},
    **dict.fromkeys(("split_column", "time_column", "event_column", "censored_column"), "007"),
    **dict.fromkeys(("regression", "worst_slide", "allow_patient_overlap", "fine"), True),
    **{"horizon": 12.5, "covariates": "a,b", "mask_values": "1=tumour"},
    **dict.fromkeys(("splits", "outlines"), "/some/where"),
    **{"encoder_stages": 2, "steps": 7, "error_rate": 0.25, "memory_gb": 0.5},
}
REQUIRED = {
    "inspect": "in",
    "extract": "in --out out",
    "train": "in --out out",
    "compare": "in --out out",
    "predict": "run in --out out",
}
FUNCTIONS = [name for name in pgcidl.__all__ if name != "PgcidlError"]


@pytest.mark.parametrize("command", REQUIRED)
def test_flags_and_toml_reach_the_function_under_its_own_names(command, tmp_path, monkeypatch):
    parameters = inspect.signature(getattr(pgcidl, command)).parameters
    names = parameters.keys() - {"inputs", "run", "out", "labels", "model_options"}
    values, calls = {name: VALUES[name] for name in names}, []
    module = importlib.import_module(f"pgcidl.workflows.{command}")
    monkeypatch.setattr(module, command, lambda **given: calls.append(given))
    monkeypatch.setattr("pgcidl.cli.output.show", lambda *_: 0)
    (toml := tmp_path / "a.toml").write_text(
        "\n".join(f"{name} = {json.dumps(value)}" for name, value in values.items())
    )
    flags = [f"--{n.replace('_', '-')}" + ("" if v is True else f"={v}") for n, v in values.items()]
    for extra in (flags, [f"--config={toml}"]):
        with pytest.raises(SystemExit, match=r"^0$"):
            main([command, *REQUIRED[command].split(), *extra])
    for given in calls:
        for name, value in values.items():
            assert given[name] in (value, [value], Path(str(value))), name
    assert len(calls) == 2


def test_run_json_has_every_option_that_can_change_a_result_and_no_other(trained):
    unrecorded = {"inputs", "labels", "out", "masks", "tile_folders", "dry_run"}
    unrecorded |= {"device", "workers", "cache", "ray", "memory_gb"}
    unrecorded |= {"covariates", "splits", "outlines"}  # the digest of the inputs covers them
    unrecorded |= {"allow_patient_overlap"}
    names = {n for n in inspect.signature(pgcidl.train).parameters if not n.endswith("_column")}
    assert json_of(trained / "run.json")["settings"].keys() == names - unrecorded | {"filters"}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_states_each_default_that_is_a_value(command, capsys, monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 400)
    with pytest.raises(SystemExit, match=r"^0$"):
        main([command, "--help"])
    lines = capsys.readouterr().out.splitlines()
    for field in dataclasses.fields(COMMANDS[command]):
        if type(field.default) in (str, int, float):
            (line,) = [line for line in lines if f" --{field.name.replace('_', '-')} " in line]
            assert f"Default: {field.default}." in line


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_public_function_explains_each_parameter(name):
    lines = inspect.getdoc(function := getattr(pgcidl, name)).splitlines()
    heads = [line.partition(" :")[0] for line in lines]
    for parameter in inspect.signature(function).parameters:
        assert len(lines[heads.index(parameter) + 1].split()) >= 2


@pytest.mark.usefixtures("no_comparison_figures")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_public_functions_example_runs(name, cohort, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(registry.PRESETS, registry.DEFAULT_ENCODER, tiny_spec())
    shutil.copytree(cohort.slides, "slides")
    shutil.copytree(trained, "trained")
    shutil.copy(cohort.labels, "labels.csv")
    write_slide(Path("new-slides/new.tiff"), scene(99, LESION))
    text = getattr(pgcidl, name).__doc__
    example = doctest.DocTestParser().get_doctest(text, {"pgcidl": pgcidl}, name, None, None)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
