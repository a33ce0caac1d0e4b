"""``to_sb3`` does not reuse critics or logged rewards that were relabeled for another task."""

import pytest
from helpers import make_small_model
from stable_baselines3 import SAC

from sb3_rvs import IQL, collect, relabel

STAND, WALK = "sb3_rvs/WalkerStand-v0", "sb3_rvs/WalkerWalk-v0"


def convert_model(model, env_id):
    """Return whether ``to_sb3`` copies the critics, and the number of steps in its replay buffer."""
    online = model.to_sb3(SAC, env_id, warm_up=0, buffer_size=100)
    return "'keeps_critics': True" in repr(online.policy_kwargs), online.replay_buffer.size()


def test_rewards_from_function_are_not_reused(tmp_path):
    logged = collect("Pendulum-v1", "random", 20, seed=0)
    assert convert_model(make_small_model(IQL, "Pendulum-v1", logged), "Pendulum-v1") == (True, 20)
    model = make_small_model(IQL, "Pendulum-v1", relabel(logged, lambda _, actions, __: actions[:, 0])).learn(2)
    assert convert_model(model, "Pendulum-v1") == (False, 0)
    model.save(tmp_path / "model")
    assert convert_model(IQL.load(tmp_path / "model", dataset=logged), "Pendulum-v1") == (False, 20)


@pytest.mark.parametrize("is_explicit", [False, True])
def test_critics_are_copied_only_for_their_own_task(is_explicit, tmp_path):
    logged = collect(STAND, "random", 20, seed=0)
    model = make_small_model(IQL, None, relabel(logged, WALK)) if is_explicit else make_small_model(IQL, WALK, logged)
    assert convert_model(model, WALK) == (True, 20)
    model.save(tmp_path / "model")
    loaded = IQL.load(tmp_path / "model", STAND)
    assert convert_model(loaded, WALK)[0] and not convert_model(loaded, STAND)[0]
