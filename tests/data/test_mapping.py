"""``OfflineDataset.map``."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import ReachEnv, make_log

from sb3_rvs import collect, load_dataset, relabel

FIELDS = ("observations", "actions", "rewards", "terminations", "truncations", "final_observation_missing")
RUN = "sb3_rvs/WalkerRun-v0"


@pytest.fixture
def data():
    return load_dataset(make_log(terminated=[True, False, False], infos={"force": np.ones(12)}))


@pytest.fixture
def declared_data():
    return load_dataset(make_log(), action_space=spaces.Box(-1, 1, (1,)))


def mirror_episode(episode):
    return episode.replace(observations=-episode.observations, actions=-episode.actions)


def test_identity_function_preserves_dataset(data):
    data.partial, data.metadata = True, {"ref_max_score": 3, "observation_columns": {"state": [0, 2]}}
    mapped = data.map(lambda episode: episode)
    for name in FIELDS:
        np.testing.assert_array_equal(getattr(mapped, name), getattr(data, name))
    for name in ("observation_space", "action_space", "metadata", "partial", "spaces_inferred"):
        assert getattr(mapped, name) == getattr(data, name)


def test_in_place_edits_do_not_modify_source(data):
    def double_in_place(episode):
        for array in (episode.observations, episode.actions, episode.rewards, episode.infos["force"]):
            array *= 2
        episode.infos["extra"] = 1
        return episode

    result, log = data.map(double_in_place), make_log()
    assert (result.rewards == 2 * log["rewards"]).all() and (result.actions == 2 * log["actions"]).all()
    assert (data.rewards == log["rewards"]).all() and (data.actions == log["actions"]).all()
    assert data.observations.max() == 5 and list(data[0].infos) == ["force"] and data[0].infos["force"].max() == 1


def test_none_drops_an_episode(data):
    assert data.map(lambda episode: episode if len(episode) > 3 else None).episode_lengths.tolist() == [5, 4]
    with pytest.raises(ValueError, match="None for every episode"):
        data.map(lambda episode: None)


@pytest.mark.parametrize("changes", [{}, {"rewards": None}, {"actions": np.linspace(0.5, 1, 12)}])
@pytest.mark.parametrize("action_space", [None, spaces.Box(-1, 1, (1,))])
def test_mirrored_copy_joins_its_source(changes, action_space):
    data = load_dataset(make_log(**changes), action_space=action_space)
    joined = data.join(data.map(mirror_episode))
    assert len(joined) == 6 and joined.has_rewards == data.has_rewards
    assert joined.action_space.low == -joined.action_space.high and (joined[3].actions == -data[0].actions).all()


def test_inferred_action_space_is_inferred_again(data):
    result = data.map(lambda episode: replace(episode, actions=episode.actions * 10))
    assert result.spaces_inferred and result.action_space.high == 10 * data.action_space.high


def test_declared_action_space_is_enforced(declared_data):
    def shift_actions(episode):
        return episode.replace(actions=episode.actions + 5 * (len(episode) == 3))

    with pytest.raises(ValueError, match=r"episode 1: 'actions'.*outside the bounds.*spaces_inferred=True"):
        declared_data.map(shift_actions)
    assert replace(declared_data, spaces_inferred=True).map(shift_actions).action_space.high > 5


def test_new_shapes_get_new_spaces(declared_data):
    declared_data.metadata["observation_columns"] = {"state": [0, 2]}
    narrow = declared_data.map(lambda episode: episode.replace(observations={"time": episode.observations[:, 1:]}))
    assert narrow.observation_space["time"].shape == (1,) and "observation_columns" not in narrow.metadata
    assert narrow.action_space == declared_data.action_space and not narrow.spaces_inferred
    wide = declared_data.map(lambda episode: episode.replace(actions=np.tile(3 * episode.actions, 2)))
    assert wide.action_space.shape == (2,) and wide.spaces_inferred


def test_unchanged_dict_entries_keep_their_spaces():
    def change_entries(episode):
        rows = episode.observations
        return episode.replace(
            observations=rows | {"observation": rows["observation"][:, :1], "goal": rows["desired_goal"]}
        )

    data = collect(ReachEnv(), "random", 40, seed=0)
    space = data.map(change_entries).observation_space
    assert space["achieved_goal"] == data.observation_space["achieved_goal"]
    assert (space["observation"].shape, space["goal"].shape) == ((1,), (2,))


def test_shortened_episode_is_truncated(data):
    def keep_first_steps(episode):
        steps = {name: episode[name][:2] for name in ("actions", "rewards", "terminations", "truncations")}
        return episode.replace(observations=episode.observations[:3], **steps)

    result = data.map(keep_first_steps)
    assert result.truncations.tolist() == [False, True] * 3 and "relabeled" not in result.metadata


def test_new_rewards_count_as_relabeling():
    unlabeled = load_dataset(make_log(rewards=None))
    unlabeled.metadata["ref_max_score"] = 3
    result = unlabeled.map(lambda episode: episode.replace(rewards=episode.rewards + (len(episode) == 4)))
    assert result.has_rewards and result.episode_returns.tolist() == [0, 0, 4] and not unlabeled.has_rewards
    assert result.metadata == {"relabeled": "function"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda e: e.actions, "It is a ndarray"),
        (lambda e: e.replace(actions=e.actions[:0]), "at least one row"),
        (lambda e: e.replace(observations=e.observations[1:]), "'observations' has 4 rows, but there are 4 actions"),
        (lambda e: e.replace(rewards=e.rewards[1:]), "'rewards' has 3 rows"),
        (lambda e: e.replace(rewards=None), "'rewards' must contain numbers"),
        (lambda e: e.replace(actions=e.actions * np.nan), "'actions' contains NaN at row 0"),
        (lambda e: e.replace(terminations=e.rewards), "'terminations' must contain only 0 and 1"),
        (lambda e: e.replace(observations=e.observations[:, :1]), r"shape \(1,\), but the result for episode 1 has"),
        (lambda e: e.replace(observations={"x": e.observations}), "only one has 'observations'"),
    ],
)
def test_invalid_result_error_names_source_episode(data, change, message):
    with pytest.raises(ValueError, match=f"result for episode 2: .*{message}"):
        data.map(lambda episode: {5: None, 3: episode, 4: change(episode)}[len(episode)])


def test_exception_from_function_names_episode(data):
    with pytest.raises(ZeroDivisionError, match="on episode 1"):
        data.map(lambda episode: episode if 1 / (len(episode) - 3) else None)
    with pytest.raises(ValueError, match="needs a function"):
        data.map("mirror")


def test_stale_physics_state_is_dropped(tmp_path):
    walker = collect(gym.make("sb3_rvs/WalkerStand-v0", max_episode_steps=5), "random", 10, seed=0)
    negated = walker.map(lambda episode: episode.replace(rewards=-episode.rewards))
    np.testing.assert_array_equal(relabel(negated, RUN).rewards, relabel(walker, RUN).rewards)
    walker.join(walker.map(mirror_episode)).save(tmp_path / "both")
    assert load_dataset(tmp_path / "both").has_rewards
    with pytest.raises(ValueError, match=r"episode 2 has no infos\['physics'\].*before a map"):
        relabel(tmp_path / "both", RUN)
    mirrored = walker.map(lambda episode: mirror_episode(episode).replace(infos={"physics": -episode.infos["physics"]}))
    np.testing.assert_array_equal(mirrored[1].infos["physics"], -walker[1].infos["physics"])


def test_reordering_steps_keeps_flags_on_last_step_and_drops_stale_infos():
    data = load_dataset(make_log([3], terminated=True, infos={"row": np.arange(3)}))

    def reorder_steps(steps):
        def index_steps(episode):
            fields = {name: episode[name][steps] for name in ("actions", "rewards", "terminations", "truncations")}
            return episode.replace(observations=episode.observations[[*steps, -1]], **fields)

        return data.map(index_steps)[0]

    padded, reversed_episode = reorder_steps([0, 1, 2, 2]), reorder_steps([2, 1, 0])
    assert padded.terminations.tolist() == [False, False, False, True] and padded.infos is None
    assert not reversed_episode.terminations.any() and reversed_episode.truncations.tolist() == [False, False, True]


def test_cropping_keeps_terminal_flags_of_goal_steps():
    def drop_first_step(episode):
        return episode.replace(**{name: episode[name][1:] for name in FIELDS[:5]})

    data = load_dataset(make_log((6, 6), terminals=np.tile([0, 0, 1, 1, 0, 0], 2)), split_on="timeouts")
    cropped = data.map(drop_first_step)
    assert cropped.terminations.tolist() == [0, 1, 1, 0, 0] * 2 and cropped.truncations.tolist() == [0, 0, 0, 0, 1] * 2
