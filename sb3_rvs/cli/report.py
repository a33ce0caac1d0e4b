"""The HTML report of ``sb3-rvs train``. It has no scripts and loads nothing, and all text in it is escaped."""

import math
from collections.abc import Iterable, Sequence
from html import escape
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from sb3_rvs.algorithms.auto import AutoLearner
from sb3_rvs.cli.inspect import summarize_dataset
from sb3_rvs.common.trees import take_rows
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.evaluation.differences import ActionComparison, Difference
from sb3_rvs.evaluation.estimate import OfflineEstimate
from sb3_rvs.evaluation.offline import StepCoverage

SEGMENT_COUNT, BIN_COUNT, MAX_CELL_LENGTH = 10, 30, 200
STYLE = """
:root { color-scheme: light dark; }
body { font: 16px/1.5 system-ui, sans-serif; max-width: 56rem; margin: 2rem auto; padding: 0 1rem; }
table { border-collapse: collapse; width: 100%; margin: 1rem 0; }
th, td { border-bottom: 1px solid #8884; padding: .3rem .6rem; text-align: left; overflow-wrap: break-word; }
svg { width: 100%; max-width: 40rem; font-size: 13px; fill: currentColor; }
rect, circle { fill: #2f7ed8; } line { stroke: #2f7ed8; stroke-width: 3; }
.outcome { border-left: 4px solid #2f7ed8; padding: .5rem 1rem; background: #8882; }
"""


class Estimates(NamedTuple):
    """The values of the new policy and of the logged behavior."""

    policy: OfflineEstimate
    behavior: OfflineEstimate


def describe_estimate(estimate: OfflineEstimate) -> str:
    """Return the value with its interval."""
    if math.isnan(estimate.value):
        return "no estimate"
    text = f"{estimate.value:.4g}, 95% interval {estimate.low:.4g} to {estimate.high:.4g}"
    return text if estimate.is_reliable else f"{text} (not reliable)"


def describe_outcome(estimates: Estimates | str) -> tuple[str, str]:
    """Return the conclusion and its reason. In place of the estimates, a string says why there are none."""
    unknown = "The log cannot show whether the new policy is better than the logged behavior."
    if isinstance(estimates, str):
        return unknown, estimates
    policy, behavior = estimates
    if not (policy.is_reliable and behavior.is_reliable):
        return unknown, (behavior if policy.is_reliable else policy).reason
    if policy.low > behavior.high:
        return "The new policy is better than the logged behavior.", policy.reason
    if policy.high < behavior.low:
        return "The new policy is worse than the logged behavior.", policy.reason
    return unknown, "Their intervals overlap."


def render_report(name: str, model: AutoLearner, sample: StepCoverage, estimates: Estimates | str) -> str:
    """Return the page for a ``model`` of the dataset called ``name``, with a ``sample`` of its actions."""
    data = model.data_for()
    comparison, (conclusion, reason) = ActionComparison(data, sample), describe_outcome(estimates)
    training = f"{model.learner_name} was trained for {model.num_timesteps:,} steps with seed {model.seed}."
    cells = "the most frequent actions" if comparison.is_discrete else "the mean action ± its standard deviation"
    parts = [
        _render_text("h1", f"A policy from {name}"),
        f'<p class="outcome">{_render_text("strong", conclusion)} {escape(reason)}</p>',
        *([] if isinstance(estimates, str) else _render_estimates(estimates)),
        "<h2>Where the policy acts differently</h2>",
        _render_text("p", f"Both are compared at {len(sample.steps):,} logged steps. The cells give {cells}."),
        _render_differences(comparison.compare_all_steps() + comparison.find_largest_differences(SEGMENT_COUNT)),
        "<h2>Coverage</h2>",
        _render_text("p", _describe_coverage(sample.is_covered.mean(), estimates)),
        "<h2>What was learned, and why</h2>",
        f"<ul>{''.join(_render_text('li', finding) for finding in [*model.findings, training])}</ul>",
        "<h2>The data</h2>",
        _render_table(("Property", "Value"), (summarize_dataset(data) | _name_columns(data)).items()),
        _render_histogram(data),
    ]
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width">{_render_text("title", name)}'
    return "\n".join(
        [
            f'<!doctype html>\n<html lang="en"><head>{head}<style>{STYLE}</style></head><body>',
            *parts,
            "</body></html>\n",
        ]
    )


def _describe_coverage(fraction: float, estimates: Estimates | str) -> str:
    text = f"At {fraction:.0%} of the logged observations, the log has actions like the policy's in similar situations."
    if not isinstance(estimates, str) and estimates.policy.coverage < fraction - 0.05:
        text += f" At the observations that the policy itself would reach, that is {estimates.policy.coverage:.0%}."
    return f"{text} The effect of any other action is unknown."


def _name_columns(data: OfflineDataset) -> dict[str, str]:
    """Return the entries of the data's summary that a table's own names describe better than a space does."""
    if not data.has_column_names or not find_spec("pandas"):
        return {}
    names = data.decode_observations(take_rows(data.observations, slice(1))).columns
    values = {"Actions": "; ".join(", ".join(map(str, x)) for x in data.action_values)} if data.action_values else {}
    return {"Observations": f"{len(names)} column(s): {', '.join(map(str, names))}"} | values


def _render_text(tag: str, text: object) -> str:
    return f"<{tag}>{escape(str(text))}</{tag}>"


def _render_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def render_row(tag: str, cells: Sequence[object]) -> str:
        texts = (text if len(text) <= MAX_CELL_LENGTH else f"{text[:MAX_CELL_LENGTH]}…" for text in map(str, cells))
        return f"<tr>{''.join(_render_text(tag, text) for text in texts)}</tr>"

    return "\n".join(["<table>", render_row("th", headings), *(render_row("td", row) for row in rows), "</table>"])


def _render_differences(differences: list[Difference]) -> str:
    rows = [
        (x.condition, f"{x.step_count:,}", x.action_name, x.logged, x.policy, f"{x.coverage:.0%}") for x in differences
    ]
    return _render_table(("Where", "Steps", "Action", "Logged behavior", "New policy", "Coverage"), rows)


def _render_estimates(estimates: Estimates) -> list[str]:
    named, horizon = {"Logged behavior": estimates.behavior, "New policy": estimates.policy}, estimates.behavior.horizon
    quantity = f"The value is the mean sum of an episode's rewards, discounted by {estimates.behavior.gamma:g} per step"
    quantity += f", over at most {horizon:,} steps." if horizon else "."
    rows = [(label, describe_estimate(estimate), estimate.method) for label, estimate in named.items()]
    return [
        "<h2>Estimated value</h2>",
        _render_text("p", "The value is the mean reward of a decision." if horizon == 1 else quantity),
        _render_table(("Policy", "Value", "Method"), rows),
        _render_intervals(named) if all(estimate.is_reliable for estimate in estimates) else "",
    ]


def _render_intervals(named: dict[str, OfflineEstimate]) -> str:
    points, shapes = np.array([(x.low, x.value, x.high) for x in named.values()]), []
    positions = 190 + 380 * (points - points.min()) / (np.ptp(points) or 1)
    for index, ((label, estimate), (low, value, high)) in enumerate(zip(named.items(), positions, strict=True)):
        y = 20 + 30 * index
        shapes += [
            f'<text x="0" y="{y + 4}">{label}</text><line x1="{low:.1f}" x2="{high:.1f}" y1="{y}" y2="{y}"/>',
            f'<circle cx="{value:.1f}" cy="{y}" r="5"/>',
            f'<text x="{low - 8:.1f}" y="{y + 4}" text-anchor="end">{estimate.low:.4g}</text>',
            f'<text x="{high + 8:.1f}" y="{y + 4}">{estimate.high:.4g}</text>',
        ]
    return f'<svg viewBox="0 0 640 70" role="img" aria-label="The two intervals">{"".join(shapes)}</svg>'


def _render_histogram(data: OfflineDataset) -> str:
    title, values = (
        ("Episode returns", data.episode_returns) if data.has_rewards else ("Episode lengths", data.episode_lengths)
    )
    if np.ptp(values) <= 1e-9 * np.abs(values).max():
        return ""
    counts, width = np.histogram(values, BIN_COUNT)[0], 640 / BIN_COUNT
    bars = (
        f'<rect x="{index * width:.1f}" y="{100 - height:.1f}" width="{width - 1:.1f}" height="{height:.1f}">'
        f"<title>{count:,} episodes</title></rect>"
        for index, (count, height) in enumerate(zip(counts, np.ceil(100 * counts / counts.max()), strict=True))
    )
    labels = f'<text y="116">{values.min():.4g}</text><text x="640" y="116" text-anchor="end">{values.max():.4g}</text>'
    return f'<h3>{title}</h3><svg viewBox="0 0 640 120" role="img" aria-label="{title}">{"".join(bars)}{labels}</svg>'
