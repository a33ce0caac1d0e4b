"""Small logs, environments and models for the tests."""

import copy
import dataclasses
import subprocess
import sys

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback

from sb3_rvs import BCQ, RvS, load_dataset
from sb3_rvs.algorithms.registry import ALGORITHMS

BOX_ALGORITHMS = {name: algorithm for name, algorithm in ALGORITHMS.items() if algorithm is not BCQ}
SMALL_POLICY = {"net_arch": [32, 32]}
VECTOR, IMAGE = spaces.Box(-1, 1, (3,)), spaces.Box(0, 255, (36, 40, 3), np.uint8)
OBSERVATION_SPACES = {
    "matrix": spaces.Box(-np.inf, np.inf, (2, 3), np.float64),
    "discrete": spaces.Discrete(4, start=2),
    "multi-discrete": spaces.MultiDiscrete([2, 3]),
    "image": IMAGE,
    "tiny image": spaces.Box(0, 255, (7, 7, 3), np.uint8),
    "dict": spaces.Dict({"camera.front": IMAGE, "flags": spaces.MultiBinary(2), "mode": spaces.Discrete(3)}),
}
ACTION_SPACES = {
    "asymmetric": spaces.Box(np.float32([10, -0.01]), np.float32([500, 0])),
    "unbounded": spaces.Box(-np.inf, np.inf, (2, 2)),
    "integer box": spaces.Box(0, 9, (2,), np.int32),
    "discrete": spaces.Discrete(3, start=-1),
    "multi-discrete": spaces.MultiDiscrete([2, 3], start=[1, 5]),
    "large multi-discrete": spaces.MultiDiscrete([9, 8, 7]),
    "multi-binary": spaces.MultiBinary(3),
}


def make_log(lengths=(5, 3, 4), terminated=False, **changes):
    """Return a log with D4RL's keys. An observation is (episode, time), and the reward counts the rows from 1."""
    episodes = np.repeat(np.arange(len(lengths)), lengths)
    times = np.concatenate([np.arange(n) for n in lengths])
    observations = np.stack([episodes, times], axis=1).astype(np.float32)
    ends = times == np.array(lengths)[episodes] - 1
    terminals = ends & np.broadcast_to(terminated, len(lengths))[episodes]
    log = {
        "observations": observations,
        "next_observations": observations + np.float32([0, 1]),
        "actions": np.sin(np.arange(len(times), dtype=np.float32))[:, None],
        "rewards": np.arange(1.0, len(times) + 1),
        "terminals": terminals,
        "timeouts": ends & ~terminals,
    }
    return {name: values for name, values in (log | changes).items() if values is not None}


def make_small_model(algorithm=RvS, env=None, dataset=None, **kwargs):
    kwargs = {"policy_kwargs": SMALL_POLICY, "batch_size": 32, "seed": 0} | kwargs
    dataset = make_log() if dataset is None else dataset
    return algorithm(
        "MlpPolicy", env, dataset=discretize(dataset) if algorithm is BCQ and env is None else dataset, **kwargs
    )


def discretize(source):
    """Return a dataset in which Box actions are replaced by whether their first value is positive."""
    data = load_dataset(source)
    if not isinstance(data.action_space, spaces.Box):
        return data
    actions = data.actions.reshape(data.n_transitions, -1)[:, 0] > 0
    return dataclasses.replace(data, actions=actions.astype(np.int64), action_space=spaces.Discrete(2))


class CallAtStep(BaseCallback):
    """Calls ``change`` on the model once, after ``step`` steps."""

    def __init__(self, step, change):
        super().__init__()
        self.step, self.change = step, change

    def _on_step(self):
        if self.n_calls == self.step:
            self.change(self.model)
        return True


def _replace_weights(model):
    layer = model.policy.actor.network[0]
    layer.weight.data = layer.weight.data / 2


# Edits that a callback may make to a TD3BC model, and that a CUDA graph would miss.
MODEL_EDITS = {
    "setting": lambda model: setattr(model, "alpha", 0.01),
    "parameters": lambda model: model.set_parameters(copy.deepcopy(model.get_parameters())),
    "dataset": lambda model: model.set_dataset(make_log((7, 2))),
    "frozen layer": lambda model: model.policy.actor.network[0].requires_grad_(False),
    "weight decay": lambda model: model.policy.optimizer.param_groups[0].update(weight_decay=0.5),
    "new layer": lambda model: model.policy.actor.network.append(th.nn.Tanh()),
    "new weights": _replace_weights,
}


def have_same_weights(first, second):
    first, second = first.policy.state_dict(), second.policy.state_dict()
    return first.keys() == second.keys() and all(th.equal(first[name], second[name]) for name in first)


def have_same_data(first, second):
    """Return whether two datasets have the same spaces, after asserting that their steps and flags are equal."""
    names = "observations actions rewards terminations truncations episode_lengths final_observation_missing"
    for name in (*names.split(), "episode_partial", "has_rewards"):
        np.testing.assert_equal(getattr(first, name), getattr(second, name), err_msg=name)
    return (first.observation_space, first.action_space) == (second.observation_space, second.action_space)


def run_onnx(path, observations):
    """Return the graph's outputs by name."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, floats = onnxruntime.InferenceSession(path, options), {"tensor(float)": "f4", "tensor(double)": "f8"}
    named = observations if isinstance(observations, dict) else {"observation": observations}
    feed = {x.name: named[x.name].astype(floats.get(x.type, named[x.name].dtype)) for x in session.get_inputs()}
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))


def run_python(*arguments, cwd=None):
    """Run Python in a new process, and return its output."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert result.returncode == 0, result.stdout
    return result.stdout


class NoiseEnv(gym.Env):
    """Random observations in any space, for five steps."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.time += 1
        return self.observation_space.sample(), self.np_random.random(), False, self.time == 5, {}


class ReachEnv(gym.Env):
    """A point in a square must pass a goal. Like the mazes, it reports ``success`` and continues."""

    def __init__(self):
        square = spaces.Box(-1, 1, (2,), np.float32)
        self.observation_space = spaces.Dict({"observation": square, "achieved_goal": square, "desired_goal": square})
        self.action_space = spaces.Box(-0.2, 0.2, (2,), np.float32)

    def _observe(self):
        return {"observation": self.position, "achieved_goal": self.position, "desired_goal": self.goal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform(-1, 1, (2, 2)).astype(np.float32)
        self.time = 0
        return self._observe(), {}

    def step(self, action):
        self.position = np.clip(self.position + action, -1, 1)
        self.time += 1
        success = bool(np.linalg.norm(self.position - self.goal) < 0.2)
        return self._observe(), float(success), False, self.time == 20, {"success": success}
