"""``sb3-rvs demo``: train RvS-G to navigate a maze from a dataset of random actions."""

from pathlib import Path
from typing import TYPE_CHECKING

import gymnasium as gym

from sb3_rvs.algorithms.rvs import RvS
from sb3_rvs.common.extras import import_optional
from sb3_rvs.common.files import write_atomically
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.envs.evaluation import success_rate
from sb3_rvs.envs.lookup import make_env
from sb3_rvs.exploration.collect import collect

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ENV_ID = "PointMaze_UMaze-v3"
PLOTTED_EPISODES = 8


def run(out: Path, data_steps: int, updates: int, episodes: int, seed: int) -> None:
    figure = import_optional("matplotlib.figure", "demo", "The demo").Figure((10.5, 3.8), layout="constrained")
    import_optional("tqdm.rich", "demo", "The demo")
    out.mkdir(parents=True, exist_ok=True)
    with make_env(ENV_ID) as env:
        print(f"Collecting {data_steps:,} random steps in {ENV_ID}")
        dataset = collect(env, "random", data_steps, seed=seed)
        model = RvS("MlpPolicy", env, dataset=dataset, seed=seed)
        panels = figure.subplots(1, 3)
        _plot_trajectories(panels[0], env, dataset, "Dataset: random actions")

        def evaluate_and_plot(axes: Axes, stage: str) -> None:
            rate = success_rate(model, env, episodes, seed=seed + 1)
            print(f"Success {stage} training: {rate:.0%} of {episodes} episodes")
            rollouts = collect(env, model, PLOTTED_EPISODES * dataset.horizon, seed=seed + 1, deterministic=True)
            _plot_trajectories(axes, env, rollouts, f"{stage.capitalize()} training: {rate:.0%} success")

        evaluate_and_plot(panels[1], "before")
        model.learn(updates, progress_bar=True)
        evaluate_and_plot(panels[2], "after")
    model.save(out / "rvs_g.zip")
    with write_atomically(out / "paths.png") as temporary_path:
        figure.savefig(temporary_path, dpi=100)
    print(f"Saved {out / 'rvs_g.zip'} and {out / 'paths.png'}")


def _plot_trajectories(axes: Axes, env: gym.Env, dataset: OfflineDataset, title: str) -> None:
    """Plot the first episodes, each from its start (a dot) until it first reaches its goal (a star)."""
    maze = env.get_wrapper_attr("maze")
    x, y = maze.x_map_center, maze.y_map_center
    axes.imshow(maze.maze_map, cmap="Greys", vmax=2, extent=(-x, x, -y, y))
    for index in range(min(PLOTTED_EPISODES, len(dataset))):
        episode, color = dataset[index], f"C{index}"
        step_count = episode.rewards.argmax() + 1 if episode.rewards.any() else len(episode)
        path = episode.observations["achieved_goal"][: step_count + 1]
        axes.plot(*path.T, color=color, marker="o", markevery=[0])
        axes.plot(*episode.observations["desired_goal"][-1], "*", color=color, markersize=13)
    axes.set(title=title, xticks=[], yticks=[])
