"""Tissue types: `explore`, and their part in a run's decision."""

import shutil

import numpy as np
import pandas as pd
import pytest
from other_tools import write_h5
from PIL import Image
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_mutual_info_score as agreement
from support import contents_of, json_of, write_table

import pgcidl
from pgcidl import PgcidlError
from pgcidl.cli.app import main
from pgcidl.features.bags import BagFile

SLIDES = 32
TILES = 64
WIDTH = 40
GRID = 256 * np.argwhere(np.ones((8, 8)))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Four kinds of tissue under a stronger stain of each patient's. The last kind is a lesion."""
    folder = tmp_path_factory.mktemp("stained")
    rng = np.random.default_rng(0)
    looks = rng.normal(size=(4, WIDTH))
    stains = rng.normal(size=(3, WIDTH))
    rows, kinds, bags = [], [], []
    for number in range(SLIDES):
        kinds.append(rng.integers(3 + number % 2, size=TILES))
        stain = (rng.normal(size=3) + 2 * (number // 16)) @ stains
        bags.append(looks[kinds[-1]] + 1.5 * stain + 0.5 * rng.normal(size=(TILES, WIDTH)))
        name = f"s{number:02d}"
        write_h5(folder / "bags" / f"{name}.h5", {"features": bags[-1], "coords": GRID})
        label = ("normal", "lesion")[number % 2]
        rows.append({"slide_id": name, "label": label, "patient_id": f"p{number}"})
        rows[-1] |= {"site": "AB"[number // 16], "size": int((kinds[-1] == 3).sum())}
    return folder / "bags", write_table(folder / "labels.csv", rows), kinds, bags


@pytest.fixture(scope="module")
def explored(study, tmp_path_factory):
    return pgcidl.explore(study[0], tmp_path_factory.mktemp("explored"), labels=study[1])


def tiles_of(out, slide_ids=None):
    names = slide_ids or [f"s{number:02d}" for number in range(SLIDES)]
    return pd.concat({name: pd.read_csv(out / "slides" / name / "tiles.csv") for name in names})


def test_the_types_follow_the_tissue_where_plain_k_means_finds_patients(explored, study):
    tiles = tiles_of(explored.out)
    assert list(tiles) == ["x", "y", "size", "tissue_type"]
    kinds = np.concatenate(study[2])
    patients = np.repeat(np.arange(SLIDES), TILES)
    plain = KMeans(12, n_init=1, random_state=0).fit_predict(np.concatenate(study[3]))
    assert agreement(patients, plain) > 0.5 > agreement(kinds, plain)
    assert agreement(patients, tiles.tissue_type) < 0.1 < 0.6 < agreement(kinds, tiles.tissue_type)
    wanted = pd.crosstab(patients, tiles.tissue_type.to_numpy(), normalize="index")
    assert explored.shares.filter(like="type_").to_numpy() == pytest.approx(wanted.to_numpy())


def test_the_share_between_patients_is_the_adjusted_r2_of_their_means(explored, study):
    tiles = pd.DataFrame(np.concatenate(study[3]))
    tiles = (tiles - tiles.mean()) / tiles.std()
    within = tiles.groupby(np.repeat(np.arange(SLIDES), TILES)).var().mean(axis=None)
    survey = json_of(explored.out / "explore.json")["survey"]
    assert survey["between"]["patient"] == pytest.approx(1 - within, abs=1e-3)
    assert survey["same_site"]["by_chance"] == pytest.approx(15 / 31)
    assert survey["same_site"]["share"] > 0.7
    assert all(
        sentence.split("'")[-1] in explored.report.read_text() for sentence in explored.findings
    )


def test_outliers_copies_and_bad_files_are_named(study, tmp_path, capsys):
    folder = shutil.copytree(study[0], tmp_path / "bags")
    odd = 9 * np.random.default_rng(1).normal(size=WIDTH)
    write_h5(folder / "odd.h5", {"features": study[3][0] + odd})
    write_h5(folder / "twin.h5", {"features": study[3][5][::-1]})
    (folder / "broken.h5").write_bytes(b"no features")
    with pytest.raises(SystemExit, match=r"^1$"):
        main(["explore", str(folder), "--out", str(tmp_path / "out")])
    out, err = capsys.readouterr()
    assert "Unlike the others: odd" in out and "Copies: s05 = twin." in out and "broken" in err
    assert tiles_of(tmp_path / "out", ["odd"]).x.isna().all()


def test_it_reads_each_file_at_most_three_times_and_the_budget_changes_nothing(
    explored, study, tmp_path, monkeypatch
):
    reads = []
    read = BagFile.read
    monkeypatch.setattr(BagFile, "read", lambda *given: reads.append(given[0]) or read(*given))
    out = pgcidl.explore(study[0], tmp_path, labels=study[1], memory_gb=0).out
    assert len(reads) == 2 * SLIDES  # beside the check
    assert contents_of(out / "slides") == contents_of(explored.out / "slides")


@pytest.mark.parametrize(
    "saved", ["type,name\n2,<b>fat\n", "\ufefftype;name\r\n1;\r\n2; <b>fat \r\n"]
)
def test_names_are_kept_and_stay_text(explored, study, tmp_path, saved):
    out = shutil.copytree(explored.out, tmp_path / "out")
    (out / "tissue_type_names.csv").write_text(saved)
    page = pgcidl.explore(study[0], out, labels=study[1]).report.read_text()
    assert "Type 2: &lt;b&gt;fat" in page
    for wrong in ("type,name\n13,fat\n", "type,name\n1,a\n1,b\n", "fat\n", ""):
        (out / "tissue_type_names.csv").write_text(wrong)
        with pytest.raises(PgcidlError, match="one row for each type from 1 to 12"):
            pgcidl.explore(study[0], out, labels=study[1])


def test_other_folders_and_too_few_tiles_are_refused(explored, study, tmp_path):
    with pytest.raises(PgcidlError, match="other slides or settings"):
        pgcidl.explore(sorted(study[0].iterdir())[1:], explored.out)
    with pytest.raises(PgcidlError, match="already holds other files"):
        pgcidl.explore(study[0], study[1].parent)
    write_h5(tmp_path / "a.h5", {"features": study[3][0][:30]})
    with pytest.raises(PgcidlError, match="at least 40 tiles"):
        pgcidl.explore(tmp_path / "a.h5", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("options", [{}, {"label_column": "size", "regression": True}])
def test_the_types_contributions_add_up_and_the_lesion_decides(study, tmp_path, options):
    result = pgcidl.train(*study[:2], tmp_path, folds=2, **options)
    added = pd.read_csv(tmp_path / "tissue_type_contributions.csv")
    by_type = added.filter(like="type_")
    assert (by_type.sum(axis=1) + added.bias).tolist() == pytest.approx(added.logit, abs=1e-4)
    tiles = tiles_of(tmp_path)
    slide = tiles.index.get_level_values(0)
    evidence = tiles.get("contribution_value")
    if evidence is None:
        evidence = tiles.contribution_lesion - tiles.contribution_normal
    sums = evidence.groupby([slide, tiles.tissue_type.to_numpy()]).sum().unstack(fill_value=0)
    total = sums.sum(axis=1)
    types = result.tissue_types
    assert types.part.tolist() == pytest.approx(sums.apply(total.cov) / total.var(), abs=1e-4)
    assert (types.part_low <= types.part).all() and (types.part <= types.part_high).all()
    is_lesion = (
        pd.Series(np.concatenate(study[2]) == 3).groupby(tiles.tissue_type.to_numpy()).mean()
    )
    assert types.part[is_lesion > 0.5].sum() > 0.5
    assert "Which tissue decides?" in result.report.read_text()


def test_a_test_split_shapes_no_type_and_predict_keeps_types_and_names(study, tmp_path):
    table = pd.read_csv(study[1]).assign(split=["train"] * 24 + ["test"] * 8)
    run = pgcidl.train(study[0], table, tmp_path / "run").out
    fewer = pgcidl.train(study[0], table[:28], tmp_path / "fewer").out
    stored = "model/tissue-types.safetensors"
    assert (run / stored).read_bytes() == (fewer / stored).read_bytes()
    (run / "tissue_type_names.csv").write_text("type,name\n1,stroma\n")
    assert "Type 1: stroma" in pgcidl.train(study[0], table, run).report.read_text()
    predicted = pgcidl.predict(run, study[0] / "s31.h5", tmp_path / "predicted")
    assert predicted.tissue_types.name[1] == "stroma"
    assert tiles_of(predicted.out, ["s31"]).tissue_type.equals(tiles_of(run, ["s31"]).tissue_type)


def test_a_gallery_shows_its_types_own_tiles_from_different_patients(cohort, tmp_path):
    out = pgcidl.explore(cohort.slides, tmp_path, labels=cohort.labels, encoder="tiny").out
    patient_of = {row["slide_id"]: row["patient_id"] for row in cohort.rows}
    for number, slide_ids in enumerate(json_of(out / "tissue-types/gallery.json")["slides"], 1):
        assert len({patient_of[name] for name in slide_ids}) == len(slide_ids) > 0
        first = np.asarray(Image.open(out / f"tissue-types/{number}.jpg"))[20:140, 20:140]
        pixels = np.asarray(Image.open(cohort.slides / f"{slide_ids[0]}.tiff"))
        tiles = tiles_of(out, slide_ids[:1]).query("tissue_type == @number")
        colours = pixels[tiles.y + tiles["size"] // 2, tiles.x + tiles["size"] // 2]
        assert np.abs(colours - first.mean((0, 1))).max(1).min() < 3
