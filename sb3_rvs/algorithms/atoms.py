"""Atoms of behavior: winner-take-all action chunks, after the post "A super simple robotics baseline"."""

from typing import ClassVar, Literal, Unpack

import numpy as np

from sb3_rvs.algorithms.chunking import ChunkKwargs, ChunkLearner
from sb3_rvs.common.trees import Tree
from sb3_rvs.common.types import DatasetSource, EnvSource, State
from sb3_rvs.policies.atoms import AtomsPolicy
from sb3_rvs.training.algorithm import SearchSpace
from sb3_rvs.training.model import make_policy_aliases

_DECODER_SETTINGS = ("distance", "relaxation", "confidence_weight", "merge_copies", "blend_radius")


class AtomsOfBehavior(ChunkLearner):
    """Predicts several action chunks. The one nearest the demonstration gets the loss, and the most confident acts.

    :param n_atoms: The number of chunks per forward pass. With 1, this is behavior cloning with action chunks.
    :param distance: ``"l1"`` is the mean absolute error of a chunk, and ``"l2"`` the post's mean squared error.
    :param relaxation: The fraction of the loss that goes to the other atoms, so that none stops learning.
    :param confidence_weight: The weight of the confidences' cross-entropy.
    :param merge_copies: When acting, give the confidence of near-duplicate atoms to one of them.
    :param blend_radius: When acting, replace each atom by the confidence-weighted mean of those within this radius. Its
        unit is the mean distance between two atoms.
    :param kwargs: See :class:`ChunkLearner`.
    """

    saved_as = "AtomsOfBehavior"
    policy: AtomsPolicy
    policy_aliases = make_policy_aliases(AtomsPolicy)
    search_space: ClassVar[SearchSpace] = ChunkLearner.search_space | {
        "n_atoms": [2, 4, 8, 16],
        "distance": ["l1", "l2"],
    }
    _policy_settings = (*ChunkLearner._policy_settings, "n_atoms", *_DECODER_SETTINGS)
    _fixed_settings = (*ChunkLearner._fixed_settings, "n_atoms")
    _load_only_settings = (*ChunkLearner._load_only_settings, *_DECODER_SETTINGS)

    def __init__(
        self,
        policy: str | type[AtomsPolicy],
        env: EnvSource | None = None,
        dataset: DatasetSource = None,
        *,
        n_atoms: int = 8,
        distance: Literal["l1", "l2"] = "l1",
        relaxation: float = 0.05,
        confidence_weight: float = 0.1,
        merge_copies: bool = True,
        blend_radius: float = 0.0,
        **kwargs: Unpack[ChunkKwargs],
    ) -> None:
        self.n_atoms, self.distance, self.relaxation = n_atoms, distance, relaxation
        self.confidence_weight, self.merge_copies, self.blend_radius = confidence_weight, merge_copies, blend_radius
        super().__init__(policy, env, dataset, **kwargs)

    def predict_atoms(
        self, observation: Tree, state: State | None = None, episode_start: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return all chunks, with shape (atom, time, action), and their confidences. A batch adds a first axis.

        :param state: For the history, the one that you would pass to ``predict`` with this observation.
        """
        return self.policy.predict_atoms(self._match_columns(observation), state, episode_start)
