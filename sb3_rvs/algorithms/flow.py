"""Flow matching on action chunks (Lipman et al., 2023; https://arxiv.org/abs/2210.02747)."""

from typing import ClassVar, Unpack

from sb3_rvs.algorithms.chunking import ChunkKwargs, ChunkLearner
from sb3_rvs.common.types import DatasetSource, EnvSource
from sb3_rvs.policies.flow import FlowPolicy
from sb3_rvs.training.algorithm import SearchSpace
from sb3_rvs.training.model import make_policy_aliases


class FlowMatching(ChunkLearner):
    """Generates an action chunk from Gaussian noise, by integrating a learned velocity field.

    :param n_flow_steps: The number of Euler steps per chunk, each of which is one pass through the network.
    :param n_candidates: With ``deterministic=True``, generate this many chunks from fixed noise, and execute the one
        that has the most others near it.
    :param kwargs: See :class:`ChunkLearner`.
    """

    saved_as = "FlowMatching"
    policy: FlowPolicy
    policy_aliases = make_policy_aliases(FlowPolicy)
    search_space: ClassVar[SearchSpace] = ChunkLearner.search_space | {"n_flow_steps": [4, 10, 20]}
    _policy_settings = (*ChunkLearner._policy_settings, "n_flow_steps", "n_candidates")
    _fixed_settings = (*ChunkLearner._fixed_settings, "n_candidates")
    _load_only_settings = (*ChunkLearner._load_only_settings, "n_flow_steps")

    def __init__(
        self,
        policy: str | type[FlowPolicy],
        env: EnvSource | None = None,
        dataset: DatasetSource = None,
        *,
        n_flow_steps: int = 10,
        n_candidates: int = 8,
        **kwargs: Unpack[ChunkKwargs],
    ) -> None:
        self.n_flow_steps, self.n_candidates = n_flow_steps, n_candidates
        super().__init__(policy, env, dataset, **kwargs)
