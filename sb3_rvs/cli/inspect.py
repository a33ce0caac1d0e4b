"""``sb3-rvs inspect``: print a dataset's summary, with histograms of its episode returns and lengths."""

from pathlib import Path
from typing import Any

import numpy as np

from sb3_rvs.common.extras import import_optional
from sb3_rvs.common.files import write_atomically
from sb3_rvs.data.columns import ACTION_COLUMNS_KEY, COLUMNS_KEY
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.loading import load_dataset

BAR_WIDTH = 40


def run(source: str, plot: Path | None, **load_kwargs: Any) -> None:
    dataset = load_dataset(source, **load_kwargs)
    for label, value in summarize_dataset(dataset).items():
        print(f"{label + ':':<27}{value}")
    for kind, key in (("Observation", COLUMNS_KEY), ("Action", ACTION_COLUMNS_KEY)):
        if columns := dataset.metadata.get(key):
            print(f"\n{kind} columns:")
            for name, (start, stop) in columns.items():
                print(f"{f'{start}:{stop}':>12}  {name}")
    series = {"Return": dataset.episode_returns} if dataset.has_rewards else {}
    series["Length"] = dataset.episode_lengths
    for name, values in series.items():
        print(f"\n{name}: mean {values.mean():.1f}, median {np.median(values):.1f}, ", end="")
        print(f"from {values.min():.1f} to {values.max():.1f}")
        if np.ptp(values) > 1e-9 * np.abs(values).max():
            counts, edges = np.histogram(values, bins=10)
            for count, low, high in zip(counts, edges, edges[1:], strict=False):
                print(f"{low:>12.5g} to {high:<12.5g}{count:>7} {'#' * -(-BAR_WIDTH * count // counts.max())}")
    if plot is not None:
        _save_histograms(series, source, plot)
        print(f"\nSaved {plot}")


def summarize_dataset(dataset: OfflineDataset) -> dict[str, object]:
    """Return the dataset's main properties by their labels."""
    inferred_note = " (inferred from the values)" if dataset.spaces_inferred else ""
    is_unknown, is_terminated = dataset.episode_end_unknown, dataset.episode_terminated
    ends = f"{(is_terminated & ~is_unknown).sum()} terminated, {(~is_terminated & ~is_unknown).sum()} truncated"
    ends += f", {is_unknown.sum()} unknown: see --episode-end" if is_unknown.any() else ""
    return {
        "Episodes": f"{dataset.n_episodes} ({ends})",
        "Transitions": dataset.n_transitions,
        "Observations": f"{dataset.observation_space}{inferred_note}",
        "Actions": f"{dataset.action_space}{inferred_note}",
        "Rewards": f"{dataset.rewards.min():g} to {dataset.rewards.max():g}" if dataset.has_rewards else "none",
        "Time limit": dataset.time_limit or "not stored",
        "Partial dataset": "yes, its recording did not run to the end" if dataset.partial else "no",
        "Partial episodes": dataset.episode_partial.sum(),
        "Without final observation": dataset.final_observation_missing.sum(),
    }


def _save_histograms(series: dict[str, np.ndarray], title: str, path: Path) -> None:
    figure_class = import_optional("matplotlib.figure", "plot", "Plotting").Figure
    figure = figure_class((4.5 * len(series), 3.5), layout="constrained")
    for axes, (name, values) in zip(figure.subplots(1, len(series), squeeze=False)[0], series.items(), strict=True):
        axes.hist(values.astype(np.float32), bins=30)
        axes.set(xlabel=name, ylabel="Episodes")
    figure.suptitle(title, parse_math=False, usetex=False)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=120, format=path.suffix[1:] or "png")
