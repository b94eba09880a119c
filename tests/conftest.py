import gc
from types import SimpleNamespace

import pytest
import torch
from glands import gland_cohort, token_spec
from hypothesis import settings
from outcomes import outcome_cohort
from support import GPU, LESION, scene, short_default_training, tiny_spec, write_slide, write_table

import pgcidl
from pgcidl.encoders import registry
from pgcidl.encoders.encoder import Encoder

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("agreement")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and GPU == "cuda" and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="there is no GPU"))


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all that was imported


@pytest.fixture(scope="session", autouse=True)
def _tiny_encoder_and_own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(registry.PRESETS, "tiny", tiny_spec())
        patch.setitem(registry.PRESETS, "tiny-tokens", token_spec())
        # So that tests mean the same on every processor. Those of bfloat16 ask for it.
        patch.setattr("pgcidl.compute.runtime.fastest_precision", lambda device: "float32")
        patch.setenv("PGCIDL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _blank_charts(request, monkeypatch):
    """Charts take a third of a small run. The shared runs below still draw theirs."""
    if request.path.parent.name != "reporting":
        monkeypatch.setattr("pgcidl.reporting.charts.svg_of", lambda _: b"<svg/>")


@pytest.fixture
def no_comparison_figures(monkeypatch):
    for kind in ("score", "map", "vector"):
        monkeypatch.setattr(f"pgcidl.comparison.report._{kind}_figures", lambda *_: ())


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    """Twenty drawn slides of ten patients; the last four are the test split. Read-only."""
    folder = tmp_path_factory.mktemp("cohort")
    rows = []
    for index in range(20):
        name, tumour = f"s{index:02d}", index % 2 == 1
        write_slide(folder / "slides" / f"{name}.tiff", scene(index, LESION if tumour else None))
        rows.append(
            {
                "slide_id": name,
                "label": "tumour" if tumour else "normal",
                "patient_id": f"p{index // 2}",
                "split": "test" if index >= 16 else "train",
            }
        )
    unsplit = [{name: row[name] for name in row if name != "split"} for row in rows]
    return SimpleNamespace(
        slides=folder / "slides",
        rows=rows,
        labels=write_table(folder / "labels.csv", rows),
        unsplit=write_table(folder / "unsplit.csv", unsplit),
        test_slides=[folder / "slides" / f"{row['slide_id']}.tiff" for row in rows[16:]],
    )


@pytest.fixture(scope="session")
def train(cohort):
    """`pgcidl.train` on the cohort, with quick settings that a test may override."""

    def run(out, inputs=cohort.slides, labels=cohort.labels, **options):
        quick = {"encoder": "tiny", "epochs": 2, "maps": "none", "device": "cpu", "workers": 1}
        with short_default_training():
            return pgcidl.train(inputs, labels, out, **quick | options)

    return run


@pytest.fixture(scope="session")
def trained(train, tmp_path_factory):
    """A finished run on the table's split, with maps. Read-only."""
    return train(tmp_path_factory.mktemp("trained"), epochs=20, maps="all").out


@pytest.fixture(scope="session")
def cross_validated(train, cohort, tmp_path_factory):
    """A finished run of three folds. Read-only."""
    return train(tmp_path_factory.mktemp("folds"), labels=cohort.unsplit, folds=3).out


@pytest.fixture
def encoded_tiles(monkeypatch):
    """The size of each batch of real tiles that any encoder is given."""
    sizes, pixels = [], Encoder.pixels

    def counting(self, tiles):
        if tiles.any():  # an encoder finds its own width from one black tile
            sizes.append(len(tiles))
        return pixels(self, tiles)

    monkeypatch.setattr(Encoder, "pixels", counting)
    return sizes


@pytest.fixture(scope="session")
def outcomes(tmp_path_factory):
    """Feature files with a time, a number, covariates and two mutations. Read-only."""
    return outcome_cohort(tmp_path_factory.mktemp("outcomes"))


@pytest.fixture(scope="session")
def fit(outcomes):
    """`pgcidl.train` on that cohort, or on other rows of it."""

    def run(out, rows=None, **options):
        labels = write_table(out.with_suffix(".csv"), rows) if rows else outcomes.labels
        with short_default_training():
            return pgcidl.train(
                outcomes.bags, labels, out, **{"maps": "none", "workers": 1} | options
            )

    return run


@pytest.fixture(scope="session")
def survival_run(fit, tmp_path_factory):
    """Three folds of survival, with covariates and maps. Read-only."""
    outcome = {"time_column": "months", "event_column": "died", "covariates": "age,stage"}
    return fit(tmp_path_factory.mktemp("survival"), **outcome, maps="all", horizon=20).out


@pytest.fixture(scope="session")
def glands(tmp_path_factory):
    """Drawn slides with round lesions that lie on no grid, and their masks. Read-only."""
    return gland_cohort(tmp_path_factory.mktemp("glands"))


@pytest.fixture(scope="session")
def train_fine(train, glands):
    def run(out, inputs=glands.slides, labels=glands.labels, **options):
        fine = {"encoder": "tiny-tokens", "fine": True, "maps": "all", "epochs": 20}
        return train(out, inputs, labels, **fine | options)

    return run


@pytest.fixture(scope="session")
def fine_run(train_fine, tmp_path_factory):
    """A run with fine maps, from the slides' labels alone. Read-only."""
    return train_fine(tmp_path_factory.mktemp("fine")).out
