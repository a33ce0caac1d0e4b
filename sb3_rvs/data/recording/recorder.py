"""Recording of an environment's steps as a dataset."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from itertools import islice
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from sb3_rvs.common.action_masks import get_flag_count, get_flag_indices
from sb3_rvs.common.spaces import check_spaces, fit_to_space
from sb3_rvs.common.trees import iter_leaves, stack
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.formats.journal import Journal
from sb3_rvs.data.recording.rollouts import Actor, Step, iter_steps
from sb3_rvs.data.storage.memory import CHUNK_BYTES
from sb3_rvs.data.validation import add_error_context
from sb3_rvs.envs.lookup import get_time_limit

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv

# Validating a short episode is slower than collecting it, so without a path this many steps are validated at once.
BLOCK_STEPS = 4096
# A block's Python objects are larger than a short episode's arrays, so this many small blocks are merged into one.
_MERGED_BLOCK_COUNT = 64
# An episode is stored as one flat list of its steps' fields, because the garbage collector would traverse each Step.
_FIELD_COUNT = len(Step._fields)


def serialize_env_spec(env: gym.Env | VecEnv) -> str | None:
    """Return the JSON spec from which Minari can recreate ``env``, or None if it has no serializable spec."""
    if isinstance(env, gym.Env):
        spec = env.spec
    else:  # A spec does not include the wrappers of a VecEnv.
        spec = env.get_attr("spec", [0])[0] if env.unwrapped is env and env.has_attr("spec") else None
    with suppress(TypeError, ValueError):  # A spec that contains functions is not serializable.
        return None if spec is None else spec.to_json()
    return None


class Recording:
    """A collector that groups steps into episodes.

    :param env: An environment or a ``VecEnv``. Its spaces and spec are read immediately, so it may be closed later.
    :param path: A directory to which each episode is written when it ends. See :class:`Journal`.
    :param block_steps: Finished episodes are validated in blocks of this many steps. An invalid block is discarded.
    """

    def __init__(self, env: gym.Env | VecEnv, path: str | os.PathLike | None = None, block_steps: int = 1) -> None:
        self._metadata: dict[str, Any] = {"time_limit": int(limit)} if (limit := get_time_limit(env)) else {}
        if spec := serialize_env_spec(env):
            self._metadata["env_spec"] = spec
        check_spaces(env)
        self._spaces = env.observation_space, env.action_space
        self._journal = None if path is None else Journal(path, env, self._metadata)
        self._running: dict[int, list[Any]] = defaultdict(list)
        self._pending: list[list[Any]] = []
        self._pending_step_count = 0
        self._blocks: list[OfflineDataset] = []
        self._merged_count = 0  # The number of blocks that are no longer candidates for merging.
        self._partial = self.finished = False
        # Large observations get smaller blocks, because building a block copies them.
        observation_size = sum(math.prod(part.shape or ()) for _, part in iter_leaves(env.observation_space))
        self._max_block_steps = CHUNK_BYTES // max(observation_size, 1)
        self._block_steps = min(block_steps, self._max_block_steps)

    def add(self, steps: Iterable[Step], on_step: Callable[[Step], object] | None = None) -> None:
        """Add ``steps``, which may come from several environments, and call ``on_step`` after each."""
        running = self._running
        for step in steps:
            running[step.env_index].extend(step)
            if step.terminated or step.truncated:
                self._end_episode(step.env_index)
            if on_step is not None:
                on_step(step)

    def end_episodes(self) -> None:
        """End the running episodes, and mark them as partial."""
        for index in list(self._running):
            self._end_episode(index)

    def _end_episode(self, index: int) -> None:
        self._pending.append(self._running.pop(index))
        self._pending_step_count += len(self._pending[-1]) // _FIELD_COUNT
        if self._pending_step_count >= self._block_steps:
            self._flush_pending()

    def _flush_pending(self) -> None:
        self._pending_step_count = 0
        try:
            blocks = [_make_block(self._pending, *self._spaces)] if self._pending else []
        except ValueError:
            self._pending, self._partial = [], True
            raise
        self._pending = []  # Clearing this earlier could lose the episodes on KeyboardInterrupt.
        if self._journal is not None:
            self._journal.enqueue(blocks)
        self._blocks += blocks
        if self._journal is not None:
            self._journal.flush()
        self._merge_small_blocks()

    def _merge_small_blocks(self) -> None:
        if len(recent := self._blocks[self._merged_count :]) >= _MERGED_BLOCK_COUNT:
            if sum(block.n_transitions for block in recent) <= self._max_block_steps:
                self._blocks[self._merged_count :] = [OfflineDataset.from_parts(recent)]
            self._merged_count = len(self._blocks)

    def dataset(self) -> OfflineDataset:
        """Return a dataset of all steps so far."""
        episodes = [*self._pending, *self._running.values()]
        blocks = [*self._blocks, _make_block(episodes, *self._spaces)] if episodes else self._blocks
        return OfflineDataset.from_parts(blocks, metadata=dict(self._metadata), partial=self._partial)

    def finish(self, error: BaseException | None = None) -> None:
        """End the running episodes, and convert the journal to a Minari dataset.

        :param error: The exception that interrupted the recording. The valid episodes are then saved as a partial
            dataset, and a failure to save them is added to ``error`` as a note.
        """
        if self.finished:
            return
        if error is None:
            try:
                self.end_episodes()
            except BaseException as failure:
                self.finish(failure)
                raise
            self._save()
            return
        self._partial = True
        try:
            for index in list(self._running):
                with suppress(OSError, ValueError):  # Skip an invalid episode. A write error recurs in _save.
                    self._end_episode(index)
            self._save()
        except Exception as failure:
            error.add_note(f"The dataset could not be completed ({failure}). Episodes already written still load.")

    def _save(self) -> None:
        if self._journal is not None:
            with closing(self._journal):
                self._flush_pending()
                if self._blocks:
                    self._journal.finish(self.dataset())
        self.finished = True


def record_steps(
    env: gym.Env | VecEnv,
    actor: Actor,
    n_steps: int,
    seed: int | None,
    path: str | os.PathLike | None = None,
    on_step: Callable[[Step], object] | None = None,
) -> OfflineDataset:
    """Record exactly ``n_steps`` steps of an environment or a ``VecEnv``.

    :param path: A new directory to which the dataset is written incrementally. If recording fails, is interrupted or
        is killed, the directory contains the episodes so far as a partial dataset.
    :param on_step: A callback for each recorded step. For a ``VecEnv``, it is called once per environment, in order.
    """
    recording = Recording(env, path, BLOCK_STEPS if path is None else 1)
    try:
        recording.add(islice(iter_steps(env, actor, seed), n_steps), on_step)
    except BaseException as error:
        recording.finish(error)
        raise
    recording.finish()
    return recording.dataset()


def _get_field(fields: list[Any], name: str) -> list[Any]:
    return fields[Step._fields.index(name) :: _FIELD_COUNT]


def _stack_masks(fields: list[Any], action_space: gym.Space) -> np.ndarray:
    """Return an episode's masks. An action that was executed is allowed, even if the actor ignored its mask."""
    actions = np.array(_get_field(fields, "action"))
    masks = np.reshape(_get_field(fields, "action_masks"), (len(actions), -1))
    with add_error_context("the latest steps"):
        indices = get_flag_indices(fit_to_space(actions, action_space, "actions"), action_space)
    np.put_along_axis(masks, indices, True, axis=1)
    return masks


def _make_block(episodes: list[list[Any]], observation_space: gym.Space, action_space: gym.Space) -> OfflineDataset:
    """Return a validated dataset of ``episodes``, so that an invalid episode never reaches the journal."""
    observations, actions, rewards, ends, extras = [], [], [], [], []
    for fields in episodes:
        final = Step._make(fields[-_FIELD_COUNT:])
        observations += [*_get_field(fields, "observation"), final.next_observation]
        actions += _get_field(fields, "action")
        rewards += _get_field(fields, "reward")
        ends.append((final.terminated, final.truncated))
        states = [*_get_field(fields, "physics")[:1], *_get_field(fields, "next_physics")]
        has_physics = final.physics is not None and all(x is not None and x.shape == states[0].shape for x in states)
        infos = {"physics": np.array(states)} if has_physics else {}
        if final.action_masks is not None and final.action_masks.size == get_flag_count(action_space):
            infos["action_masks"] = _stack_masks(fields, action_space)
        extras.append({"infos": infos or None})
    lengths = np.array(list(map(len, episodes))) // _FIELD_COUNT
    last_rows = np.cumsum(lengths) - 1
    terminated, truncated = np.zeros(len(actions), bool), np.zeros(len(actions), bool)
    terminated[last_rows], truncated[last_rows] = np.array(ends).T
    partial = ~(terminated | truncated)[last_rows]
    truncated[last_rows] |= partial
    with add_error_context("the latest steps"):
        return OfflineDataset(
            observations=stack(observations),
            actions=np.array(actions),
            rewards=np.array(rewards),
            terminations=terminated,
            truncations=truncated,
            episode_lengths=lengths,
            observation_space=observation_space,
            action_space=action_space,
            final_observation_missing=np.zeros_like(partial),
            episode_partial=partial,
            episode_extras=extras,
        )
