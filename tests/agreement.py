"""A check that all the outputs in a finished folder tell one story.

It reads the files as a reader would, and computes the scores again by brute force. All that it
takes from pgcidl is the console's text.
"""

import html
import io
import json
import re
from collections import Counter, defaultdict
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from urllib.parse import unquote

import numpy as np
from pytest import approx
from support import json_of, rows_of

from pgcidl.cli.output import show
from pgcidl.workflows.results import Result

WARNING = "Do not rely on it."
_AT_CHANCE = "The predictions are not clearly better than chance."
_MAIN_SCORES = {"auc": ("AUC", 0.5), "c_index": ("C-index", 0.5), "pearson_r": ("Pearson r", 0)}
_FILTERS = {"ink_share": "pen marks", "blur_share": "blur", "folds_share": "tissue folds"}
_ESTIMATE = r"(undefined|-?\d+\.\d{3})(?:\W+?(-?\d+\.\d{3}) to (-?\d+\.\d{3}))?"


def assert_outputs_agree(folder, console=None):
    """`folder` is from train, predict, evaluate or compare. `console` is the standard output."""
    console = console or console_of(folder)
    if (folder / "targets.json").is_file():
        _check_targets(folder, console)
    elif (folder / "comparison.json").is_file() and not (folder / "run.json").is_file():
        _check_paired(folder, console)
    elif (folder / "comparison.json").is_file():
        _check_comparison(folder, console)
    else:
        _check_run(_Outputs(folder, console))


def console_of(folder):
    """What the command that wrote this folder prints on standard output."""
    names = "targets.json", "comparison.json", "metrics.json"
    metrics = next(name for name in names if (folder / name).is_file())
    command = "compare" if metrics == "comparison.json" else "train"
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(io.StringIO()):
        show(command, Result.in_folder(folder, json_of(folder / metrics), {}), False)
    return printed.getvalue()


def text_of(page):
    """What a browser shows of some HTML, on one line."""
    body = page.partition("<body>")[2] or page
    body = re.sub("</?code>", "", body)
    return _one_line(html.unescape(re.sub(r"<[^>]*>", " ", body)))


def lead_of(folder):
    """The report's first statement."""
    found = re.search(
        r'<p class="answer[^"]*">(.*?)</p>', (folder / "report.html").read_text(), re.S
    )
    return text_of(found[1]) if found else ""


def _one_line(text):
    """Without backticks too, since a page sets a command as code."""
    return " ".join(text.replace("`", "").split())


def _table(path):
    """The rows, without the apostrophes that keep a spreadsheet from running a cell."""
    rows = rows_of(path) if path.is_file() else []
    return [{k: re.sub(r"^'(?='*[=+@-])", "", v) for k, v in row.items()} for row in rows]


@dataclass
class Unit:
    """A slide, or a patient's slides. Its `values` are the probabilities, the risk or a number."""

    slides: list[dict[str, str]]
    label: str
    values: np.ndarray
    prediction: str

    def shared(self, column):
        cells = {slide[column] for slide in self.slides} - {""}
        return cells.pop() if len(cells) == 1 else ""


class _Outputs:
    """One run's files."""

    def __init__(self, folder, console):
        self.folder = folder
        self.console = _one_line(console)
        self.run = json_of(folder / "run.json")
        self.metrics = json_of(folder / "metrics.json")
        self.rows = _table(folder / "predictions.csv")
        self.inputs = _table(folder / "inputs.csv")
        self.patients = {row["patient_id"]: row for row in _table(folder / "patients.csv")}
        self.report = text_of((folder / "report.html").read_text())
        self.lead = lead_of(folder)
        self.methods = (folder / "methods.txt").read_text()
        card = folder / "model" / "README.md"
        self.card = re.sub(r"\\(.)", r"\1", card.read_text()) if card.is_file() else ""
        self.main = next(name for name in _MAIN_SCORES if name in self.metrics)
        self.classes = self.metrics.get("classes")
        self.answered = [row for row in self.rows if row["status"] == "ok"]
        self.scored = self._scored()

    def _scored(self):
        bags = defaultdict(list)
        for row in self.answered:
            if self.metrics["include_seen"] or not row["seen_in_training"]:
                patient = row["patient_id"] if self.metrics["level"] == "patient" else ""
                bags[patient or (row["slide_id"],)].append(row)
        units = [unit for unit in map(self.joined, bags.values()) if unit.label]
        return [unit for unit in units if not self.classes or unit.label in self.classes]

    def values_of(self, row):
        if self.classes:
            return [float(row[f"prob_{name}"]) for name in self.classes]
        return [float(row["risk" if self.main == "c_index" else "prediction"])]

    def joined(self, slides):
        values = np.array([self.values_of(slide) for slide in slides])
        unit = Unit(slides, "", np.unique(values, axis=0)[0], "")
        if np.ptp(values, axis=0).any():
            unit.values = values.mean(0)
        unit.label = unit.shared("label")
        if not self.classes:
            return unit
        unit.prediction = unit.shared("prediction") or self.classes[unit.values.argmax()]
        if "highest grade" in self.patients.get(slides[0]["patient_id"], {}).get("rule", ""):
            grade = self.classes.index
            expected = values @ np.arange(len(self.classes))
            worst = np.lexsort((expected, [grade(slide["prediction"]) for slide in slides]))[-1]
            unit.values = values[worst]
            unit.prediction = slides[worst]["prediction"]
            labels = {slide["label"] for slide in slides} - {""}
            if labels <= set(self.classes):
                unit.label = max(labels, key=grade, default="")
        return unit


def _score(main, units, sites, classes=None):
    """The main score among the units that have the same entry in `sites`, or None."""
    if not units:
        return None
    values = np.array([unit.values for unit in units])
    labels = np.array([unit.label for unit in units])
    together = np.equal.outer(sites, sites)
    if main == "pearson_r":
        pairs = np.c_[labels.astype(float), values]
        gaps = (pairs[:, None] - pairs) / together.sum(1)[:, None, None]
        centred = (gaps * together[..., None]).sum(1)
        (labels_spread, product), (_, values_spread) = centred.T @ centred
        spread = np.sqrt(labels_spread * values_spread)
        return product / spread if spread else None
    if main == "c_index":
        times = np.char.rstrip(labels, "+").astype(float)
        events = ~np.char.endswith(labels, "+")
        is_first = np.less.outer(times, times) | np.equal.outer(times, times) & ~events
        should_outrank = [events[:, None] & is_first]
    else:
        should_outrank = [np.outer(labels == name, labels != name) for name in classes]
    shares = [
        np.mean(1 + np.sign(np.subtract.outer(column, column))[pairs & together]) / 2
        for pairs, column in zip(should_outrank, values.T, strict=True)
        if (pairs & together).any()
    ]
    return np.mean(shares) if shares else None


def _check_run(outputs):
    _check_scores_against_the_predictions(outputs)
    _check_patients(outputs)
    _check_stated_scores(outputs)
    _check_chance(outputs)
    _check_notices(outputs)
    _check_counts(outputs)
    _check_claims(outputs)
    if outputs.card:
        _check_model_folder(outputs)


def _check_scores_against_the_predictions(outputs):
    metrics = outputs.metrics
    units = outputs.scored
    main = outputs.main
    classes = outputs.classes
    assert metrics["n"] == len(units)
    patients = {unit.shared("patient_id") or (unit.shared("slide_id"),) for unit in units}
    assert metrics["n_patients"] == len(patients)
    score = _score(main, units, np.zeros(len(units)), classes)
    if classes and {unit.label for unit in units} != set(classes):
        score = None
    assert metrics[main]["value"] == approx(score)

    placed = [unit for unit in units if unit.shared("site")]
    sites = np.array([unit.shared("site") for unit in placed])
    assert {name: site["n"] for name, site in metrics["sites"].items()} == Counter(sites)
    assert bool(metrics["within_sites"]) == (len(set(sites)) > 1)
    if metrics["within_sites"]:
        within = _score(main, placed, sites, classes)
        assert metrics["within_sites"][main]["value"] == approx(within)

    covered = []
    if classes:
        pairs = Counter((unit.label, unit.prediction) for unit in units)
        assert metrics["confusion"] == [[pairs[a, b] for b in classes] for a in classes]
        for right, total, name in re.findall(
            r"([\d,]+) of ([\d,]+) (?:\w+ )?labelled (.+?)(?=, \d| and \d|: AUC)", outputs.lead
        ):
            assert (right, total) == (
                f"{pairs[name, name]:,}",
                f"{sum(unit.label == name for unit in units):,}",
            )
        sets = [(unit.label, unit.shared("conformal_set")) for unit in units]
        covered = [label in json.loads(cell) for label, cell in sets if cell]
    elif main == "pearson_r":
        for unit in units:
            ends = [(float(s["low"]), float(s["high"])) for s in unit.slides if s["low"]]
            if ends:
                low, high = np.mean(ends, axis=0)
                covered.append(low <= float(unit.label) <= high)
    if covered:
        assert metrics["conformal"]["n"] == len(covered)
        assert metrics["conformal"]["coverage"]["value"] == approx(np.mean(covered))


def _check_patients(outputs):
    slides_of = defaultdict(list)
    for row in outputs.rows:
        slides_of[row["patient_id"]].append(row)
    assert outputs.patients.keys() == slides_of.keys() - {""}
    for name, patient in outputs.patients.items():
        answered = [slide for slide in slides_of[name] if slide["status"] == "ok"]
        assert int(patient["slides"]) == len(answered)
        if answered:
            unit = outputs.joined(answered)
            assert outputs.values_of(patient) == approx(unit.values)
        if answered == slides_of[name]:
            assert (patient["label"], patient["site"]) == (unit.label, unit.shared("site"))


def _check_stated_scores(outputs):
    """Each page has the same headline, and the scores and intervals of `metrics.json`."""
    metrics = outputs.metrics
    assert outputs.console.startswith(outputs.lead)
    if not metrics["n"]:
        return
    title, _ = _MAIN_SCORES[outputs.main]
    estimates = {title: metrics[outputs.main]}
    if metrics["within_sites"]:
        estimates[f"{title} within sites"] = metrics["within_sites"][outputs.main]
    assert f"{metrics['n']} {metrics['level']}s scored" in outputs.console
    assert f"Scored on {metrics['n']:,} {metrics['level']}" in outputs.report
    assert f"computed on {metrics['n']:,} {metrics['level']}" in outputs.methods
    for name, estimate in estimates.items():
        pages = [outputs.console, outputs.report]
        if outputs.card and estimate["value"] is not None:
            pages.append(outputs.card)
        stated = {re.search(rf"{name}[ |]+{_ESTIMATE}", page).groups() for page in pages}
        assert len(stated) == 1
        value, *interval = stated.pop()
        if estimate["value"] is None:
            assert value == "undefined"
            continue
        assert value == f"{estimate['value']:.3f}"
        short = f"{estimate['value']:.2f}"
        if interval[0]:
            assert interval == [f"{end:.3f}" for end in estimate["ci"]]
            short += r" \((95% interval )?{:.2f} to {:.2f}\)".format(*estimate["ci"])
        else:
            assert metrics["n_patients"] < 10 or not np.ptp(estimate["ci"] or 0)
        if estimates[title]["value"] is not None:
            opening = title if name == title else "Within sites it is"
            assert re.search(f"{opening} {short}", outputs.lead)


def _check_chance(outputs):
    score = outputs.metrics[outputs.main]
    p = outputs.metrics["p_against_chance"]
    if score["value"] is None or p is None:
        return
    _, chance = _MAIN_SCORES[outputs.main]
    if score["ci"]:
        assert score["ci"][0] <= score["value"] <= score["ci"][1]
        assert (score["ci"][0] > chance) == (p < 0.05)
    verdict = re.search(f"(?<!training: ){_AT_CHANCE}", outputs.lead)
    assert bool(verdict) == (p >= 0.05)
    assert f"Against chance, p {'< 0.001' if p < 0.001 else f'= {p:.3f}'}." in outputs.report


def _notices(run, metrics):
    """All of a run's notices, and the sentences of those that must lead."""
    main = next(name for name in _MAIN_SCORES if name in metrics)
    is_tested_anew = run["command"] == "predict" and metrics[main]["value"] is not None
    leading = [n for n in run["notices"] if not (n["about_model"] and is_tested_anew)]
    grave = [n["text"] for n in leading + metrics["notices"] if n["severity"] == "grave"]
    return run["notices"] + metrics["notices"], grave


def _check_leading(grave, lead):
    assert lead.startswith(WARNING) == bool(grave)
    for text in grave:
        assert _one_line(text) in lead


def _check_notices(outputs):
    notices, grave = _notices(outputs.run, outputs.metrics)
    warnings = outputs.run["warnings"] + outputs.metrics["warnings"]
    for notice, warning in zip(notices, warnings, strict=True):
        assert warning.startswith(notice["text"].removesuffix("."))
        assert _one_line(warning) in outputs.report
    _check_leading(grave, outputs.lead)
    named = {(row["code"], row["name"]) for row in _table(outputs.folder / "warnings.csv")}
    assert named == {(notice["code"], name) for notice in notices for name in notice["slides"]}
    unlike = {row["slide_id"] for row in outputs.rows if row["unlike_training"] == "true"}
    assert unlike == {name for code, name in named if code == "unlike_training"}


def _check_counts(outputs):
    metrics = outputs.metrics
    flow = metrics["flow"]
    statuses = {row["slide_id"]: row["status"] for row in outputs.inputs}
    assert {row["slide_id"]: row["status"] for row in outputs.rows}.items() <= statuses.items()
    assert flow["given"] == len(statuses) == flow["analysed"] + sum(flow["excluded"].values())
    by_status = Counter(statuses.values())
    assert by_status.pop("ok", 0) == flow["training_only"] + len(outputs.answered)
    assert by_status <= Counter(flow["excluded"])
    assert flow["scored"] == sum(len(unit.slides) for unit in outputs.scored)
    assert flow["training_only"] + flow["scored"] <= flow["analysed"]

    paragraph, _, table = outputs.methods.partition("\n\n")
    assert re.match(rf"Of {flow['given']:,} slide.*? leaving {flow['analysed']} for", paragraph)
    assert _one_line(outputs.methods) in outputs.report
    counts = {what: int(count) for count, what in re.findall(r"(\d+)  (.*)", table)}
    excluded = sum(count for what, count in counts.items() if what.startswith("excluded"))
    assert counts["slides given"] - excluded == counts["analysed"] == flow["analysed"]
    assert counts.get("of these, scored", 0) == flow["scored"]

    failed = len(outputs.rows) - len(outputs.answered)
    assert metrics["n_failed"] == failed
    assert bool(re.search(rf"\b{failed} slides? failed", outputs.lead)) == bool(failed)
    for count in re.findall(r"answered for (\d+)", outputs.lead):
        assert int(count) == len(outputs.answered)


def _check_claims(outputs):
    """The pages claim no filter that did not run, no clean split, and no other table's labels."""
    left_out = " ".join(re.findall(r"Tiles with (.*?) were left out", outputs.methods))
    used = [row for row in outputs.inputs if row["status"] == "ok"]
    for column, words in _FILTERS.items():
        assert (words in left_out) == any(row[column] for row in used)

    patient_of = {row["slide_id"]: row["patient_id"] for row in outputs.rows}
    divided = set()
    for fold in outputs.run["splits"]:
        learnt = {patient_of.get(name) for name in fold["train"] + fold["val"]}
        divided |= learnt & {patient_of.get(name) for name in fold["test"]} - {None, ""}
    assert len(divided) <= outputs.metrics["n_divided_patients"]
    if outputs.metrics["n_divided_patients"]:
        assert "divide some patients" in outputs.lead
        for claim in ("had not seen these", "No patient was on two sides"):
            assert claim not in outputs.report + outputs.console + outputs.card

    given = {row["slide_id"]: row["label"].casefold() for row in outputs.inputs}
    if any(row["label"].casefold() != given[row["slide_id"]] for row in outputs.rows):
        assert outputs.metrics["table"]
    if outputs.metrics["table"]:
        assert f"The labels are from {outputs.metrics['table']}" in outputs.lead


def _check_model_folder(outputs):
    metrics = outputs.metrics
    headline = outputs.lead
    if metrics["table"]:
        headline = headline.replace(metrics["table"], "a later table")
    assert f"## How well it did {headline}" in _one_line(outputs.card)
    assert _one_line(outputs.methods.partition("\n\n")[0]) in outputs.card

    path = outputs.folder / "model" / "tested.json"
    assert path.is_file() == (metrics[outputs.main]["value"] is not None)
    shared = outputs.card
    if path.is_file():
        shared += path.read_text()
        tested = json_of(path)
        assert {name: tested[name] for name in ("value", "ci")} == metrics[outputs.main]
        assert (tested["count"], tested["level"]) == (metrics["n"], metrics["level"])
        notices, _ = _notices(outputs.run, metrics)
        lasting = {n["text"] for n in notices if n["about_model"] and n["severity"] != "note"}
        assert {caveat["text"] for caveat in tested["caveats"]} == lasting
    # An id that is a plain word or a number could be there by chance.
    names = {row["slide_id"] for row in outputs.inputs} | outputs.patients.keys()
    ids = {name for name in names if not (name.isalpha() or name.isdigit())}
    assert not ids & set(re.findall(r"[\w-]+", shared))


def _check_targets(folder, console):
    rows = json_of(folder / "targets.json")["targets"]
    places = {unquote(path.name): path for path in (folder / "targets").iterdir()}
    done = [(row, places[row["target"]]) for row in rows if row["status"] == "ok"]
    _check_summary(folder, console, "targets.csv", rows, done)
    for row, place in done:
        assert row["p"] == json_of(place / "metrics.json")["p_against_chance"]
        assert row["p"] is None or row["fdr"] >= row["p"] * (1 - 1e-9)
    rates = [row["fdr"] for row, _ in done if row["fdr"] is not None]
    for found in re.findall(r"(\d+) of \d+ \w+ predicted better", lead_of(folder)):
        assert int(found) == sum(rate < 0.05 for rate in rates)


def _check_paired(folder, console):
    """The rows are of the shared slides, so they need not be those of the runs' own metrics."""
    rows = json_of(folder / "comparison.json")["models"]
    assert len({(row["level"], row["n"]) for row in rows}) == 1
    pages = console, (folder / "report.html").read_text(), (folder / "comparison.md").read_text()
    for row, cells in zip(rows, _table(folder / "comparison.csv"), strict=True):
        main = next(name for name in ("auc", "c_index", "pearson_r") if name in row)
        assert float(cells[main]) == row[main]
        assert all(f"{abs(row[main]):.3f}" in page for page in pages)


def _check_comparison(folder, console):
    rows = json_of(folder / "comparison.json")["models"]
    done = [(row, folder / row["folder"]) for row in rows if row["status"] == "ok"]
    _check_summary(folder, console, "comparison.csv", rows, done)
    first, *others = (json_of(place / "run.json")["splits"] for _, place in done)
    assert all(splits == first for splits in others)


def _check_summary(folder, console, table, rows, done):
    """A table of several runs has each one's own numbers, and its page all their notices."""
    for row, written in zip(rows, _table(folder / table), strict=True):
        for name, value in row.items():
            if isinstance(value, float):
                assert float(written[name]) == value
    report = text_of((folder / "report.html").read_text())
    grave_by_run = []
    for row, place in done:
        assert_outputs_agree(place)
        run = json_of(place / "run.json")
        metrics = json_of(place / "metrics.json")
        main = next(name for name in _MAIN_SCORES if name in metrics)
        score = metrics[main]
        assert (row["n"], row[main]) == (metrics["n"], score["value"])
        assert [row[f"{main}_low"], row[f"{main}_high"]] == (score["ci"] or [None, None])
        if metrics["within_sites"]:
            assert row["within_sites"] == metrics["within_sites"][main]["value"]
        if score["ci"] and np.ptp(score["ci"]):
            stated = "{:.3f} ({:.3f}, {:.3f})".format(score["value"], *score["ci"])
            for text in (console, report):
                assert (stated.replace("-", "−") in text) == (metrics["n_patients"] >= 10)
        if row.get("rarest_class"):
            counts = dict(zip(metrics["classes"], np.sum(metrics["confusion"], 1), strict=True))
            assert row["n_rarest"] == counts[row["rarest_class"]] == min(counts.values())
            for text in (console, report):
                assert f"{row['n_rarest']} labelled {row['rarest_class']}" in text
        for warning in run["warnings"] + metrics["warnings"]:
            assert _one_line(warning) in report
        grave_by_run.append(set(_notices(run, metrics)[1]))
    shared = set.intersection(*grave_by_run)
    _check_leading(shared, lead_of(folder))
    _check_leading(shared, _one_line(console))
