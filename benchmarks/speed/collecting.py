"""Steps per second of collect and relabel."""

import functools

import numpy as np
from gymnasium.vector.utils import batch_space
from learning import ORIGINAL_TD3
from stable_baselines3 import TD3
from stable_baselines3.common.noise import NormalActionNoise
from timing import compute_speedup, format_rates, print_header, print_row, time_interleaved

from sb3_rvs import IntrinsicRewardBuffer, collect, relabel
from sb3_rvs.envs.lookup import make_env

RANDOM_STEPS = {
    "CartPole-v1": 20_000,
    "Pendulum-v1": 10_000,
    "PointMaze_UMaze-v3": 6000,
    "sb3_rvs/WalkerRun-v0": 3000,
}
RELABEL_TASKS = {"sb3_rvs/WalkerRun-v0": ("walker", "run"), "sb3_rvs/CheetahRun-v0": ("cheetah", "run")}


def run_env_loop(env, count):
    env.reset(seed=0)
    for action in batch_space(env.action_space, count).sample():
        if any(env.step(action)[2:4]):
            env.reset()


def measure_random_collection(options):
    """collect with random actions, against a bare environment loop with presampled actions."""
    print_header("Environment", "Bare loop (steps/s)", "collect (steps/s)", "Relative speed")
    for env_id, count in RANDOM_STEPS.items():
        env = make_env(env_id)
        runners = [functools.partial(run_env_loop, env), functools.partial(collect, env, "random")]
        seconds = time_interleaved(runners, count, 7 * options.rounds, warmup_count=100)
        print_row(env_id, *format_rates(seconds), f"{compute_speedup(seconds):.0%}")


def train_sb3_with_rnd(env_id, count):
    n_actions, buffer_kwargs = make_env(env_id).action_space.shape[0], {"explorer": "rnd", "n_steps": 5, "gamma": 0.99}
    noise = NormalActionNoise(np.zeros(n_actions), np.full(n_actions, 0.2))
    settings = {
        "replay_buffer_class": IntrinsicRewardBuffer,
        "replay_buffer_kwargs": buffer_kwargs,
        "action_noise": noise,
    }
    schedule = {"buffer_size": count, "learning_starts": count // 4, "train_freq": 4, "gradient_steps": 1}
    TD3("MlpPolicy", env_id, policy_kwargs={"net_arch": [256, 256]}, device="cpu", **settings | schedule).learn(count)


def measure_rnd_collection(options):
    """collect with RND, against SB3's TD3 with the same intrinsic reward, networks, batch size and train_freq=4."""
    print_header("Environment", "SB3 (steps/s)", "sb3_rvs (steps/s)", "Speedup", "Speedup with default networks")
    matched_settings = ORIGINAL_TD3 | {"policy_kwargs": {"architecture": "plain"}}
    for env_id in ("sb3_rvs/PointMassMazeTopLeft-v0", "sb3_rvs/WalkerRun-v0"):
        runners = [functools.partial(train_sb3_with_rnd, env_id)]
        for settings in (matched_settings, {}):
            runners.append(functools.partial(collect, env_id, "rnd", agent_kwargs=settings | {"device": "cpu"}))
        seconds = time_interleaved(runners, 1000, 2 * options.rounds + 1, warmup_count=40)
        print_row(
            env_id, *format_rates(seconds)[:2], f"{compute_speedup(seconds):.2f}", f"{compute_speedup(seconds, 2):.2f}"
        )


def measure_relabeling(options):
    """relabel, including validation and model construction, against a loop over dm_control's reset_context."""
    from dm_control import suite

    print_header("Task", "Loop (steps/s)", "relabel (steps/s)", "Speedup", "Max reward difference")
    for task, names in RELABEL_TASKS.items():
        data, env, rewards = collect(task, "random", 20_000, seed=0), suite.load(*names), []

        def relabel_in_loop(_, data=data, env=env, rewards=rewards):
            rewards.clear()
            for state in np.concatenate([episode.infos["physics"][1:] for episode in data]):
                with env.physics.reset_context():
                    env.physics.set_state(state)
                rewards.append(env.task.get_reward(env.physics))

        seconds = time_interleaved(
            [relabel_in_loop, lambda _, data=data, task=task: relabel(data, task)], data.n_transitions, options.rounds
        )
        print_row(
            task,
            *format_rates(seconds),
            f"{compute_speedup(seconds):.0f}",
            f"{abs(relabel(data, task).rewards - rewards).max():.0e}",
        )
