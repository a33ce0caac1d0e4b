"""Arrays under other names than D4RL's, and the layouts of imitation, stable-baselines, d3rlpy 2 and npz episodes."""

import h5py
import numpy as np
import pytest
from exorl_files import write_exorl_episode
from helpers import have_same_data, make_log

from sb3_rvs import load_dataset

LOG = make_log((5, 3, 4), terminated=[False, True, False])
EXPECTED = load_dataset(LOG)
IDS = LOG["observations"][:, 0]
UNPICKLED = []


class Payload:
    def __reduce__(self):
        return UNPICKLED.append, (True,)


def rename_log(**names):
    return {names.get(name, name): values for name, values in LOG.items()}


def write_source(arrays, directory, suffix):
    if suffix == ".npz":
        np.savez(directory / "log.npz", **arrays)
    elif suffix:
        with h5py.File(directory / "log.h5", "w") as file:
            file.update(arrays)
    return directory / f"log{suffix}" if suffix else arrays


@pytest.mark.parametrize("suffix", ["", ".npz", ".h5"])
@pytest.mark.parametrize(
    ("names", "keys"),
    [
        ({"observations": "states", "next_observations": "next_states"}, None),
        ({"observations": "obs", "next_observations": "next_obs", "actions": "acts", "rewards": "rews"}, None),
        ({"observations": "state", "actions": "action", "rewards": "reward"}, None),
        ({"observations": "log/s", "next_observations": "log/next_s"}, {"observations": "log/s"}),
        ({"actions": "u", "next_observations": "s2"}, {"actions": "u", "next_observations": "s2"}),
        ({"terminals": "done", "timeouts": "terminals"}, {"terminals": "done", "timeouts": "terminals"}),
    ],
)
def test_renamed_arrays_give_the_same_dataset(names, keys, suffix, tmp_path):
    options = {"keys": keys} if keys else {}
    assert have_same_data(load_dataset(write_source(rename_log(**names), tmp_path, suffix), **options), EXPECTED)


@pytest.mark.parametrize("suffix", ["", ".npz", ".h5"])
def test_list_of_keys_is_concatenated(suffix, tmp_path):
    log = {name: values for name, values in LOG.items() if "observations" not in name}
    for prefix in ("", "next_"):
        log[f"{prefix}b"], log[f"{prefix}a"] = LOG[f"{prefix}observations"].T
    assert have_same_data(
        load_dataset(write_source(log, tmp_path, suffix), keys={"observations": ["b", "a"]}), EXPECTED
    )


def test_observations_never_get_the_successors_of_another_array():
    data = load_dataset(LOG | {"states": -LOG["observations"]}, keys={"observations": "states"})
    assert data.final_observation_missing.all() and data[1].observations[-1].tolist() == [-1, -2]
    log = make_log(next_observations=None, states=-LOG["observations"], next_states=-LOG["next_observations"])
    assert load_dataset(log).observations.min() == 0


def test_none_ignores_a_role():
    data = load_dataset(LOG, keys={"rewards": None, "next_observations": None})
    assert not data.has_rewards and data.final_observation_missing.all()


@pytest.mark.parametrize("ids", [IDS, IDS[:, None].astype(str)])
def test_episode_ids_split_a_log(ids):
    data = load_dataset({"obs": LOG["observations"], "actions": LOG["actions"], "run": ids}, keys={"episode": "run"})
    assert data.episode_lengths.tolist() == [5, 3, 4] and data.episode_end_unknown.all()


@pytest.mark.parametrize(
    ("log", "keys", "message"),
    [
        (rename_log(observations="s"), None, r"no 'observations'. It has: s, .*keys=\{'observations'"),
        (rename_log(observations="obs") | {"states": IDS}, None, "Both 'obs' and 'states'"),
        (LOG, ["states"], "must map roles"),
        (LOG, {"states": "observations"}, "unknown role 'states'"),
        (LOG, {"rewards": ["rewards"]}, "must be an array name, not"),
        (LOG, {"rewards": "gain"}, "names 'gain', which the data lacks"),
        (LOG | {"x": IDS[1:]}, {"actions": ["actions", "x"]}, "'x' has 11 rows"),
        (LOG | {"x": np.zeros((12, 2, 2, 3))}, {"observations": ["observations", "x"]}, "'x' has images"),
        (LOG | {"run": IDS % 2}, {"episode": "run"}, "not consecutive"),
        (LOG | {"run": IDS[1:]}, {"episode": "run"}, "episode marks have 11"),
    ],
)
def test_invalid_keys_raise(log, keys, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(log, keys=keys)


def test_episode_starts_split_a_log():
    log = {"obs": LOG["observations"], "actions": LOG["actions"], "episode_starts": LOG["observations"][:, 1] == 0}
    data = load_dataset(log, time_limit=5)
    assert data.episode_lengths.tolist() == [5, 3, 4] and data.episode_terminated.tolist() == [False, True, True]
    data = load_dataset({name: values[1:] for name, values in log.items()})
    assert data.episode_partial.tolist() == [True, False, False] and data.episode_end_unknown.all()


def make_imitation_log(**changes):
    log = {"obs": EXPECTED.observations, "acts": LOG["actions"], "rews": LOG["rewards"], "indices": [5, 8]}
    return log | {"terminal": [True, True, False], "infos": np.array([Payload()] * 12)} | changes


def test_imitation_layout_keeps_final_observations_and_skips_pickles(tmp_path):
    data = load_dataset(write_source(make_imitation_log(), tmp_path, ".npz"), time_limit=5)
    assert data.episode_partial.tolist() == [False, False, True] and not UNPICKLED
    data.episode_partial = EXPECTED.episode_partial
    assert have_same_data(data, EXPECTED)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indices": [8, 5]}, "must increase"),
        ({"obs": LOG["observations"]}, "each of the 3 episodes needs one more"),
        ({"obs": np.array([Payload()] * 15)}, "pickles are never loaded"),
    ],
)
def test_invalid_imitation_layout_raises(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_dataset(write_source(make_imitation_log(**changes), tmp_path, ".npz"))
    assert not UNPICKLED


def make_d3rlpy_dump():
    arrays = {"columns": ["observations", "actions", "rewards", "terminated"], "num_episodes": 3, "version": "2.1"}
    for index, episode in enumerate(EXPECTED):
        arrays |= {f"observations_{index}": episode.observations[:-1], f"actions_{index}": episode.actions}
        arrays |= {f"rewards_{index}": episode.rewards[:, None], f"terminated_{index}": episode.terminations[-1]}
    return arrays


def test_d3rlpy_dump(tmp_path):
    data = load_dataset(write_source(make_d3rlpy_dump(), tmp_path, ".h5"))
    assert have_same_data(data, load_dataset(LOG, keys={"next_observations": None}))
    assert not data.episode_end_unknown.any()


def test_d3rlpy_tuple_observations_become_a_dict(tmp_path):
    arrays = make_d3rlpy_dump()
    for index in range(3):
        arrays[f"observations_{index}_0"], arrays[f"observations_{index}_1"] = arrays.pop(f"observations_{index}").T
    observations = load_dataset(write_source(arrays, tmp_path, ".h5"))[1].observations
    np.testing.assert_equal(observations, {"0": [[1]] * 4, "1": [[0], [1], [2], [2]]})
    with pytest.raises(ValueError, match="no array 'observations_3'"):
        load_dataset(write_source(arrays | {"num_episodes": 10**12}, tmp_path, ".h5"))


def write_episodes(directory, get_changes=lambda index, episode: {}):
    """Write one file per episode, whose names sort differently as text, with scalar flags and unrelated arrays."""
    for index, (episode, name) in enumerate(zip(EXPECTED, ("ep_2", "ep_10_3", "ep_11"), strict=True)):
        arrays = {"observations": episode.observations, "actions": episode.actions, "rewards": episode.rewards}
        arrays |= {"terminated": episode.terminations[-1], "info": Payload(), "infos/step": np.arange(len(episode))}
        arrays |= get_changes(index, episode)
        np.savez(directory / name, **{key: values for key, values in arrays.items() if values is not None})


@pytest.mark.parametrize(
    ("get_changes", "keys"),
    [
        (lambda _, e: {}, None),
        (lambda _, e: {"terminated": e.terminations, "observations": None, "s": e.observations}, {"observations": "s"}),
        (lambda _, e: {"observations": e.observations[:-1], "next_obs": e.observations[1:]}, None),
    ],
)
def test_directory_with_one_npz_per_episode(get_changes, keys, tmp_path):
    write_episodes(tmp_path, get_changes)
    (tmp_path / "._ep_2.npz").write_text("left by macOS")
    (tmp_path / "summary.csv").write_text("episode,return")
    assert have_same_data(data := load_dataset(tmp_path, keys=keys), EXPECTED)
    assert data[1].infos["step"].tolist() == [0, 1, 2] and not data.episode_end_unknown.any() and not UNPICKLED


def test_single_npz_may_have_a_final_observation_only_if_it_is_one_episode(tmp_path):
    write_episodes(tmp_path)
    (episode,) = load_dataset(tmp_path / "ep_10_3.npz")
    np.testing.assert_equal(vars(episode.replace(infos=None)), vars(EXPECTED[1]))
    with pytest.raises(ValueError, match="'observations' has 13 rows"):
        load_dataset(write_source(make_log(observations=np.ones((13, 2)), next_observations=None), tmp_path, ".npz"))


def test_npz_episodes_without_flags_have_unknown_ends(tmp_path):
    write_episodes(tmp_path, lambda _, e: {"terminated": None, "observations": e.observations[:-1]})
    data = load_dataset(tmp_path)
    assert data.episode_lengths.tolist() == [5, 3, 4]
    assert data.episode_end_unknown.all() and data.final_observation_missing.all()


def test_flags_split_an_npz_file_further(tmp_path):
    write_episodes(tmp_path, lambda index, e: {"terminated": np.arange(len(e)) == (1 if index == 0 else -1)})
    data = load_dataset(tmp_path)
    assert data.episode_lengths.tolist() == [2, 3, 3, 4] and data[1].observations[-1].tolist() == [0, 5]
    assert data.final_observation_missing.tolist() == [True, False, False, False]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": None}, "no 'actions'"),
        ({"rewards": None}, "only one has 'rewards'"),
        ({"rewards": np.ones(4)}, "'rewards' has 4 rows"),
        ({"rewards": np.full(3, np.nan)}, "NaN"),
        ({"observations": np.ones((3, 2))}, "only one has more observations"),
        ({"observations": np.ones((4, 5))}, "rows of shape"),
        ({"observations": np.array([Payload()] * 4)}, "pickles are never loaded"),
    ],
)
def test_invalid_npz_episode_error_names_file(changes, message, tmp_path):
    write_episodes(tmp_path, lambda index, _: changes if index == 1 else {})
    with pytest.raises(ValueError, match=rf"ep_10_3\.npz: .*{message}"):
        load_dataset(tmp_path)


def test_nested_exorl_files_are_not_read_with_their_dummy_row(tmp_path):
    write_exorl_episode(tmp_path / "proto/buffer", 0)
    with pytest.raises(ValueError, match=r"one of ExORL's episodes.*buffer"):
        load_dataset(tmp_path)
