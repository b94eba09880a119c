"""The one chart that shows how well a run did, as a Matplotlib figure."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from pgcidl.evaluation.predictions import Prediction
from pgcidl.formats import Record
from pgcidl.reporting.charts import roc_figure
from pgcidl.reporting.number_charts import scatter_figure, survival_figure
from pgcidl.runs.folder import Run


def main_chart(run: Run, metrics: Record, scored: Sequence[Prediction]) -> Figure:
    truth, values = run.target.arrays(scored)
    if run.target.family == "survival":
        return survival_figure(truth, values, run.columns.get("time_column", "Time"))
    if run.target.is_number:
        return scatter_figure(truth, values, run.columns.get("label_column", "label"))
    return roc_figure(truth, values, metrics["auc_by_class"])
