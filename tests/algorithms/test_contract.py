"""Every algorithm, over every space that it supports."""

import numpy as np
import pytest
from gymnasium import spaces
from helpers import (
    ACTION_SPACES,
    OBSERVATION_SPACES,
    VECTOR,
    NoiseEnv,
    have_same_weights,
    make_log,
    make_small_model,
    run_onnx,
)
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_rvs import BC, BCQ, CQL, GCSL, IQL, AutoLearner, RvS, RvSG, RvSR, collect
from sb3_rvs.algorithms.chunking import ChunkLearner
from sb3_rvs.algorithms.registry import ALL_ALGORITHMS

# Observations, actions, and the actions for an algorithm that needs a Box. Each space occurs in at least one row.
PAIRS = [
    ("matrix", "integer box", "integer box"),
    ("discrete", "asymmetric", "asymmetric"),
    ("multi-discrete", "unbounded", "unbounded"),
    ("multi-binary", "discrete", "unbounded"),
    ("image", "multi-binary", "asymmetric"),
    ("dict", "large multi-discrete", "asymmetric"),
    ("tiny image", "multi-discrete", None),
]
CLONING = (BC, RvSG, RvSR, GCSL)
OTHERS = [algorithm for algorithm in ALL_ALGORITHMS.values() if algorithm not in (*CLONING, BCQ, AutoLearner)]
CASES = [(algorithm, observations, actions) for algorithm in CLONING for observations, actions, _ in PAIRS]
CASES += [(algorithm, observations, box) for algorithm in OTHERS for observations, _, box in PAIRS if box]
CASES += [(BCQ, "multi-binary", "multi-binary"), (IQL, "matrix", "large multi-discrete")]
CASES += [(AutoLearner, *PAIRS[index][:2]) for index in (0, 1, 2, 4, 5)]
# An export is slow. These share another algorithm's inputs and outputs, so they export only with Dict observations.
SAME_GRAPH = [ALL_ALGORITHMS[name] for name in ("gcsl", "rvs_r", "td3_bc", "crr", "rebrac", "onestep", "flow")]
BOX_ONLY = [algorithm for algorithm in OTHERS if algorithm not in (IQL, CQL)]
UNSUPPORTED = [(algorithm, "matrix", actions) for algorithm in BOX_ONLY for _, actions, box in PAIRS if actions != box]


def make_env(algorithm, observations, actions):
    space = (OBSERVATION_SPACES | {"multi-binary": spaces.MultiBinary(3)})[observations]
    if algorithm is GCSL:
        parts = dict(space.spaces) if isinstance(space, spaces.Dict) else {"observation": space}
        space = spaces.Dict(parts | {"achieved_goal": VECTOR, "desired_goal": VECTOR})
    return NoiseEnv(space, ACTION_SPACES[actions])


@pytest.mark.parametrize(("algorithm", "observations", "actions"), CASES)
@pytest.mark.filterwarnings("ignore:Training and eval env")
def test_algorithm_trains_resumes_loads_and_exports(algorithm, observations, actions, tmp_path, cached_onnx_registry):
    env, vec_env = (
        make_env(algorithm, observations, actions),
        make_vec_env(lambda: make_env(algorithm, observations, actions), 2),
    )
    data, settings = collect(env, "random", 30, seed=0), {"batch_size": 4, "learning_rate": 1e-3}
    evaluation = EvalCallback(vec_env, n_eval_episodes=2, eval_freq=2, log_path=tmp_path, verbose=0)
    model = make_small_model(algorithm, env, data, **settings).learn(4, [evaluation, CheckpointCallback(3, tmp_path)])
    assert evaluation.evaluations_timesteps == [2, 4] and evaluation.evaluations_length == [[5, 5]] * 2

    resume_env = env if algorithm is GCSL else None
    assert have_same_weights(model, make_small_model(algorithm, resume_env, data, **settings).learn(4))
    resumed = algorithm.load(tmp_path / "rl_model_3_steps", resume_env, dataset=data)
    assert have_same_weights(model, resumed.learn(1, reset_num_timesteps=False))

    model.save(tmp_path / "model")
    loaded, (observation, _) = algorithm.load(tmp_path / "model"), env.reset(seed=1)
    action, state = loaded.predict(observation, deterministic=True)
    assert (state is None) != issubclass(algorithm, ChunkLearner) and env.action_space.contains(action)
    np.testing.assert_array_equal(action, model.predict(observation, deterministic=True)[0])
    # The environment asserts that each action is in its space.
    assert evaluate_policy(loaded, vec_env, 2, deterministic=False, return_episode_rewards=True)[1] == [5, 5]

    if algorithm in SAME_GRAPH and observations != "dict":
        return
    if observations == "image" and algorithm not in (BC, RvSG, IQL):  # all share one encoder, whose export is slow
        return
    exported = run_onnx(loaded.export(tmp_path / "policy"), data.observations)["action"]
    np.testing.assert_allclose(exported, model.predict(data.observations, deterministic=True)[0], rtol=1e-3, atol=1e-4)
    assert all(env.action_space.contains(row.astype(env.action_space.dtype)) for row in exported)


@pytest.mark.parametrize(("algorithm", "observations", "actions"), UNSUPPORTED)
def test_an_unsupported_space_raises_and_names_an_alternative(algorithm, observations, actions):
    data = collect(make_env(algorithm, observations, actions), "random", 5, seed=0)
    with pytest.raises(ValueError, match=f"{algorithm.__name__} needs Box actions.*IQL, CQL, BCQ, RvS and BC learn"):
        make_small_model(algorithm, None, data)


@pytest.mark.parametrize("space", [spaces.Tuple([VECTOR, VECTOR]), spaces.Text(3)])
@pytest.mark.parametrize("role", [0, 1], ids=["observations", "actions"])
def test_a_space_that_no_algorithm_supports_raises(space, role):
    env = NoiseEnv(*[space, VECTOR][:: 1 - 2 * role])
    with pytest.raises(ValueError, match=r"unsupported space.*Box"):
        make_small_model(BC, env)
    with pytest.raises(ValueError, match=r"unsupported space.*Box"):
        collect(env, "random", 5)


@pytest.mark.parametrize("case", ["asymmetric", "unbounded"])
def test_discretized_actions_stay_in_their_space(case):
    env = NoiseEnv(VECTOR, ACTION_SPACES[case])
    model = make_small_model(BC, env, collect(env, "random", 30, seed=0), policy_kwargs={"head": "categorical"}).learn(
        3
    )
    actions, _ = model.predict(np.zeros((500, 3)))
    assert all(map(env.action_space.contains, actions)) and np.isfinite(actions).all()
    assert len(np.unique(actions.reshape(500, -1)[:, 0])) == 3


@pytest.mark.parametrize("has_env", [True, False])
def test_nested_observations_of_kitchen_are_flattened(has_env):
    from sb3_rvs.envs import lookup

    nested = lookup.make_env("FrankaKitchen-v1")
    model = make_small_model(RvS, nested if has_env else None, collect(nested, "random", 6, seed=0)).learn(2)
    assert model.conditioning == "goal" and model.goal is None
    assert nested.action_space.contains(model.predict(nested.reset()[0])[0])


@pytest.mark.parametrize("algorithm", [BC, RvSG, RvSR])
def test_a_log_of_scalar_integers_acts_in_a_discrete_environment(algorithm):
    log = make_log(observations=np.arange(12), next_observations=None, actions=np.arange(12) % 4)
    model = make_small_model(algorithm, dataset=log).learn(2)
    model.set_env("FrozenLake-v1")
    assert len(evaluate_policy(model, model.get_env(), 2, return_episode_rewards=True)[0]) == 2
    assert model.predict(log["observations"])[0].shape == (12,)
