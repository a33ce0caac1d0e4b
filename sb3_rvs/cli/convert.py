"""``sb3-rvs convert``: convert any supported dataset to Minari's format."""

from pathlib import Path
from typing import Any

from sb3_rvs.data.loading import load_dataset
from sb3_rvs.data.storage.minari_writer import check_can_save


def run(source: str, target: Path, **load_kwargs: Any) -> None:
    check_can_save(target)
    dataset = load_dataset(source, **load_kwargs)
    dataset.save(target, layout="minari")
    print(f"Wrote {dataset.n_episodes} episodes and {dataset.n_transitions} transitions to {target}")
