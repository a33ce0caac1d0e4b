"""A sweep's tables and plots. Intervals are 95% Student's t confidence intervals of the mean over seeds."""

import math
import re
import textwrap
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib import rc_context
from matplotlib.figure import Figure
from scipy import stats

from sb3_rvs.common.files import write_atomically

METRICS, MAX_PLOT_COLUMNS = ("return", "success", "value"), 3
# The results of off-policy evaluation that are averaged over the seeds, without an interval or a plot.
ESTIMATE_COLUMNS = ("low", "high", "behavior", "reliable")
MAX_LABEL_WIDTH = 40
# Text that a spreadsheet evaluates. A negative number is not a formula.
_FORMULA = re.compile(r"[\t\r]|\s*([=+@]|-(?!(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\Z))")
# Characters with a meaning in a Markdown cell. "_" inside a word and brackets without a link target have none.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*<>|$~&]|(?<![^\W_])_|_(?![^\W_])|(?<=\])\(")


def write_report(results: list[tuple[dict[str, str], dict[str, object]]], directory: Path) -> str:
    """Write ``runs.csv``, ``summary.csv``, ``summary.md`` and a plot per metric, and return the Markdown summary."""
    labels = pd.DataFrame([row for row, _ in results]).fillna("")
    runs = labels.join(pd.DataFrame([values for _, values in results]))
    metrics, groups = [name for name in METRICS if name in runs], runs.groupby(list(labels), sort=False)
    summary = groups.size().to_frame("seeds")
    for name in metrics:
        summary[name] = groups[name].mean()
        summary[f"{name}_interval"] = groups[name].sem() * stats.t.ppf(0.975, groups[name].count() - 1)
    extras = [name for name in ESTIMATE_COLUMNS if name in runs]
    summary = summary.assign(**{name: groups[name].mean() for name in extras}).reset_index()
    varying = [name for name in labels if labels[name].nunique() > 1] or ["algorithm"]

    text = _format_markdown(summary, varying, metrics + extras)
    contents = {"runs.csv": _format_csv(runs), "summary.csv": _format_csv(summary), "summary.md": text}
    for name, content in contents.items():
        with write_atomically(directory / name) as temporary_path:
            temporary_path.write_text(content, encoding="utf-8", newline="")
    for name in metrics:
        with write_atomically(directory / f"{name}.png") as temporary_path:
            _plot_metric(summary.dropna(subset=name), varying, name).savefig(temporary_path, dpi=100)
    return text


def _format_csv(table: pd.DataFrame) -> str:
    """Format ``table`` as CSV. Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""

    def escape_formula(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell

    return table.map(escape_formula).rename(columns=escape_formula).to_csv(index=False)


def _format_markdown(summary: pd.DataFrame, varying: list[str], metrics: list[str]) -> str:
    def format_metric(row: pd.Series, name: str) -> str:
        mean, interval = row[name], row.get(f"{name}_interval", np.nan)
        return "" if np.isnan(mean) else f"{mean:.5g}" + ("" if np.isnan(interval) else f" ± {interval:.3g}")

    header = [*varying, "seeds", *metrics]
    rows = [[*row[varying], row.seeds, *(format_metric(row, key) for key in metrics)] for _, row in summary.iterrows()]
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(map(_escape_markdown, line)) + " |\n" for line in lines)


def _escape_markdown(cell: object) -> str:
    return "<br>".join(_MARKDOWN_SYNTAX.sub(r"\\\g<0>", line) for line in str(cell).splitlines())


@rc_context({"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False})
def _plot_metric(summary: pd.DataFrame, varying: list[str], metric: str) -> Figure:
    """Plot ``metric`` per environment. The factor with the most values is the x axis; the others define the lines."""
    factors = [name for name in varying if name != "env"] or ["algorithm"]
    x_factor = max(factors, key=lambda name: (name != "algorithm", summary[name].nunique()))
    hues, panels = [name for name in factors if name != x_factor], summary.groupby("env", sort=False)
    lines = summary[hues].agg(", ".join, axis=1) if hues else pd.Series("", summary.index)
    colors = {line: f"C{index}" for index, line in enumerate(lines.unique())}
    n_columns, n_rows = min(len(panels), MAX_PLOT_COLUMNS), math.ceil(len(panels) / MAX_PLOT_COLUMNS)
    figure = Figure((5 * n_columns, 4 * n_rows), layout="constrained")
    for index, (env, rows) in enumerate(panels):
        axes, ticks = figure.add_subplot(n_rows, n_columns, index + 1), list(rows[x_factor].unique())
        handles, labels = [], []
        for line_index, (line, points) in enumerate(rows.groupby(lines, sort=False)):
            x = points[x_factor].map(ticks.index) + 0.2 * ((line_index + 0.5) / len(colors) - 0.5)
            intervals = points[f"{metric}_interval"].fillna(0)
            handles.append(axes.errorbar(x, points[metric], intervals, color=colors[line], marker="o", capsize=3))
            labels.append(textwrap.fill(line, MAX_LABEL_WIDTH))
        tick_labels = [textwrap.fill(tick, MAX_LABEL_WIDTH) for tick in ticks]
        axes.set_xticks(range(len(ticks)), tick_labels, rotation=20, ha="right")
        axes.set(title=env, xlabel=x_factor, ylabel=metric)
        if hues:
            axes.legend(handles, labels, title=", ".join(hues), fontsize="small")
    return figure
