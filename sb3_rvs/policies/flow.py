"""The policy of flow matching: action chunking with a generative decoder."""

from typing import Unpack

from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule

from sb3_rvs.networks.flow_head import FlowHead
from sb3_rvs.policies.chunking import ChunkPolicy, ChunkPolicyKwargs


class FlowPolicy(ChunkPolicy):
    """Serves as ``"MlpPolicy"``, ``"CnnPolicy"`` and ``"MultiInputPolicy"`` of :class:`FlowMatching`.

    :param kwargs: See :class:`ChunkPolicy`. ``net_arch`` describes the denoising network, which reads the features.
        The other parameters are set by the algorithm.
    """

    _decoder_has_blocks = True

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        lr_schedule: Schedule,
        *,
        n_flow_steps: int = 10,
        n_candidates: int = 8,
        **kwargs: Unpack[ChunkPolicyKwargs],
    ) -> None:
        self._head_arguments = n_flow_steps, n_candidates
        super().__init__(observation_space, action_space, lr_schedule, **kwargs)

    def _make_decoder(self, feature_dim: int, chunk_size: int) -> FlowHead:
        n_flow_steps, n_candidates = self._head_arguments
        return FlowHead(feature_dim, chunk_size, n_flow_steps, n_candidates, *self._block_arguments)
