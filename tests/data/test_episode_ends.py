"""One rule classifies episode ends for every source, and learners that depend on an unknown end raise an error."""

import gymnasium as gym
import h5py
import numpy as np
import pandas as pd
import pytest
import torch as th
from helpers import make_log, make_small_model
from robot_files import each, edit_hdf5, write_lerobot, write_robomimic, write_zarr
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_rvs import (
    BC,
    IQL,
    HindsightBuffer,
    ReturnRelabelingBuffer,
    RvSG,
    RvSR,
    TransitionBuffer,
    fitted_q_evaluation,
    load_dataset,
    relabel,
)
from sb3_rvs.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore:The cameras")


def describe_ends(dataset):
    """Return one character per episode: T for terminated, t for truncated and ? for unknown."""
    return "".join(np.where(dataset.episode_end_unknown, "?", np.where(dataset.episode_terminated, "T", "t")))


def make_table(lengths, **columns):
    observations = make_log(lengths)["observations"]
    return pd.DataFrame(
        {"episode": observations[:, 0], "obs": observations[:, 1], "action": 0.5, "reward": -1.0} | columns
    )


def make_done_log(lengths):
    log = make_log(lengths, next_observations=None, terminals=None)
    return log | {"dones": log.pop("timeouts"), "timeouts": None}


def get_all_transitions(dataset, **settings):
    return TransitionBuffer(dataset, "cpu", **settings).get_windows(th.arange(dataset.n_transitions))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "????"),
        ({"episode_end": "terminated"}, "TTTT"),
        ({"episode_end": "truncated"}, "tttt"),
        ({"time_limit": 5}, "TtTt"),
        ({"time_limit": 5, "episode_end": "terminated"}, "TtTt"),
        ({"time_limit": 6}, "????"),  # No episode reaches this limit.
        ({"time_limit": 3}, "??t?"),
    ],
)
def test_episode_ids_without_flags_use_time_limit_and_episode_end(options, expected, tmp_path):
    table = make_table([2, 5, 3, 5])
    assert describe_ends(load_dataset(table, **options)) == expected
    load_dataset(table).select(range(4)).map(lambda episode: episode).save(tmp_path / "saved")
    assert describe_ends(load_dataset(tmp_path / "saved", **options)) == expected
    assert describe_ends(load_dataset(tmp_path / "saved", cache=tmp_path / "cache", **options)) == expected
    assert describe_ends(load_dataset(tmp_path / "cache")) == expected


@pytest.mark.parametrize(
    ("lengths", "time_limit", "expected"),
    [
        ([2, 5, 3], None, "TTT"),
        ([2, 5, 3], 5, "TtT"),
        ([2, 5, 5], None, "T??"),
        ([2, 5, 5], 5, "Ttt"),
        ([2, 5, 5], 9, "T??"),
        ([1, 1, 1], None, "TTT"),
    ],
)
def test_done_flags_are_classified_by_episode_length(lengths, time_limit, expected):
    log = make_done_log(lengths)
    assert describe_ends(load_dataset(log, time_limit=time_limit)) == expected
    for name in ("done", "episode_done"):
        assert (
            describe_ends(load_dataset(make_table(lengths, **{name: log["dones"]}), time_limit=time_limit)) == expected
        )


def test_explicit_flags_override_episode_end_and_time_limit():
    dataset = load_dataset(make_log((5, 5), [True, False]), time_limit=5, episode_end="terminated")
    assert describe_ends(dataset) == "Tt"
    with pytest.raises(ValueError, match="episode_end must be"):
        load_dataset(make_log(), episode_end="done")


def test_learner_uses_time_limit_of_its_environment():
    log = make_done_log([200, 200]) | {"observations": np.zeros((400, 3))}
    assert describe_ends(make_small_model(IQL, "Pendulum-v1", load_dataset(log)).dataset) == "tt"


def test_replay_buffer_without_timeouts_has_done_flags():
    space = gym.spaces.Box(-9, 9, (2,))
    buffer, log = (
        ReplayBuffer(20, space, gym.spaces.Box(-1, 1, (1,)), "cpu", handle_timeout_termination=False),
        make_log((2, 4, 4)),
    )
    for row in zip(
        *(log[key] for key in ("observations", "next_observations", "actions", "rewards", "timeouts")), strict=True
    ):
        buffer.add(*row, [{}])
    assert describe_ends(load_dataset(buffer)) == "T??" and describe_ends(load_dataset(buffer, time_limit=4)) == "Ttt"


def test_only_learners_that_depend_on_unknown_ends_raise():
    table = make_table([2, 5, 3])
    bc_model = make_small_model(BC, None, table)
    make_small_model(BC, None, table, top_fraction=0.5), make_small_model(RvSG, None, table)
    make_small_model(RvSR, None, make_table([4, 4]))  # With equal lengths, both end types give the same labels.
    for operation in (
        lambda: make_small_model(RvSR, None, table),
        lambda: make_small_model(IQL, None, table),
        lambda: fitted_q_evaluation(bc_model),
    ):
        with pytest.raises(ValueError, match="episode_end='terminated'"):
            operation()


def test_return_conditioning_prefers_the_short_episodes():
    table = make_table([10, 40] * 20)
    table["action"], table["obs"] = 1 - table["episode"].astype(int) % 2, 0.0
    model = make_small_model(RvSR, None, load_dataset(table, episode_end="terminated")).learn(300)
    assert model.target_return == -10 and model.predict([0.0], deterministic=True)[0] == 1


@pytest.mark.parametrize(("episode_end", "expected"), [("terminated", 0.5**3), ("truncated", 0.5**3 / (1 - 0.5))])
def test_fitted_q_evaluation_counts_the_last_reward(episode_end, expected):
    table = make_table([4] * 20, reward=np.tile([0, 0, 0, 1.0], 20))
    model = make_small_model(BC, None, load_dataset(table, episode_end=episode_end))
    value = fitted_q_evaluation(model, gamma=0.5, n_updates=500, batch_size=32, policy_kwargs={"net_arch": [32, 32]})
    assert value == pytest.approx(expected, abs=0.03)


def test_last_step_bootstraps_from_the_successor_of_an_equal_step():
    states = np.array([0, 1, 2, 0, 1, 2, 0, 1, 0], dtype=float)  # a cycle, truncated in the states 2, 1 and 0
    log = {"observations": states, "actions": 0 * states, "rewards": states, "timeouts": np.isin(range(9), [5, 7, 8])}
    samples = get_all_transitions(load_dataset(log))
    assert samples.next_observations[:, 0].tolist() == ((states + 1) % 3).tolist()
    assert samples.rewards[:, 0].tolist() == states.tolist() and not samples.dones.any()


def test_sparse_reward_with_short_episodes_keeps_its_flags():
    rng = np.random.default_rng(1)
    terminals = rng.random(600) < 0.9
    timeouts = ~terminals & (rng.random(600) < 0.3)
    log = make_log([600], next_observations=None, terminals=terminals, timeouts=timeouts, rewards=1.0 * terminals)
    dataset = load_dataset(log | {"observations": rng.normal(size=(600, 2))})
    assert len(dataset) == (terminals | timeouts)[:-1].sum() + 1 and dataset.episode_terminated.sum() == terminals.sum()


@pytest.mark.parametrize("layout", ["antmaze", "ogbench"])
def test_goal_steps_stop_bootstrapping_without_splitting(layout, tmp_path):
    at_goal, log = np.tile([0, 0, 1, 1, 0, 0], 2), make_log((6, 6))
    if layout == "antmaze":
        log |= {"terminals": at_goal, "rewards": at_goal}
    else:
        log |= {"terminals": log["timeouts"], "timeouts": None, "masks": 1.0 - at_goal, "rewards": at_goal}
    load_dataset(log).save(tmp_path / "saved")
    for dataset in (load_dataset(log), load_dataset(tmp_path / "saved")):
        assert describe_ends(dataset) == "tt" and get_all_transitions(dataset).dones[:, 0].tolist() == at_goal.tolist()
        samples = get_all_transitions(dataset, n_steps=3, gamma=0.5)
        assert samples.rewards[:6, 0].tolist() == [0.25, 0.5, 1, 1, 0, 0]
        assert samples.dones[:6, 0].tolist() == [1, 1, 1, 1, 0, 0]


def test_hindsight_ignores_flags_of_the_logged_goal():
    log = make_log((6, 6), terminals=np.tile([0, 0, 1, 1, 1, 1], 2))
    for name in ("observations", "next_observations"):
        log[name] = dict.fromkeys(("observation", "achieved_goal", "desired_goal"), log[name])
    assert set(
        HindsightBuffer(load_dataset(log, split_on="timeouts"), "cpu").sample(300).rewards.round().ravel().tolist()
    ) == {-1}


def test_ogbench_terminals_end_a_recording(tmp_path):
    log = make_log((5, 5), terminated=True)
    arrays = {name: log[name] for name in ("observations", "actions", "terminals")}
    np.savez(tmp_path / "maze.npz", **arrays, qpos=log["observations"], qvel=log["observations"])
    valids = 1.0 - log["terminals"]
    compact = arrays | {"valids": valids, "terminals": np.tile([0, 0, 0, 1, 1], 2)}
    for source in (tmp_path / "maze.npz", arrays, compact):
        dataset = load_dataset(source)
        assert dataset.episode_lengths.tolist() == [5, 5] and describe_ends(dataset) == "tt" and not dataset.has_rewards


def test_robot_done_flags_may_be_timeouts(tmp_path):
    def flag_last_steps(rows):
        return [row | {"next.done": row["frame_index"] >= [5, 3, 4][row["episode_index"]] - 2} for row in rows]

    lerobot = write_lerobot(tmp_path, [5, 3, 4], edit=flag_last_steps)
    assert describe_ends(load_dataset(lerobot)) == describe_ends(load_dataset(write_zarr(tmp_path, [5, 3, 4]))) == "???"
    assert describe_ends(load_dataset(lerobot, time_limit=5)) == "tTT"
    robomimic = edit_hdf5(write_robomimic(tmp_path, [5, 3, 4]), {"data/demo_1/dones": [0, 0, 1]})  # done_mode 2
    assert describe_ends(load_dataset(robomimic)) == "T?T"
    assert describe_ends(load_dataset(robomimic, episode_end="truncated")) == "TtT"


def test_isaac_lab_success_is_kept_and_annotations_are_not_observations(tmp_path):
    changes = each("data/demo_{}/dones") | each("data/demo_{}/next_obs")
    for name in ("datagen_info/target_eef_pose/arm", "sensor_param/camera/intrinsic_cv"):
        changes |= each(f"data/demo_{{}}/obs/{name}", lambda length: np.ones((length, 3, 3)))
    with h5py.File(path := edit_hdf5(write_robomimic(tmp_path), changes), "a") as file:
        for name, group in file["data"].items():
            group.attrs["success"] = name != "demo_1"
    dataset = load_dataset(path)
    assert list(dataset.metadata["observation_columns"]) == ["grip", "state"] and describe_ends(dataset)[:3] == "T?T"
    assert [episode.infos["success"].any() for episode in dataset][:3] == [True, False, True]
    assert load_dataset(path, observation_keys="datagen_info").observation_space.shape == (9,)


def test_relabeling_never_uses_a_missing_next_observation():
    def compute_progress(observations, actions, next_observations):
        return next_observations[:, 1] - observations[:, 1]

    relabeled = relabel(make_log((3, 4), next_observations=None), compute_progress)
    assert relabeled.rewards.tolist() == [1] * 5 and relabeled.truncations.tolist() == [0, 1, 0, 0, 1]
    terminated = make_log((3, 4), terminated=True, next_observations=None)
    assert relabel(terminated, lambda observations, *_: observations[:, 1]).episode_returns.tolist() == [3, 6]
    with pytest.raises(ValueError, match="lack their final observation"):
        relabel(terminated, compute_progress)


def test_command_line_shows_and_resolves_unknown_ends(tmp_path, capsys):
    make_table([2, 3]).to_csv(path := tmp_path / "log.csv")
    assert main(["inspect", str(path)]) == 0 and "2 unknown" in capsys.readouterr().out
    assert main(["convert", str(path), str(tmp_path / "saved"), "--episode-end", "terminated"]) == 0
    assert describe_ends(load_dataset(tmp_path / "saved")) == "TT"


@pytest.mark.parametrize("dropped_columns", [[], ["step"], ["episode"], ["episode", "step"]])
@pytest.mark.parametrize("has_next", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_every_layout_gives_the_same_episodes_returns_and_td_targets(seed, has_next, dropped_columns, tmp_path):
    rng = np.random.default_rng(seed)
    lengths, is_terminated = rng.integers(1, 12, 15), rng.random(15) < 0.5
    log = make_log(lengths, is_terminated, rewards=rng.normal(size=lengths.sum()))
    names = ["observations", "next_observations"][: 1 + has_next]
    arrays = {name: log[name] for name in (*names, "actions", "rewards", "terminals", "timeouts")}
    table = pd.DataFrame({name: list(values) for name, values in arrays.items()})
    table[["episode", "step"]] = log["observations"].astype(int)
    table = table.drop(columns=dropped_columns)
    (tmp_path / "shards").mkdir()
    for index, rows in enumerate(np.split(np.arange(len(table)), np.sort(rng.integers(len(table), size=9)))):
        shard, path = table.iloc[rows], tmp_path / f"shards/part-{index}"
        shard.to_parquet(path.with_suffix(".parquet")) if index % 2 else shard.to_csv(path.with_suffix(".csv"))
    load_dataset(arrays).save(tmp_path / "minari")

    horizon, ends = lengths.max(), np.repeat(np.cumsum(lengths), lengths)
    returns_to_go = np.array([log["rewards"][step:end].sum() for step, end in enumerate(ends)])
    remaining_steps = np.repeat(np.where(is_terminated, horizon, lengths), lengths) - log["observations"][:, 1]
    targets = []
    for source in (arrays, table, tmp_path / "shards", tmp_path / "minari"):
        dataset = load_dataset(source)
        assert dataset.episode_lengths.tolist() == lengths.tolist() and not dataset.episode_partial[:-1].any()
        assert describe_ends(dataset) == "".join(np.where(is_terminated, "T", "t"))
        np.testing.assert_allclose(dataset.episode_returns, returns_to_go[np.cumsum(lengths) - lengths])
        labels = ReturnRelabelingBuffer(dataset, "cpu").outcome_table[: -lengths[-1], 0]
        np.testing.assert_allclose(labels, (returns_to_go / remaining_steps)[: -lengths[-1]], atol=1e-9)
        batch = get_all_transitions(dataset, gamma=0.9)  # the value of a state is the sum of its columns
        targets.append(
            (batch.rewards + batch.discounts * (1 - batch.dones) * batch.next_observations.sum(1, True))[:, 0]
        )
    expected = log["rewards"] + 0.9 * ~log["terminals"] * log["next_observations"].sum(axis=1)
    is_logged = has_next | ~log["timeouts"]
    np.testing.assert_allclose(targets[0][is_logged], expected[is_logged], atol=1e-5)
    np.testing.assert_allclose(targets[1:], [targets[0]] * 3, atol=1e-5)


@pytest.mark.parametrize("is_goal", [lambda states: states == 3, lambda states: np.isin(states, [3, 7])])
def test_relabeling_detects_a_comparison_with_next_observations(is_goal):
    log = make_log((3, 3), terminated=True, observations=np.tile([0, 1, 2], 2), next_observations=None)
    with pytest.raises(ValueError, match="lack their final observation"):
        relabel(log, lambda observations, actions, next_observations: is_goal(next_observations))


def test_conflicting_aliases_of_a_flag_raise():
    log = make_done_log([2, 3, 4])
    assert describe_ends(load_dataset(log | {"episode_done": log["dones"]})) == "TTT"
    with pytest.raises(ValueError, match=r"'dones' and 'episode_done' .* differ at row 4"):
        load_dataset(log | {"dones": np.arange(9) == 1, "episode_done": log["dones"]})
