"""What a run says of its scores and its maps, and when it warns of them."""

import json
import shutil

import numpy as np
import pytest
from agreement import assert_outputs_agree, console_of, lead_of, text_of
from scipy.stats import fisher_exact
from sklearn.metrics import confusion_matrix, roc_auc_score
from support import json_of, rows_of, train_on_bags, write_bags, write_table

import pgcidl
from pgcidl import PgcidlError
from pgcidl._notices import Notice
from pgcidl.cli.app import main
from pgcidl.evaluation.checks import CHECKS
from pgcidl.evaluation.classification import ClassScores
from pgcidl.evaluation.scores import Metric
from pgcidl.viewer.catalogue import open_runs
from pgcidl.viewer.content import overview
from pgcidl.workflows.qupath import qupath


@pytest.fixture(scope="module")
def run(train, cohort, tmp_path_factory):
    out = tmp_path_factory.mktemp("alarms")
    options = {"false_alarms": 0.04}
    return train(out, labels=cohort.unsplit, folds=2, maps="all", model_options=options).out


def test_the_report_counts_the_slides_that_have_tumour_tiles(run, cohort):
    red = [
        any(
            t["factor"] == "tumour" for t in rows_of(run / "slides" / row["slide_id"] / "tiles.csv")
        )
        for row in cohort.rows
    ]
    metrics, page = json_of(run / "metrics.json"), (run / "report.html").read_text()
    alarms = sum(red[::2])
    assert all(red[1::2]) and alarms <= 2  # each fold's threshold comes from five normal slides
    assert metrics["slides_with_tumour"] == {
        "normal": {"n": 10, "count": alarms, "value": alarms / 10},
        "lesion": {"n": 10, "count": 10, "value": 1},
    }
    assert f"{alarms} of 10" in page and "about 4% of normal slides" in page
    methods = (run / "methods.txt").read_text()
    assert "about 4% of normal slides" in methods and "hospitals" not in methods
    assert not [warning for warning in metrics["warnings"] if "map" in warning]


def test_red_normal_slides_and_missed_lesions_are_warned_of(run, cohort, tmp_path):
    other = {"normal": "tumour", "tumour": "normal"}
    rows = [{"slide_id": row["slide_id"], "label": other[row["label"]]} for row in cohort.rows]
    out = pgcidl.predict(run, cohort.slides, tmp_path / "out", maps="none", workers=1).out
    metrics = pgcidl.evaluate(out, write_table(tmp_path / "a.csv", rows), include_seen=True).metrics
    said = " ".join(metrics["warnings"])
    red = metrics["slides_with_tumour"]["lesion"]["count"]
    assert red <= 1  # a false alarm, by the true labels
    assert "10 of 10 normal slides show tumour" in said and f"Only {red} of 10 slides" in said


@pytest.mark.parametrize(("agreement", "is_doubted"), [(0.5, True), (0.9, False)])
def test_folds_that_disagree_are_warned_of(run, cohort, tmp_path, agreement, is_doubted):
    out = shutil.copytree(run, tmp_path / "run")
    assert json_of(out / "slides/s01/slide.json")["factors"]["tumour"]["agreement"] == 1
    for path in out.glob("slides/*/slide.json"):
        slide = json_of(path)
        slide["factors"]["tumour"]["agreement"] = agreement
        path.write_text(json.dumps(slide))
    doubts = pgcidl.evaluate(out, cohort.unsplit).metrics["warnings"]
    assert ("together disagree" in " ".join(doubts)) == is_doubted


def test_without_a_normal_class_nothing_is_called_tumour_but_the_stored_factor(
    train, cohort, tmp_path, caplog
):
    rows = [
        row | {"label": "ab"[n % 2], "site": f"site {n % 3}"} for n, row in enumerate(cohort.rows)
    ]
    labels = write_table(tmp_path / "labels.csv", rows)
    with caplog.at_level("INFO"):
        out = train(tmp_path / "run", labels=labels, epochs=20, maps="all").out
    assert "features that differ between the 3 hospitals" in caplog.text
    assert "between the training hospitals" in (out / "methods.txt").read_text()
    qupath(folder=out, out=tmp_path / "export", tiles=True)
    for path in (out / "slides/s17/factors.geojson", tmp_path / "export/tiles/s17.geojson"):
        assert "Class marker" in path.read_text() and "Tumo" not in path.read_text()
    page = (out / "report.html").read_text()
    assert "Class marker" in page and "Tumour" not in page and "“tumour”" not in page
    assert overview(out, open_runs(out), [])["factors"][0]["name"] == "Class marker"
    assert "tumour" in {tile["factor"] for tile in rows_of(out / "slides/s17/tiles.csv")}
    assert json_of(out / "metrics.json")["slides_with_tumour"] is None


def noise(slides, tiles=8, width=4):
    return np.random.default_rng(0).normal(size=(slides, tiles, width))


def notices_of(out):
    notices = json_of(out / "run.json")["notices"] + json_of(out / "metrics.json")["notices"]
    return {notice["code"]: notice for notice in notices}


def test_six_plain_lesions_among_a_hundred_patients_beat_chance(tmp_path):
    bags = noise(100, 16)
    bags[:6, :6, 0] += 8
    rows = [{"label": "tumour" if n < 6 else "normal"} for n in range(100)]
    result = train_on_bags(tmp_path, rows, bags)
    assert result.metrics["p_against_chance"] < 0.01
    assert result.metrics["auc"]["ci"][0] > 0.5
    assert lead_of(result.out).startswith("The model was right on")


def test_a_model_that_never_finds_the_rare_class_is_not_flattered(tmp_path):
    rows = [{"label": "mutant" if n < 6 else "wild"} for n in range(60)]
    result = train_on_bags(tmp_path, rows, noise(60), folds=2)
    assert result.metrics["accuracy"]["value"] == 0.9
    lead = lead_of(result.out)
    assert "right on 0 of 6 slides labelled mutant and 54 of 54 labelled wild" in lead
    assert "54 of 60" not in lead


def test_labels_of_noise_in_twenty_classes_of_three_score_about_a_half(tmp_path):
    rows = [{"label": f"kind {n % 20}"} for n in range(60)]
    auc = train_on_bags(tmp_path, rows, noise(60)).metrics["auc"]
    assert auc["value"] == pytest.approx(0.5, abs=0.1)
    assert auc["ci"][0] <= 0.5 <= auc["ci"][1]


def two_sites():
    """Sixty patients, whose features tell only the site. In the east, most do badly."""
    rng = np.random.default_rng(1)
    rows = []
    for number in range(60):
        is_east = number % 2
        is_typical = number % 10 > 1
        rows.append(
            {
                "site": "east" if is_east else "west",
                "status": "mutant" if is_east == is_typical else "wild",
                "size": rng.normal(4 * is_east),
                "months": rng.exponential(2 if is_east else 40),
                "died": int(number % 7 > 0),
            }
        )
    bags = noise(60)
    bags[1::2, :, 0] += 3
    return rows, bags


@pytest.mark.parametrize(
    ("target", "score"),
    [
        ({"label_column": "status"}, "auc"),
        ({"label_column": "size", "regression": True}, "pearson_r"),
        ({"time_column": "months", "event_column": "died"}, "c_index"),
    ],
    ids=["classes", "number", "survival"],
)
def test_the_score_within_sites_stands_beside_the_headline(tmp_path, target, score):
    result = train_on_bags(tmp_path, *two_sites(), folds=3, **target)
    assert_outputs_agree(result.out)  # which computes both scores by brute force
    within = result.metrics["within_sites"][score]["value"]
    assert within < result.metrics[score]["value"] - 0.1
    assert f"Within sites it is {within:.2f}" in lead_of(result.out)
    assert "site_predicts_label" in notices_of(result.out)


def test_the_advice_on_a_site_that_predicts_the_label_can_be_followed(tmp_path):
    rows, bags = two_sites()
    first = train_on_bags(tmp_path / "a", rows, bags, label_column="status", folds=2).out
    notice = notices_of(first)["site_predicts_label"]
    assert "AUC 0.8" in notice["text"]
    assert "within sites" in notice["remedy"] and "--split-by site" in notice["remedy"]
    again = train_on_bags(tmp_path / "b", rows, bags, label_column="status", split_by="site")
    assert all(fold["auc"]["value"] is not None for fold in again.metrics["folds"].values())
    assert "--split-by" not in notices_of(again.out)["site_predicts_label"]["remedy"]


def test_a_site_with_one_class_has_undefined_scores_and_no_advice_that_would_fail(tmp_path):
    rows = [{"label": "ab"[n % 2], "site": f"H{n % 2}"} for n in range(20)]
    result = train_on_bags(tmp_path, rows, noise(20), folds=2)
    site = result.metrics["sites"]["H0"]
    for name in ("auc", "weighted_f1", "balanced_accuracy"):
        assert site[name]["value"] is None
    assert "H0 10 undefined no scored slide is b" in text_of(result.report.read_text())
    assert "Within sites it is undefined, as no site has labels that differ" in lead_of(result.out)
    remedy = notices_of(result.out)["site_predicts_label"]["remedy"]
    assert remedy == "Add sites that have more than one label."
    with pytest.raises(PgcidlError):
        train_on_bags(tmp_path / "by site", rows, noise(20), split_by="site")


def site_warnings(folder, sites, labels):
    rows = [{"site": f"H{s}", "label": "ab"[n]} for s, n in zip(sites, labels, strict=True)]
    problems = pgcidl.inspect(*write_bags(folder, rows, noise(len(rows), 2)))["problems"]
    return [text for text in problems if "site alone" in text]


def test_a_site_is_not_blamed_for_a_weak_link_or_for_one_that_holds_only_in_sample(tmp_path):
    numbers = np.arange(300)
    sites = numbers % 2
    weak = sites ^ (numbers < 128)
    assert fisher_exact(confusion_matrix(sites, weak)).pvalue < 0.02
    assert not site_warnings(tmp_path / "weak", sites, weak)
    assert site_warnings(tmp_path / "strong", sites[:40], sites[:40] ^ (numbers[:40] < 4))

    tiny_sites = numbers[:60] // 2
    labels = np.random.default_rng(0).permutation(sites[:60])
    assert roc_auc_score(labels, np.bincount(tiny_sites, labels)[tiny_sites]) > 0.8
    assert not site_warnings(tmp_path / "tiny", tiny_sites, labels)


def with_copies(copy, copied):
    """Thirty slides with labels of noise. The test split has a `copy` of the first few."""
    rng = np.random.default_rng(0)
    bags = rng.normal(size=(30, 36, 128)) + 0.7 * rng.normal(size=(30, 1, 128))
    rows = [
        {"label": "ab"[n % 2], "split": "train" if n < 30 else "test"} for n in range(30 + copied)
    ]
    return rows, [*bags, *map(copy, bags[:copied])]


@pytest.mark.parametrize(
    "copy",
    [lambda bag: bag[::-1], lambda bag: bag.astype(np.float16)],
    ids=["reordered", "float16"],
)
def test_a_copy_of_a_training_slide_leads_the_headline(tmp_path, copy):
    out = train_on_bags(tmp_path, *with_copies(copy, 2)).out
    notice = notices_of(out)["near_copies"]
    assert notice["severity"] == "grave"
    assert tuple(notice["slides"]) == ("s000 = s030", "s001 = s031")
    assert "the scores are too good" in lead_of(out)
    assert "No patient was on two sides" not in (out / "methods.txt").read_text()


def test_a_rescan_of_a_training_slide_is_named_and_the_split_is_not_called_clean(tmp_path):
    rng = np.random.default_rng(1)
    rows, bags = with_copies(lambda bag: bag[1:] + rng.normal(0, 0.1, bag[1:].shape), 12)
    out = train_on_bags(tmp_path, rows, bags).out
    pairs = tuple(f"s{n:03d} = s{n + 30:03d}" for n in range(12))
    assert tuple(notices_of(out)["near_copies"]["slides"]) == pairs
    assert "look like copies or rescans" in lead_of(out)
    assert "look like copies or rescans" in (out / "model/README.md").read_text()
    assert "No patient was on two sides" not in (out / "methods.txt").read_text()


def test_a_new_metric_appears_in_every_output(cross_validated, cohort, tmp_path, monkeypatch):
    share = Metric("Share of tumours", lambda counts, truth, _: counts @ truth / counts.sum(1))
    monkeypatch.setitem(ClassScores.metrics, "tumours", share)
    out = shutil.copytree(cross_validated, tmp_path / "run")
    pgcidl.evaluate(out, cohort.unsplit)
    assert json_of(out / "metrics.json")["tumours"]["value"] == 0.5
    assert "Share of tumours 0.500" in text_of(console_of(out))
    assert "Share of tumours 0.500" in text_of((out / "report.html").read_text())
    assert "| Share of tumours | 0.500 |" in (out / "model/README.md").read_text()


@pytest.mark.parametrize("severity", ["note", "grave"])
def test_a_new_check_appears_in_every_output(
    cross_validated, cohort, tmp_path, request, capsys, severity
):
    def odd(predicted, metrics):
        yield Notice("odd", f"All {metrics['n']} are odd.", severity=severity, slides=("s01",))

    CHECKS.append(odd)
    request.addfinalizer(CHECKS.pop)
    out = shutil.copytree(cross_validated, tmp_path / "run")
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["evaluate", str(out), f"--labels={cohort.unsplit}"])
    printed, logged = capsys.readouterr()
    assert_outputs_agree(out, printed)
    assert "warning: All 20 are odd (1): s01." in logged
    assert "All 20 are odd (1): s01." in json_of(out / "metrics.json")["warnings"]
    assert "All 20 are odd (1): s01." in (out / "report.html").read_text()
    assert "All 20 are odd,s01,odd" in (out / "warnings.csv").read_text().splitlines()
    assert printed.startswith("Do not rely on it. All 20 are odd.") == (severity == "grave")


@pytest.mark.parametrize("shared", ["trained", "cross_validated", "survival_run", "fine_run"])
def test_the_outputs_of_the_shared_runs_agree(request, shared):
    assert_outputs_agree(request.getfixturevalue(shared))


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("predictions.csv", ",normal,ok,", ",tumour,ok,"),
        ("patients.csv", ",2,mean", ",1,mean"),
        ("inputs.csv", ",ok,", ",corrupt,"),
        ("metrics.json", '"n": 20', '"n": 19'),
        ("report.html", "<b>1.000</b>", "<b>0.999</b>"),
        ("report.html", "rest on only", "rest on"),
        ("methods.txt", "pen marks", "dust"),
        ("model/README.md", "| AUC | 1.000", "| AUC | 0.999"),
        ("model/README.md", "## Limits", "## Limits of s07"),
        ("model/tested.json", '"count": 20', '"count": 19'),
    ],
)
def test_outputs_do_not_agree_once_a_file_is_changed(cross_validated, tmp_path, name, old, new):
    out = shutil.copytree(cross_validated, tmp_path / "run")
    text = (out / name).read_text()
    assert old in text
    (out / name).write_text(text.replace(old, new, 1))
    with pytest.raises(AssertionError):
        assert_outputs_agree(out)
