"""``to_sb3``: the entry point of online fine-tuning."""

import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_rvs.buffers.tensors import get_widest_float
from sb3_rvs.common.types import DatasetSource, EnvSource
from sb3_rvs.envs.lookup import get_registered_id
from sb3_rvs.training.fine_tuning import make_online_model
from sb3_rvs.training.raw_input_model import RawInputModel


class TransferableModel(RawInputModel):
    """A model whose policy can continue to learn online, in one of SB3's algorithms."""

    def to_sb3[Online: BaseAlgorithm](
        self,
        algorithm: type[Online],
        env: EnvSource,
        dataset: DatasetSource = True,
        keep_critics: bool = True,
        warm_up: int | None = None,
        hold: int | None = None,
        **kwargs: object,
    ) -> Online:
        """Return a model of ``algorithm`` with this model's deterministic actions, for online fine-tuning in ``env``.

        :param algorithm: SB3's PPO, A2C, DQN, SAC or TD3, sb3-contrib's MaskablePPO, QRDQN or TQC, or a subclass.
        :param dataset: The data for the replay buffer and the warm-up. True means this model's, if it has rewards that
            were not relabeled by a function or for another task. False or None means none.
        :param keep_critics: Copy the critics to SAC, TD3 or TQC, unless they are known to estimate other rewards than
            those of ``env``.
        :param warm_up: The number of updates of the value networks on that data, with a frozen policy. By default 500
            to 1,500 for new networks, else 0.
        :param hold: For off-policy algorithms, the least number of updates until the constraint toward the offline
            policy has vanished. Online returns below the offline policy's tighten it again. 0 disables it.
        :param kwargs: Arguments of ``algorithm``.
        """
        self._check_divergence()
        vectorized, data = self._check_env(env), None
        env_id = get_registered_id(vectorized)
        if dataset is True:
            own = self.dataset
            is_usable = own is not None and own.has_rewards and own.metadata.get("relabeled", env_id) == env_id
            dataset = own if is_usable else None
        if dataset is not None and dataset is not False:
            data = self._read_dataset(dataset, vectorized.action_space, env_id)
            data = data.with_spaces(vectorized.observation_space, vectorized.action_space)
        scale = self._get_critic_scale(vectorized.action_space, env_id) if keep_critics else None
        settings = {name: value for name, value in vars(self).items() if name in ("gamma", "seed", "device")}
        if get_widest_float(self.device) != th.float64:  # SB3 could not move the normalizers to this device
            settings["device"] = "cpu"
        return make_online_model(algorithm, vectorized, self.policy, scale, data, warm_up, hold, settings | kwargs)

    def _get_critic_scale(self, action_space: spaces.Space, env_id: str | None) -> float | None:
        """Return the ratio of the critics' values to returns, or None if no critics fit the environment."""
