"""Minari datasets with Tuple and Text spaces, and ``observation_keys``."""

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from sb3_rvs import load_dataset

VECTOR, IMAGE, CHOICE = spaces.Box(-1, 1, (2,)), spaces.Box(0, 255, (4, 4, 3), np.uint8), spaces.Discrete(3, start=1)
MISSION = spaces.Dict({"direction": CHOICE, "image": IMAGE, "mission": spaces.Text(8)})


def stack_samples(samples):
    if isinstance(samples[0], dict):
        return {key: stack_samples([sample[key] for sample in samples]) for key in samples[0]}
    if isinstance(samples[0], tuple):
        return tuple(map(stack_samples, zip(*samples, strict=True)))
    return list(samples) if isinstance(samples[0], str) else np.array(samples)


def write_dataset(directory, observation_space, action_space=CHOICE, data_format="hdf5"):
    """Write one episode of three random steps with Minari, and return its observations and actions."""
    observation_space.seed(0), action_space.seed(0)
    observations, actions = [observation_space.sample() for _ in range(4)], [action_space.sample() for _ in range(3)]
    steps = {"rewards": [1.0] * 3, "terminations": [False, False, True], "truncations": [False] * 3}
    storage = MinariStorage.new(directory / "data", observation_space, action_space, data_format=data_format)
    storage.update_episodes(
        [EpisodeBuffer(observations=stack_samples(observations), actions=stack_samples(actions), **steps)]
    )
    storage.update_metadata({"dataset_id": "data-v0", "minari_version": minari.__version__})
    return observations, actions


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_tuple_is_flattened_like_gymnasium(data_format, tmp_path):
    nested = spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[1, 0]), spaces.Dict({"b": VECTOR, "a": CHOICE})])
    space = spaces.Tuple([CHOICE, VECTOR, spaces.MultiBinary(2), nested, *[spaces.Discrete(2)] * 8])
    observations, _ = write_dataset(tmp_path, space, data_format=data_format)
    data = load_dataset(tmp_path)
    assert data.observation_space == spaces.flatten_space(space)
    np.testing.assert_array_equal(data.observations, [spaces.flatten(space, row) for row in observations])
    np.testing.assert_array_equal(
        load_dataset(tmp_path, observation_keys="1").observations, [x[1] for x in observations]
    )


def test_blackjack_dataset_fits_the_flattened_environment(tmp_path):
    env = gym.make("Blackjack-v1")
    write_dataset(tmp_path, env.observation_space, env.action_space)
    assert load_dataset(tmp_path, gym.wrappers.FlattenObservation(env)).observations.sum(axis=1).tolist() == [3] * 4
    with pytest.raises(ValueError, match="FlattenObservation"):
        load_dataset(tmp_path, env)


def test_tuple_with_an_image_becomes_a_dict(tmp_path):
    observations, _ = write_dataset(tmp_path, spaces.Tuple([IMAGE, CHOICE]))
    data = load_dataset(tmp_path)
    assert data.observation_space == spaces.Dict({"0": IMAGE, "1": CHOICE})
    np.testing.assert_equal((data.observations["0"], data.observations["1"]), stack_samples(observations))


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([CHOICE, spaces.MultiBinary(1)], spaces.MultiDiscrete([3, 2], start=[1, 0])),
        ([VECTOR, VECTOR], spaces.Box(-1, 1, (4,))),
    ],
)
def test_tuple_actions_are_concatenated(parts, expected, tmp_path):
    _, actions = write_dataset(tmp_path, VECTOR, spaces.Tuple(parts))
    data = load_dataset(tmp_path)
    assert data.action_space == expected
    np.testing.assert_array_equal(data.actions, [np.hstack(action) for action in actions])


@pytest.mark.parametrize("source_type", ["directory", "id", "object"])
def test_text_key_raises_unless_it_is_left_out(source_type, minari_root):
    (directory := minari_root / f"{source_type}-v0").mkdir(parents=True)
    observations, _ = write_dataset(directory, MISSION)
    source = {"directory": directory, "id": directory.name, "object": minari.MinariDataset(directory / "data")}[
        source_type
    ]
    with pytest.raises(ValueError, match=r"'mission' has .* Text.*observation_keys=\['direction', 'image'\]"):
        load_dataset(source)
    data = load_dataset(source, observation_keys=["image", "direction"])
    assert data.observation_space == spaces.Dict({"direction": CHOICE, "image": IMAGE})
    np.testing.assert_equal(
        data.observations, {key: stack_samples(observations)[key] for key in ("direction", "image")}
    )


@pytest.mark.parametrize(
    ("observation_space", "action_space", "keys", "message"),
    [
        (MISSION, CHOICE, ["goal"], "names 'goal'.*direction, image, mission"),
        (VECTOR, CHOICE, ["goal"], "needs a Dict or Tuple"),
        (spaces.Text(8), CHOICE, None, "unsupported space Text. Convert it"),
        (VECTOR, spaces.Tuple([VECTOR, CHOICE]), None, "only Boxes or only discrete"),
    ],
)
def test_unsupported_space_or_key_raises(observation_space, action_space, keys, message, tmp_path):
    write_dataset(tmp_path, observation_space, action_space)
    with pytest.raises(ValueError, match=message):
        load_dataset(tmp_path, observation_keys=keys)
