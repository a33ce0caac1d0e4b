"""Waypoints on a graph of the data."""

import weakref

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch as th
from helpers import OBSERVATION_SPACES, SMALL_POLICY, VECTOR, NoiseEnv, ReachEnv, make_log, make_small_model
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env

from sb3_rvs import RvS, RvSG, RvSR, collect, success_rate
from sb3_rvs.common.shortest_paths import find_shortest_paths
from sb3_rvs.data.recipes import RECIPES
from sb3_rvs.data.recording.recorder import record_steps
from sb3_rvs.networks.waypoints import Waypoints

# A U-shaped path whose endpoints have a Euclidean distance of 2 and a path length of 6.
U_PATH = np.float32([[0, 2], [0, 1], [0, 0], [1, 0], [2, 0], [2, 1], [2, 2]])


def make_single_step_model(starts, ends, reach=0, **kwargs):
    """Return a stitching model whose dataset has one single-step episode per (start, end) pair."""
    log = make_log([1] * len(starts), observations=starts, next_observations=ends)
    return make_small_model(
        RvS, None, log, stitching=True, policy_kwargs=SMALL_POLICY | {"waypoint_reach": reach}, **kwargs
    )


def get_waypoints(model, positions, goal):
    model.set_goal(goal)
    return model.policy._get_condition(th.as_tensor(positions, device=model.device)).cpu().numpy().round(4).tolist()


def test_shortest_paths():
    costs, successors = find_shortest_paths(np.array([[0, 1, 5], [np.inf, 0, 1], [np.inf, np.inf, 0]]))
    assert costs.tolist() == [[0, 1, 2], [np.inf, 0, 1], [np.inf, np.inf, 0]] and successors[0].tolist() == [0, 1, 1]


def test_waypoints_join_episodes_and_end_at_goal():
    goal = [2.125, 2]
    assert get_waypoints(make_single_step_model(U_PATH[:-1], U_PATH[1:]), U_PATH, goal) == [
        *U_PATH[1:-1].tolist(),
        goal,
        goal,
    ]
    assert get_waypoints(make_single_step_model(U_PATH[:-1], U_PATH[1:], reach=2.5), U_PATH[:1], goal) == [[1, 0]]


def test_changing_waypoint_reach_requires_dataset(tmp_path):
    model, longer_reach = make_single_step_model(U_PATH[:-1], U_PATH[1:]), {"policy_kwargs": {"waypoint_reach": 2.5}}
    model.save(tmp_path / "model")
    assert get_waypoints(
        RvS.load(tmp_path / "model", dataset=model.dataset, **longer_reach), U_PATH[:1], U_PATH[6]
    ) == [[1, 0]]
    with pytest.raises(ValueError, match="Also pass dataset="):
        RvS.load(tmp_path / "model", **longer_reach)


def test_fit_keeps_no_tensor_per_chunk(monkeypatch):
    """Each tensor that outlives its chunk can prevent the allocator from reusing that chunk's distance matrix."""
    find_nearest, references = Waypoints._find_nearest, []

    def track_nearest(self, goals):
        assert all(reference() is None for reference in references)
        references.append(weakref.ref(indices := find_nearest(self, goals)))
        return indices

    with monkeypatch.context() as patch:
        patch.setattr("sb3_rvs.networks.waypoints.CHUNK_SIZE", 5)
        patch.setattr(Waypoints, "_find_nearest", track_nearest)
        model = make_single_step_model(U_PATH[:-1], U_PATH[1:])
    assert len(references) == 3 and get_waypoints(model, U_PATH[:-1], U_PATH[6]) == U_PATH[1:].tolist()


def test_edges_are_directed():
    ring = np.vstack([U_PATH, [[1, 2]]]).astype(np.float32)
    assert get_waypoints(make_single_step_model(ring, np.roll(ring, -1, axis=0)), ring[[1]], ring[0]) == [[0, 0]]


def test_edges_exclude_resets_and_paths_use_shortest_missing_edge():
    # The transition from (1, 0) to (2, 0) is missing. In the log, a reset to (2, 2) directly follows (0, 1).
    starts, ends = U_PATH[[0, 6, 1, 2, 4, 5]], U_PATH[[1, 6, 2, 3, 5, 6]]
    assert get_waypoints(make_single_step_model(starts, ends), U_PATH[:4], U_PATH[6]) == U_PATH[1:5].tolist()


def test_goal_columns_and_large_offsets():
    positions = np.hstack([np.ones((7, 1)), U_PATH.astype(np.float64) + 1e9])
    model = make_single_step_model(positions[:-1], positions[1:], replay_buffer_kwargs={"goal_columns": [1, 2]})
    assert get_waypoints(model, positions[:2], positions[6, 1:]) == positions[1:3, 1:].tolist()


@pytest.mark.parametrize("goal", [None, [0.5, -0.5]])
def test_save_load_export_and_to_sb3_preserve_actions(goal, tmp_path):
    data = collect(ReachEnv(), "random", 400, seed=0)
    settings = {"policy_kwargs": SMALL_POLICY | {"n_landmarks": 30, "waypoint_reach": 0.5}, "goal": goal}
    model = make_small_model(RvS, ReachEnv(), data, stitching=True, **settings).learn(30)
    observations = {key: rows[::5] for key, rows in data.observations.items()}
    actions, _ = model.predict(observations, deterministic=True)
    model.save(tmp_path / "model")
    loaded = RvS.load(tmp_path / "model")
    session = onnxruntime.InferenceSession(loaded.export(tmp_path / "policy"))
    np.testing.assert_allclose(session.run(None, observations)[0], actions, atol=1e-5)
    for other in (loaded, loaded.to_sb3(SAC, ReachEnv())):
        np.testing.assert_allclose(other.predict(observations, deterministic=True)[0], actions, atol=1e-5)
    model.policy.waypoints = None
    assert not np.allclose(model.predict(observations, deterministic=True)[0], actions, atol=1e-3)
    with pytest.raises(ValueError, match="stitching"):
        RvS.load(tmp_path / "model", stitching=False)


def test_reaches_distant_goals_from_short_episodes():
    env, evaluation_env = (
        gym.make("sb3_rvs/PointMazeLargeShort-v0", longest=3),
        make_vec_env("sb3_rvs/PointMazeLargeFar-v0", 10),
    )
    data = record_steps(env, RECIPES["sb3_rvs/pointmaze-large-short-v0"].make_actor(env), 40_000, seed=0)
    model = RvSG("MlpPolicy", None, data, stitching=True, policy_kwargs={"net_arch": [64, 64]}, seed=0).learn(2000)
    stitched_success_rate, model.policy.waypoints = success_rate(model, evaluation_env, 20, seed=0), None
    assert stitched_success_rate >= max(0.8, success_rate(model, evaluation_env, 20, seed=0) + 0.2)


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        (RvSR, {"stitching": True}, "stitching means goals"),
        (RvSG, {"stitching": True, "replay_buffer_kwargs": {"goal_fn": lambda rows: rows}}, "Use goal_columns"),
        (RvSG, {"stitching": True, "policy_kwargs": {"n_landmarks": 10**5}}, "n_landmarks"),
        (RvSG, {"policy_kwargs": {"n_landmarks": 9}}, "stitching=True"),
        (
            RvSG,
            {"stitching": True, "dataset": collect(NoiseEnv(OBSERVATION_SPACES["image"], VECTOR), "random", 5)},
            "vectors",
        ),
    ],
)
def test_invalid_settings_raise(algorithm, settings, message):
    with pytest.raises(ValueError, match=message):
        make_small_model(algorithm, **settings)
