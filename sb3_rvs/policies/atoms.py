"""The policy of atoms of behavior: action chunking with a winner-take-all decoder."""

from typing import Literal, Unpack

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule

from sb3_rvs.common.trees import Tree
from sb3_rvs.common.types import State
from sb3_rvs.networks.atoms_head import AtomsHead
from sb3_rvs.policies.chunking import ChunkPolicy, ChunkPolicyKwargs


class AtomsPolicy(ChunkPolicy):
    """Serves as ``"MlpPolicy"``, ``"CnnPolicy"`` and ``"MultiInputPolicy"`` of :class:`AtomsOfBehavior`.

    :param kwargs: See :class:`ChunkPolicy`. The other parameters are set by the algorithm.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        lr_schedule: Schedule,
        *,
        n_atoms: int = 8,
        distance: Literal["l1", "l2"] = "l1",
        relaxation: float = 0.05,
        confidence_weight: float = 0.1,
        merge_copies: bool = True,
        blend_radius: float = 0.0,
        **kwargs: Unpack[ChunkPolicyKwargs],
    ) -> None:
        self._head_arguments = n_atoms, distance, relaxation, confidence_weight, merge_copies, blend_radius
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)

    def _make_decoder(self, feature_dim: int, chunk_size: int) -> AtomsHead:
        return AtomsHead(feature_dim, chunk_size, *self._head_arguments)

    @th.inference_mode()
    def predict_atoms(
        self, observation: Tree, state: State | None = None, episode_start: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """See :meth:`AtomsOfBehavior.predict_atoms`."""
        batch, is_batch = self._check_observation(observation)
        frames, _ = self._get_frames(batch, state, episode_start)
        atoms, confidences = self.compute_candidates(self._to_tensors(frames))
        rows = slice(None) if is_batch else 0
        return self._convert_actions(atoms)[rows], confidences.numpy(force=True)[rows]
