"""Flags, TOML, Python and `run.json` must agree on every option."""

import doctest
import importlib
import inspect
import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import shapely
from other_tools import SIDE_PX
from support import LESION, contents_of, scene, tiny_spec, write_slide, write_table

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
    **dict.fromkeys(("masks", "regions", "cache", "annotations", "preview"), "/some/where"),
    **dict.fromkeys(("classes", "tumour_classes", "models"), "a,b"),
    **dict.fromkeys(("normal_class", "model", "encoder", "device", "ray", "shard"), "word"),
    **{"stain": "macenko", "level": "patient", "split_by": "site", "maps": "none"},
    **{"recipe": "paper", "second_pass": "exact", "precision": "float32"},
    **dict.fromkeys(("split_column", "time_column", "event_column", "censored_column"), "007"),
    **dict.fromkeys(("regression", "worst_slide", "allow_patient_overlap", "fine"), True),
    **{"horizon": 12.5, "covariates": "a,b", "mask_values": "1=tumour"},
    **dict.fromkeys(("splits", "outlines", "runs"), "/some/where"),
    **{"by": "age", "repeats": 2, "learning_curve": True},
    **{"encoder_stages": 2, "steps": 7, "error_rate": 0.25, "memory_gb": 0.5},
}
REQUIRED = {
    "inspect": "in",
    "extract": "in --out out",
    "explore": "in --out out",
    "train": "in --out out",
    "compare": "in --out out",
    "predict": "run in --out out",
}
TRAINING = COMMANDS["train"].declarations()
FUNCTIONS = [name for name in pgcidl.__all__ if name != "PgcidlError"]


@pytest.mark.parametrize("command", REQUIRED)
def test_flags_and_toml_reach_the_function_under_its_own_names(command, tmp_path, monkeypatch):
    parameters = inspect.signature(getattr(pgcidl, command)).parameters
    names = parameters.keys() - {"inputs", "run", "out", "labels", "model_options"}
    if command == "predict":
        names.remove("model")  # a module, which no flag can give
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


def test_extract_refuses_an_option_of_training(capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        main(["extract", "in", "--out=out", "--regression"])
    assert "No such option" in capsys.readouterr().err
    with pytest.raises(pgcidl.PgcidlError, match="no setting named 'regression'"):
        pgcidl.extract("in", "out", regression=True)


@pytest.fixture(scope="module")
def study(outcomes, tmp_path_factory):
    """A finished run's options, and `changes` that can be trained with, by the option they try."""
    folder = tmp_path_factory.mktemp("study")
    given = [row for row in outcomes.rows if row["slide_id"].endswith("a")][:24]
    rows = [
        {"slide_id": row["slide_id"], "label": row["BRAF"], "patient_id": row["patient_id"]}
        | {"other_id": given[number - 1]["slide_id"], "odd": number % 2, "pair": number // 2}
        | {"ward": number % 3, "side": "test" if number < 8 else "train"}
        | {name: row[name] for name in ("months", "died", "age")}
        for number, row in enumerate(given)
    ]
    sides = [{"slide_id": row["slide_id"], "split": row["side"]} for row in rows]
    outlines = folder / "outlines"
    outlines.mkdir()
    area = shapely.box(0, 0, 2 * SIDE_PX, 4 * SIDE_PX).__geo_interface__
    lesion = json.dumps(
        {"type": "Feature", "geometry": area, "properties": {"classification": "Tumor"}}
    )
    for row in rows:
        if row["label"]:
            (outlines / f"{row['slide_id']}.geojson").write_text(lesion)
    options = {
        "inputs": [outcomes.bags / f"{row['slide_id']}.h5" for row in rows],
        "labels": write_table(folder / "labels.csv", rows),
        **{"folds": 2, "maps": "all", "workers": 1, "normal_class": "0"},
    }
    values = {
        "inputs": options["inputs"][1:],
        "labels": write_table(folder / "odd.csv", [row | {"label": row["odd"]} for row in rows]),
        **{"label_column": "odd", "slide_column": "other_id", "patient_column": "pair"},
        **{"site_column": "ward", "split_column": "side", "covariates": "age"},
        "splits": write_table(folder / "split.csv", sides),
        **{"outlines": outlines, "allow_patient_overlap": True},
        **{"device": "cpu", "workers": 2, "cache": folder / "cache", "memory_gb": 0},
    }
    changes = {name: {name: value} for name, value in values.items()}
    for name in ("event_column", "censored_column"):
        changes[name] = {"time_column": "months", name: "died", "normal_class": None}
    changes["time_column"] = changes["event_column"] | {"time_column": "age"}
    out = pgcidl.train(**options, out=folder / "run").out
    return SimpleNamespace(out=out, options=options, changes=changes)


def results_of(out):
    tables = {name: (out / name).read_bytes() for name in ("predictions.csv", "metrics.json")}
    return tables, contents_of(out / "model"), contents_of(out / "slides")


ADDED = "by", "repeats", "learning_curve"  # to a finished run, as tests/workflows checks


# A dry run has no result, and tests/compute compares a cluster's with one machine's.
@pytest.mark.parametrize("name", sorted(TRAINING.keys() - {"out", "dry_run", "ray", *ADDED}))
def test_a_finished_folder_refuses_a_changed_option_unless_it_changes_no_result(
    name, study, tmp_path
):
    options = study.options | {"out": shutil.copytree(study.out, tmp_path / "run")}
    other = {**VALUES, "model": "mean", "model_options": {"smoothing": "off"}, "normal_class": "1"}
    options |= study.changes.get(name) or {name: other[name]}
    try:
        pgcidl.train(**options)
    except pgcidl.PgcidlError as error:
        # So that no option escapes by a value that would be refused in any folder.
        is_guarded = TRAINING[name].option.recorded or name in ("masks", "regions", "tile_folders")
        assert is_guarded or "holds a run" in str(error)
    else:
        afresh = pgcidl.train(**options | {"out": tmp_path / "afresh"})
        assert results_of(afresh.out) == results_of(study.out)
    assert contents_of(tmp_path / "run") == contents_of(study.out)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_states_each_default_that_is_a_value(command, capsys, monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 400)
    with pytest.raises(SystemExit, match=r"^0$"):
        main([command, "--help"])
    lines = capsys.readouterr().out.splitlines()
    for declared in COMMANDS[command].declarations().values():
        if type(declared.default) in (str, int, float):
            (line,) = [line for line in lines if re.match(rf"\W*{declared.flag} ", line)]
            assert f"Default: {declared.default}." in line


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
