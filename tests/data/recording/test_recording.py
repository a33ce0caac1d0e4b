"""Recording: the content of each step, and the files that remain after a failure."""

import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from helpers import NoiseEnv, ReachEnv, run_python
from minari.dataset.minari_storage import MinariStorage
from stable_baselines3 import TD3
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

from sb3_rvs import SkillWrapper, load_dataset
from sb3_rvs.cli.main import main
from sb3_rvs.data.recording.recorder import record_steps
from sb3_rvs.data.recording.rollouts import make_random_actor
from sb3_rvs.exploration.recorder import EpisodeRecorder

PENDULUM_SCRIPT = """
import sys, gymnasium as gym
from sb3_rvs.data.recording.recorder import record_steps
from sb3_rvs.data.recording.rollouts import make_random_actor
env = gym.make("Pendulum-v1", max_episode_steps=10)
def record_pendulum(n_steps, on_step=None):
    record_steps(env, make_random_actor(env, 0), n_steps, 0, sys.argv[1], on_step)
"""


class CounterEnv(gym.Env):
    """Count resets and steps in one reused array. The physics state is ten times the observation."""

    observation_space = gym.spaces.Box(0, np.inf, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, length=4):
        self.length, self.state, self.physics = length, np.zeros(2, np.float32), np.zeros(2)

    def _observe(self, change):
        self.state += change
        self.physics[:] = 10 * self.state
        return self.state.copy(), {"physics": self.physics}

    def reset(self, *, seed=None, options=None):
        return self._observe([1, -self.state[1]])

    def step(self, action):
        observation, info = self._observe([0, 1])
        return observation, 1.0, False, self.state[1] == self.length, info | {"physics": self.physics.copy()}


def make_counter_vec_env():
    return DummyVecEnv([CounterEnv, lambda: CounterEnv(3)])


@pytest.mark.parametrize("make", [CounterEnv, make_counter_vec_env, lambda: VecMonitor(make_counter_vec_env())])
def test_physics_has_a_row_per_observation_and_survives_saving(make, tmp_path):
    env = make()
    recorded = record_steps(env, make_random_actor(env, 0), 19, 0, tmp_path / "data")
    for dataset in (recorded, load_dataset(tmp_path / "data")):
        assert dataset.n_transitions == 19
        for episode in dataset:
            np.testing.assert_array_equal(episode.observations[:, 1], np.arange(len(episode) + 1))
            np.testing.assert_array_equal(episode.infos["physics"], 10 * episode.observations)


def test_on_step_receives_environments_in_order_with_final_observations():
    env, steps = make_counter_vec_env(), []
    record_steps(env, make_random_actor(env, 0), 9, 0, on_step=steps.append)
    assert [step.env_index for step in steps] == [0, 1, 0, 1, 0, 1, 0, 1, 0]
    assert [step.next_observation.tolist() for step in steps if step.truncated] == [[1, 3], [1, 4]]
    assert steps[7].observation.tolist() == [2, 0]


def record_random_steps(env, n_steps, path=None, on_step=None):
    return record_steps(env, make_random_actor(env, 0), n_steps, 0, path, on_step)


def step_episodes(recorder, *lengths):
    """For each of the ``lengths``, reset ``recorder`` and take that many random steps."""
    for length in lengths:
        recorder.reset()
        for _ in range(length):
            recorder.step(recorder.action_space.sample())
    return recorder


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def assert_is_start_of_pendulum_run(data):
    expected = record_random_steps(gym.make("Pendulum-v1", max_episode_steps=10), data.n_transitions)
    for name in ("observations", "actions", "rewards", "truncations", "episode_lengths"):
        np.testing.assert_array_equal(getattr(data, name), getattr(expected, name), strict=True)
    assert data.partial and data.metadata == expected.metadata and data.action_space == expected.action_space


def assert_retry_succeeds(path):
    before = load_dataset(path)
    with pytest.warns(UserWarning, match="unfinished recording, which is now in .*interrupted-1"):
        record_random_steps(CounterEnv(), 10, path)
    after = load_dataset(path)
    assert after.episode_lengths.tolist() == [4, 4, 2] and not after.partial
    np.testing.assert_array_equal(load_dataset(path / "interrupted-1").observations, before.observations)
    assert list_names(path) == ["data", "interrupted-1"]


def test_merging_blocks_keeps_every_episode_once(tmp_path, monkeypatch):
    monkeypatch.setattr("sb3_rvs.data.recording.recorder._MERGED_BLOCK_COUNT", 3)
    with EpisodeRecorder(CounterEnv(2), tmp_path) as recorder:
        step_episodes(recorder, *[2] * 8)
        from_journal = load_dataset(tmp_path)
    for data in (from_journal, recorder.dataset(), load_dataset(tmp_path)):
        assert [episode.infos["physics"][0, 0] for episode in data] == list(range(10, 90, 10))
        assert data.observations[::3, 0].tolist() == list(range(1, 9))


def test_non_empty_directory_is_not_modified(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(FileExistsError, match="already exists"):
        record_random_steps(CounterEnv(), 10, tmp_path)
    assert list_names(tmp_path) == ["notes.txt"]


def test_saved_copy_of_interrupted_run_is_not_overwritten(tmp_path):
    replace(record_random_steps(CounterEnv(), 10), partial=True).save(tmp_path / "copy")
    with pytest.raises(FileExistsError, match="already exists"):
        record_random_steps(CounterEnv(), 10, tmp_path / "copy")


def test_complete_run_leaves_only_a_minari_dataset(tmp_path):
    assert not record_random_steps(CounterEnv(), 10, tmp_path).partial
    assert list_names(tmp_path) == ["data"] and not load_dataset(tmp_path).partial
    with pytest.raises(FileExistsError, match="already exists"):
        record_random_steps(CounterEnv(), 10, tmp_path)


def test_killed_run_keeps_finished_episodes(tmp_path, capsys):
    path = tmp_path / "run"
    script = (
        PENDULUM_SCRIPT + "n = iter(range(1, 99)); record_pendulum(99, lambda _: next(n) == 35 and input('waiting\\n'))"
    )
    with subprocess.Popen([sys.executable, "-c", script, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        child.kill()
    data = load_dataset(path)
    assert data.episode_lengths.tolist() == [10, 10, 10]
    assert_is_start_of_pendulum_run(data)
    assert main(["convert", str(path), str(tmp_path / "copy")]) == main(["inspect", str(tmp_path / "copy")]) == 0
    assert "did not run to the end" in capsys.readouterr().out
    assert_retry_succeeds(path)


@pytest.mark.skipif(not hasattr(signal, "SIGXFSZ"), reason="needs a limit on file sizes")
def test_full_disk_keeps_written_episodes(tmp_path):
    script = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
try:
    record_pendulum(1000)
except OSError as error:
    print(error.__notes__)
"""
    assert "Episodes already written still load" in run_python("-B", "-c", PENDULUM_SCRIPT + script, tmp_path)
    with pytest.warns(UserWarning, match="truncated or corrupted"):
        data = load_dataset(tmp_path)
    assert data.n_episodes >= 3
    assert_is_start_of_pendulum_run(data)
    with pytest.warns(UserWarning, match="truncated or corrupted"):
        assert_retry_succeeds(tmp_path)


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_interrupted_run_becomes_partial_minari_dataset(tmp_path, error):
    def interrupt(step):
        if step.next_observation.tolist() == [3, 1]:
            raise error

    with pytest.raises(error):
        record_random_steps(CounterEnv(), 99, tmp_path, interrupt)
    data = load_dataset(tmp_path)
    assert list_names(tmp_path) == ["data"] and data.episode_lengths.tolist() == [4, 4, 1]
    assert data.partial and data.prefix(4).partial and record_random_steps(CounterEnv(), 4).join(data).partial
    assert_retry_succeeds(tmp_path)


def test_immediate_failure_does_not_block_retry(tmp_path):
    with pytest.raises(ZeroDivisionError):
        record_steps(CounterEnv(), lambda *_: 1 / 0, 5, 0, tmp_path / "run")
    EpisodeRecorder(CounterEnv(), tmp_path / "run").close()
    assert not list_names(tmp_path)


def test_journal_is_kept_until_dataset_is_written(tmp_path, monkeypatch):
    recorder = step_episodes(EpisodeRecorder(ReachEnv(), tmp_path), 20, 3)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(MinariStorage, "update_metadata", lambda *_: 1 / 0)
        recorder.close()
    data = load_dataset(tmp_path)
    assert list_names(tmp_path) == ["episodes.journal"] and data.episode_partial.tolist() == [False, True]
    np.testing.assert_equal(data.observations, recorder.dataset().observations)
    recorder.close()
    assert list_names(tmp_path) == ["data"] and not load_dataset(tmp_path).partial


def test_truncated_journal_tail_is_skipped(minari_root):
    journal = minari_root / "mine/running-v0/episodes.journal"
    recorder = step_episodes(EpisodeRecorder(CounterEnv(), journal.parent), 4, 4)
    valid_content = journal.read_bytes()
    step_episodes(recorder, 4)
    last_record = journal.read_bytes()[len(valid_content) :]
    assert load_dataset("mine/running-v0").n_episodes == 3
    for tail in (
        last_record[:1],
        last_record[:12],
        last_record[:-1],
        bytes(len(last_record)),
        last_record[:-1] + b"x",
        b"\xff" * 99,
    ):
        journal.write_bytes(valid_content + tail)
        with pytest.warns(UserWarning, match=f"last {len(tail)} bytes"):
            assert load_dataset(journal).n_episodes == 2
    journal.write_bytes(b"")
    with pytest.raises(ValueError, match=r"episodes\.journal: it is truncated"):
        load_dataset(journal.parent)
    shutil.rmtree(journal.parent)


def test_journal_with_newer_format_version_raises(tmp_path, monkeypatch):
    monkeypatch.setattr("sb3_rvs.data.formats.journal.FORMAT_VERSION", 99)
    step_episodes(EpisodeRecorder(CounterEnv(), tmp_path), 4)
    with pytest.raises(ValueError, match="format version 99"):
        load_dataset(tmp_path)


def test_two_recordings_cannot_use_one_directory(tmp_path):
    first, second = (EpisodeRecorder(CounterEnv(length), tmp_path / "run") for length in (4, 3))
    step_episodes(first, 4)
    with pytest.raises(FileExistsError, match="already exists"):
        step_episodes(second, 3)
    shutil.rmtree(tmp_path / "run")
    step_episodes(second, 3)
    for operation in (first.close, lambda: step_episodes(first, 4)):
        with pytest.raises(FileExistsError, match="another recording"):
            operation()
    assert load_dataset(tmp_path / "run").episode_lengths.tolist() == [3, 3]


def test_out_of_bounds_episode_does_not_discard_earlier_episodes(tmp_path):
    env, observations = NoiseEnv(gym.spaces.Discrete(2), gym.spaces.Discrete(2)), iter([0] * 8 + [7] * 9)
    with pytest.raises(ValueError, match="outside the bounds"):
        record_random_steps(gym.wrappers.TransformObservation(env, lambda _: next(observations), None), 99, tmp_path)
    assert load_dataset(tmp_path).episode_lengths.tolist() == [5]


def test_recorder_matches_replay_buffer_of_sb3_agent(tmp_path):
    with EpisodeRecorder(gym.make("Pendulum-v1", max_episode_steps=10), tmp_path) as env:
        agent = TD3("MlpPolicy", env, buffer_size=99, policy_kwargs={"net_arch": [8]}, device="cpu").learn(25)
        assert env.dataset().episode_partial.tolist() == [False, False, True]
        assert load_dataset(tmp_path).n_episodes == 2
    data, expected = load_dataset(tmp_path), load_dataset(agent.replay_buffer)
    assert not data.partial and data.time_limit == 10
    for name in ("observations", "actions", "rewards"):
        np.testing.assert_allclose(getattr(data, name), getattr(expected, name), atol=1e-5)


def test_reset_marks_episode_partial_and_error_marks_dataset_partial(tmp_path):
    with pytest.raises(KeyboardInterrupt), EpisodeRecorder(CounterEnv(), tmp_path) as env:
        step_episodes(env, 2, 0, 4, 1)
        raise KeyboardInterrupt
    data = load_dataset(tmp_path)
    assert data.partial and data.episode_lengths.tolist() == [2, 4, 1]
    assert data.episode_partial.tolist() == [True, False, True] and data[0].truncations.tolist() == [False, True]
    assert data[0].infos["physics"].tolist() == [[10, 0], [10, 10], [10, 20]]


def test_recorder_raises_on_invalid_use():
    skill_env = SkillWrapper(gym.make("Pendulum-v1"), "diayn")
    with pytest.raises(ValueError, match="SkillWrapper goes outside"):
        EpisodeRecorder(gym.Wrapper(skill_env))
    with pytest.raises(ValueError, match="not a DummyVecEnv"):
        EpisodeRecorder(make_counter_vec_env())
    recorder = EpisodeRecorder(CounterEnv())
    with pytest.raises(ValueError, match="needs a reset"):
        step_episodes(recorder, 5)
    recorder.close()
    with pytest.raises(ValueError, match="is closed"):
        step_episodes(recorder, 1)
    assert recorder.dataset().n_transitions == 4
