"""How stored content of one version becomes the next. `formats.py` says which serves what."""

from typing import Any

Content = dict[str, Any]

# What the first release did, for each option that it did not have or did not record.
_FIRST_TILING = {"fine": False, "keep_blur": False, "keep_folds": False, "icc": False}
_FIRST_TRAINING = {
    **dict.fromkeys(("regression", "worst_slide"), False),
    **dict.fromkeys(("horizon", "mask_values", "slides_per_step", "augment", "steps"), None),
    **dict.fromkeys(("recipe", "second_pass", "encoder_stages", "encoder_lr", "head_lr"), None),
    **_FIRST_TILING,
}
_FIRST_SETTINGS: dict[str, Content] = {
    "train": _FIRST_TRAINING,
    "compare": {"regression": False, "worst_slide": False, "horizon": None},
    "predict": {"regression": False, "fine": False},
}
_FIRST_RUN: Content = {
    **{"task": "classification", "columns": {}, "tested": None, "false_alarms": None},
    **{"weights": "", "others_sha256": "", "label_column": "", "optimiser": ""},
    **{"outlined_slides": 0, "ignored_sites": 0, "has_given_splits": False, "divided_patients": []},
}
_FIRST_METRICS = dict.fromkeys(
    ("p_against_chance", "across_folds", "covariates", "slides_with_tumour", "log_rank")
) | {"n_divided_patients": 0}
_DIVIDED = "The splits divide some patients, so the scores are too good."
_AT_CHANCE = "The predictions are not clearly better than chance."
_REACHES_CHANCE = "The test score, or its 95% interval, reaches down to chance."  # it has no p


def run_as_records(run: Content) -> Content:
    """Sort the flat entries into records. Which filters ran was not recorded, so none is named."""
    run = _FIRST_RUN | run
    settings = _FIRST_SETTINGS[run["command"]] | run["settings"]
    digests = {
        "inputs": run["inputs_sha256"],
        "weights": run["weights"],
        "others": run["others_sha256"],
        "hashes_feature_files": True,
    }
    started = {"ordinal": settings["ordinal"]} | run | {"settings": settings, "digests": digests}
    if not run["finished"]:
        return started
    notices = [{"code": "stored", "text": text} for text in run["warnings"]]
    if run["note"] and not run["divided_patients"]:  # the metrics have that one
        notices.append({"code": "stored", "text": run["note"], "severity": "caution"})
    return started | {
        "features": _features_used(run, settings),
        "model": _model_used(run, settings),
        "training": _training_done(run, settings) if run["command"] == "train" else None,
        "include_seen": settings.get("include_seen", False),
        "notices": notices,
    }


def _features_used(run: Content, settings: Content) -> Content:
    return _picked(settings, "encoder", "tile_um", "tile_px", "stain") | {
        "precision": run["feature_precision"],
        "slides": 0,
        "filters": {},
        "masked": 0,
        "has_edge_tiles": run["command"] == "train" and settings["fine"],
    }


def _model_used(run: Content, settings: Content) -> Content:
    columns = run["columns"]
    if run["label_column"] and not columns.keys() & {"label_column", "time_column"}:
        columns = columns | {"label_column": run["label_column"], "accepts_usual_label": True}
    return {
        **_picked(settings, "level", "end_to_end", "error_rate", "sensitivity"),
        **_picked(run, "false_alarms", "map_caveat", "trained_on"),
        "columns": columns,
        "name": settings["model"],
        "calibration": None,
        "map_follows_answer": False,
        "has_fine_maps": settings["fine"],
        "tested": run["tested"] and _tested_with_caveats(run["tested"]),
    }


def _training_done(run: Content, settings: Content) -> Content:
    tuning = _picked(settings, "steps", "epochs", "slides_per_step")
    tuning |= {"recipe": "", "precision": run["precision"]}  # today's recipes are others
    has_epochs = run["optimiser"] and max(map(len, run["history"].values())) > 1
    return {
        **_picked(settings, "seed", "class_weighting", "split_by"),
        **_picked(run, "has_given_splits", "knows_patients", "divided_patients"),
        "citation": "",
        "fitting": f"It was optimised by {run['optimiser']}." if has_epochs else "",
        "outlined_bags": run["outlined_slides"],
        "damped_sites": run["ignored_sites"],
        "has_inner_folds": False,
        "tuning": tuning if settings["end_to_end"] else None,
    }


def _picked(content: Content, *names: str) -> Content:
    return {name: content[name] for name in names}


def metrics_with_notices(metrics: Content) -> Content:
    """What the report's headline used to work out becomes notices. One log-rank test is left."""
    metrics = _FIRST_METRICS | metrics
    notices = [{"code": "stored", "text": text} for text in metrics["warnings"]]
    if metrics["n_divided_patients"]:
        notices.append(_grave("divided_patients", _DIVIDED))
    if (metrics["p_against_chance"] or 0) >= 0.05:
        notices.append(_grave("at_chance", _AT_CHANCE))
    log_rank = metrics["log_rank"] and metrics["log_rank"] | {
        "p": metrics["log_rank"]["p_corrected"]
    }
    later = {"table": None, "include_seen": False, "within_sites": None, "undefined": None}
    return metrics | later | {"notices": notices, "log_rank": log_rank}


def _tested_with_caveats(tested: Content) -> Content:
    chance = 0 if tested["name"] == "Pearson r" else 0.5
    is_at_chance = (tested["ci"] or [tested["value"]])[0] <= chance
    return tested | {"caveats": [_grave("at_chance", _REACHES_CHANCE)] if is_at_chance else []}


def _grave(code: str, text: str) -> Content:
    return {"code": code, "text": text, "severity": "grave", "about_model": True}


def with_whole_tiling(content: Content) -> Content:
    """A tiling that names no filters had the first ones."""
    return content | {"tiling": _FIRST_TILING | {"filters": 1} | content["tiling"]}


def model_with_tiling_and_scale(content: Content) -> Content:
    """The files of a model share one format. Its card, calibrations and score change."""
    if "tiling" in content:
        return {"task": "classification", "ordinal": False} | with_whole_tiling(content)
    if "patients" in content:
        return _tested_with_caveats(content)
    if "out_of_fold" in content:
        later = dict.fromkeys(("score_limit", "validation_source", "out_of_fold_source"))
        return {"frequencies": None, "training": []} | later | content
    return content


def slide_with_scale_and_one_area(slide: Content) -> Content:
    """Its heatmap keeps its own scale. A factor's area was of whole tiles, and is now the map's."""
    measured = slide.get("measurements")
    if slide["factors"] and measured and measured["is_scaled"]:
        for factor, area in zip(slide["factors"].values(), measured["amounts"], strict=True):
            factor["area_mm2"] = area
    is_attention = slide["score_name"].startswith("Attention")
    return slide | {
        "score_limit": None,
        "score_threshold": None,
        "scores_are_evidence": slide["scores_are_signed"] and not is_attention,
        "has_partial_tiles": slide.get("fine_px") is not None,
    }
