"""The optional roles ``action_masks`` and ``propensities``."""

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_rvs import EpisodeRecorder, collect, load_dataset, mix, relabel
from sb3_rvs.common.trees import take_rows

ROWS = np.arange(12)
# The observation identifies the row. The action after the logged one is forbidden, and action 3 is never logged.
MASKS = np.arange(4) != (ROWS[:, None] % 3 + 1)
STEPS = {
    "observations": ROWS[:, None] * 1.0,
    "actions": ROWS % 3,
    "rewards": np.ones(12),
    "timeouts": ROWS % 4 == 3,
    "action_masks": MASKS.astype(int),
    "propensities": (ROWS + 1) / 12,
}


def assert_aligned(data):
    rows = data.observations[np.arange(data.n_transitions) + data.step_episodes, 0].astype(int)
    assert data.action_space == spaces.Discrete(4) and data.action_masks.dtype == bool
    np.testing.assert_array_equal(data.action_masks, MASKS[rows])
    np.testing.assert_allclose(data.propensities, (rows + 1) / 12)


def crop_episode(episode):
    names = ("observations", "actions", "rewards", "terminations", "truncations", "infos")
    return episode.replace(**{name: take_rows(episode[name], slice(1, None)) for name in names})


def test_masks_and_propensities_survive_every_transform(tmp_path):
    np.savez(tmp_path / "log.npz", **STEPS)
    data = load_dataset(STEPS)
    data.save(tmp_path / "saved")
    for derived in (
        data,
        load_dataset(STEPS, discrete=True),
        data.select([2, 0]),
        *data.split(0.3),
        data.select([1]).join(data),
        data.map(crop_episode),
        mix([data, data], [1, 2]),
        relabel(data, lambda observations, actions, next_observations: next_observations[:, 0]),
        load_dataset(tmp_path / "saved"),
        load_dataset(tmp_path / "log.npz", cache=tmp_path / "cache"),
        load_dataset(tmp_path / "cache"),
    ):
        assert_aligned(derived)


def test_table_roles_follow_the_sorted_rows():
    table = pd.DataFrame({"obs": ROWS * 1.0, "action": ROWS % 3, "episode": ROWS // 4, "step": ROWS % 4})
    table = table.assign(probability=STEPS["propensities"], **{f"allowed_{i}": MASKS[:, i] for i in range(4)})
    columns = {"action_masks": "allowed_*", "propensities": "probability", "time": "step"}
    assert_aligned(load_dataset(table.sample(frac=1, random_state=0), columns=columns))
    assert load_dataset(table).action_masks is None and load_dataset(table).propensities is None


def test_join_allows_every_action_in_episodes_without_masks():
    plain = load_dataset({name: STEPS[name] for name in ("observations", "actions", "rewards", "timeouts")})
    joined = plain.join(load_dataset(STEPS))
    assert joined.action_masks.tolist() == [[True] * 4] * 12 + MASKS.tolist() and joined.propensities is None


def test_map_does_not_keep_stale_decisions():
    data = load_dataset(STEPS)
    with pytest.raises(ValueError, match=r"3 steps instead of 4, but infos\['action_masks'\] is unchanged"):
        data.map(lambda episode: crop_episode(episode).replace(infos=episode.infos))
    assert data.map(lambda episode: episode.replace(actions=0 * episode.actions)).propensities is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"action_masks": MASKS & (ROWS != 5)[:, None]}, "forbids the logged action 2 at row 5"),
        ({"action_masks": MASKS[:, :2]}, r"2 flags per row, but Discrete\(3\) needs 3"),
        ({"action_masks": MASKS * 2}, "only 0 and 1, but row 0"),
        ({"action_masks": MASKS[1:]}, "'action_masks' has 11 rows"),
        ({"propensities": ROWS / 12}, r"row 0 of 'propensities'.*\(0, 1\], not 0"),
        ({"propensities": (ROWS + 1) / 4}, "row 4 of 'propensities'.*not 1.25"),
    ],
)
def test_invalid_decisions_name_the_row_and_the_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(STEPS | changes)


def test_densities_may_exceed_one():
    steps = STEPS | {"actions": ROWS / 7, "action_masks": None, "propensities": ROWS + 1}
    assert load_dataset(steps).propensities.tolist() == list(range(1, 13))


def test_declared_space_locates_the_flags_of_each_dimension():
    steps = STEPS | {"actions": np.stack([ROWS % 3, 0 * ROWS], axis=1), "action_masks": np.hstack([MASKS, MASKS])}
    with pytest.raises(ValueError, match="pass action_space="):
        load_dataset(steps)
    assert load_dataset(steps, action_space=spaces.MultiDiscrete([4, 4])).action_masks.shape == (12, 8)


class CounterEnv(gym.Env):
    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        self.count, self.masks = 0, np.ones(4, bool)
        return 0, {}

    def step(self, action):
        self.count += 1
        return self.count, 0.0, self.count == 3, False, {}

    def action_masks(self):
        self.masks[:] = np.arange(4) != self.count  # The buffer is reused.
        return self.masks


@pytest.mark.parametrize("make_env", [CounterEnv, lambda: DummyVecEnv([CounterEnv] * 2)])
def test_collect_records_the_masks_before_each_step(make_env):
    assert collect(make_env(), "random", 6, seed=0).action_masks.tolist() == (np.eye(4)[:3] == 0).tolist() * 2


def test_recorder_allows_an_executed_action_that_the_mask_forbade():
    env = EpisodeRecorder(CounterEnv())
    env.reset()
    env.step(1)
    env.step(1)
    assert env.dataset().action_masks.tolist() == [[False, True, True, True], [True] * 4]
