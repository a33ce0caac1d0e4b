"""``sb3-rvs relabel``: write a copy of a dataset with the rewards of another task."""

from pathlib import Path

from sb3_rvs.data.storage.minari_writer import check_can_save
from sb3_rvs.data.transforms.relabeling import relabel


def run(source: str, task: str, target: Path) -> None:
    check_can_save(target)
    dataset = relabel(source, task, progress_bar=True)
    dataset.save(target)
    print(
        f"Wrote {dataset.n_episodes} episodes and {dataset.n_transitions} transitions to {target}, "
        f"with a mean return of {dataset.episode_returns.mean():.1f} on {task}"
    )
