"""A slide's tiles as a table, and the few of them that a reader is shown."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pgcidl._units import Geometry
from pgcidl.models.classifier import Explanation
from pgcidl.runs.slide import HIGHEST, LOWEST, Example
from pgcidl.targets.base import Target

_EXTREMES, _TYPICAL = 4, (0.5, 0.25, 0.75)


def tile_table(
    explanation: Explanation,
    shown: int,
    target: Target,
    geometry: Geometry | None,
    coords: NDArray[np.int64] | None,
) -> pd.DataFrame:
    """The columns of `tiles.csv`. `shown` is the heatmap's output. What is unknown is None."""
    found, parts = explanation.factor_map, explanation.contributions
    outputs = target.outputs
    columns: dict[str, Any] = {
        "x": None if coords is None else coords[:, 0],
        "y": None if coords is None else coords[:, 1],
        "size": geometry and geometry.side_px,
        "factor": found and np.take(target.factors, found.factors),
        "score": explanation.scores[:, shown],
    }
    for index, name in enumerate(outputs):
        columns[f"contribution_{name}"] = None if parts is None else parts[:, index]
    columns["agreement"] = found and found.agreement
    columns |= {f"score_{name}": explanation.scores[:, n] for n, name in enumerate(outputs)}
    return pd.DataFrame(columns)


def choose_examples(explanation: Explanation, shown: int, target: Target) -> tuple[Example, ...]:
    """The heatmap's extremes, and each factor's tiles at the quartiles of its scores."""
    scores, found = explanation.scores[:, shown], explanation.factor_map
    falling = np.argsort(-scores, kind="stable")
    high = scores > 0 if explanation.traits.scores_are_signed else scores >= np.median(scores)
    rows = {
        HIGHEST: falling[high[falling]][:_EXTREMES],
        LOWEST: falling[~high[falling]][::-1][:_EXTREMES],
    }
    for index, name in enumerate(target.factors):
        if found and len(own := falling[found.factors[falling] == index]):
            rows[name] = own[list(dict.fromkeys(int(share * len(own)) for share in _TYPICAL))]
    return tuple(Example(role, tile) for role, tiles in rows.items() for tile in tiles.tolist())
