"""PushT from one 96 x 96 frame and the pusher's position: the last checkpoint, on 200 initial states.

    python benchmarks/pusht_pixels.py pusht_cchi_v7_replay.zarr [--seeds 100 101]

The frames are rendered from the logged states. The policy never gets the block's state or the task's symmetry. The
settings were tuned on different training seeds and initial states.
"""

import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from pusht import ENV_ID, SETTINGS, evaluate_model, make_parser, measure_latency, print_table

from sb3_rvs import AtomsOfBehavior, load_dataset

PIXEL_SETTINGS = SETTINGS | {
    "n_atoms": 1,
    "batch_size": 64,
    "relative_to": {"agent_pos": [0, 1]},
    "policy_kwargs": {"net_arch": [128, 256, 256], "image_history": False},
}


def render_state(simulator, state):
    """Return the frame of a logged state. A physics step would move the block."""
    simulator.agent.position = state[:2].tolist()
    simulator.block.angle = float(state[4])  # before the position, because it rotates about the center of mass
    simulator.block.position = state[2:4].tolist()
    for body in (simulator.agent, simulator.block):
        simulator.space.reindex_shapes_for_body(body)
    return simulator.get_obs()["pixels"]


def render_dataset(path, env):
    """Return the demonstrations with the observations of ``env``."""

    def render_episode(episode):
        frames = np.stack([render_state(env.unwrapped, state) for state in episode.observations])
        return episode.replace(observations={"pixels": frames, "agent_pos": episode.observations[:, :2]})

    env.reset(seed=0)
    return load_dataset(path, ENV_ID).map(render_episode)


def run_trial(demonstrations, env, seed, n_updates, evaluation_seeds, output_directory):
    """Return the scores, the training time in CPU minutes, and the latency."""
    start = time.process_time()
    model = AtomsOfBehavior("MultiInputPolicy", env, demonstrations, seed=seed, **PIXEL_SETTINGS).learn(n_updates)
    minutes = (time.process_time() - start) / 60
    if output_directory:
        model.save(output_directory / f"seed_{seed}.zip")
    return *evaluate_model(model, env, evaluation_seeds), minutes, measure_latency(model, env.reset()[0])


if __name__ == "__main__":
    parser = make_parser(__doc__, [100, 101])
    parser.add_argument("--updates", type=int, default=24_000)
    parser.add_argument("--output-directory", type=Path, help="where to save each seed's model")
    arguments = parser.parse_args()
    seeds = range(arguments.first_evaluation_seed, arguments.first_evaluation_seed + arguments.episodes)
    with gym.make(ENV_ID, obs_type="pixels_agent_pos") as env:
        data = render_dataset(arguments.dataset, env)
        print_table(
            "| Seed | Success | Max reward | Training (min) | Latency (ms) |",
            "| {} | {:.1%} | {:.3f} | {:.1f} | {:.2f} |",
            arguments.seeds,
            lambda seed: run_trial(data, env, seed, arguments.updates, seeds, arguments.output_directory),
        )
