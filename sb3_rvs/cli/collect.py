"""``sb3-rvs collect``: run an explorer in an environment, and stream its steps to a Minari dataset."""

from pathlib import Path

from sb3_rvs.exploration.collect import collect


def run(env: str, explorer: str, target: Path, n_steps: int, seed: int | None, paper_settings: bool) -> None:
    dataset = collect(env, explorer, n_steps, seed, target, progress_bar=True, paper_settings=paper_settings)
    print(f"Wrote {dataset.n_episodes} episodes and {dataset.n_transitions} transitions to {target}")
