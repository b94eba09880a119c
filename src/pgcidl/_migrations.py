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


def run_with_every_setting(run: Content) -> Content:
    settings = _FIRST_SETTINGS[run["command"]] | run["settings"]
    facts = {"has_fine_maps": settings.get("fine", False), "hashes_feature_files": True}
    return run | {"settings": settings} | facts


def with_whole_tiling(content: Content) -> Content:
    """A tiling that names no filters had the first ones."""
    return content | {"tiling": _FIRST_TILING | {"filters": 1} | content["tiling"]}


def model_with_tiling_and_scale(content: Content) -> Content:
    """The files of a model share one format. Its card and its calibrations change."""
    if "tiling" in content:
        return with_whole_tiling(content)
    if "out_of_fold" in content:
        return {"frequencies": None, "training": [], "score_limit": None} | content
    return content


def slide_with_scale_and_one_area(slide: Content) -> Content:
    """Its heatmap keeps its own scale. A factor's area was of whole tiles, and is now the map's."""
    measured = slide.get("measurements")
    if slide["factors"] and measured and measured["is_scaled"]:
        for factor, area in zip(slide["factors"].values(), measured["amounts"], strict=True):
            factor["area_mm2"] = area
    is_fine = slide.get("fine_px") is not None
    return slide | {"score_limit": None, "score_threshold": None, "has_partial_tiles": is_fine}
