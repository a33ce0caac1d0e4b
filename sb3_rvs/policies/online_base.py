"""What the policies from ``to_sb3`` share: a frozen offline policy, to which they learn a residual.

SB3 pickles the classes of the ``online_*`` modules by path.
"""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel, BasePolicy
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_rvs.common.spaces import get_discrete_ranges
from sb3_rvs.common.trees import Tree
from sb3_rvs.networks.mlp import ActivationFactory
from sb3_rvs.networks.normalizer import Normalizer, get_bounds_tensor
from sb3_rvs.policies.encoding import EncoderPolicy
from sb3_rvs.policies.maskable import MaskablePolicy
from sb3_rvs.policies.online_trust_region import TrustRegion

# The submodules with weights that EncoderPolicy.encode_observations reads.
_ENCODER_MODULES = ("encoder", "features_extractor")
# The exploration noise on one action in [-1, 1], and its lower limit per dimension when there are several.
SINGLE_ACTION_STD, MIN_INITIAL_STD = 0.2, 0.05


def compute_initial_std(action_space: spaces.Space) -> float:
    """Return the standard deviation of the exploration noise on Box actions that are scaled to [-1, 1]."""
    return max(SINGLE_ACTION_STD / spaces.flatdim(action_space), MIN_INITIAL_STD)


class OfflineReference(nn.Module):
    """The frozen offline policy, and the state that all networks of an online policy share.

    :param action_space: The environment's, which may be wider than one that ``source`` inferred from a log.
    :param hold: See :class:`TrustRegion`.
    """

    action_bounds: th.Tensor

    def __init__(self, source: EncoderPolicy, action_space: spaces.Space, hold: int) -> None:
        super().__init__()
        self.source, self.action_space = source.requires_grad_(False).eval(), action_space
        self.trust_region = TrustRegion(hold)
        self.value_scale = Normalizer(1)
        if isinstance(action_space, spaces.Box):
            #: Maps Box actions to [-1, 1].
            self.action_scale = Normalizer(spaces.flatdim(action_space))
            self.action_scale.fit([get_bounds_tensor(action_space)])
            self.register_buffer("action_bounds", get_bounds_tensor(source.action_space).double())

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, without dropout."""
        return self

    @th.no_grad()
    def compute_actions(self, observations: Tree, action_masks: np.ndarray | th.Tensor | None = None) -> th.Tensor:
        """Return the offline policy's deterministic actions as flat rows, scaled to [-1, 1] for a Box."""
        observations = _restore_shapes(observations, self.source.observation_space)
        if action_masks is None and not self.source.uses_action_masks:
            actions = self.source._predict(observations, deterministic=True)
        else:
            assert isinstance(self.source, MaskablePolicy)
            masks = None if action_masks is None else self._convert_masks(action_masks)
            actions = self.source.select_reference_actions(observations, masks)
        actions = actions.reshape(len(actions), -1)
        if not isinstance(self.action_space, spaces.Box):
            return actions.round().long()
        actions = actions if np.dtype(self.source.action_space.dtype).kind == "f" else actions.round()
        return self.action_scale(actions.clamp(*self.action_bounds)).clamp(-1, 1)

    def _convert_masks(self, action_masks: np.ndarray | th.Tensor) -> th.Tensor:
        """Select the flags of the offline policy's action space from masks for the environment's."""
        counts = get_discrete_ranges(self.action_space)[1]
        starts, own_counts = get_discrete_ranges(self.source.action_space)
        first_columns = counts.cumsum() - counts + starts
        columns = [
            column for first, n in zip(first_columns, own_counts, strict=True) for column in range(first, first + n)
        ]
        return th.as_tensor(action_masks, device=self.source.device).bool().reshape(-1, int(counts.sum()))[:, columns]

    def set_value_scale(self, mean: float, std: float) -> None:
        """Make an output ``x`` of a value network stand for the return ``mean + std * x``."""
        self.value_scale.fit([th.tensor([mean - std, mean + std], dtype=th.float64)])

    def unnormalize_values(self, outputs: th.Tensor) -> th.Tensor:
        """Convert the outputs of a value network to the units of the environment's returns."""
        return self.value_scale.unnormalize(outputs).float()


def _restore_shapes(observations: Tree, space: spaces.Space) -> Tree:
    """Remove the axis that SB3's buffers add to Discrete observations."""
    if isinstance(space, spaces.Dict):
        return {key: _restore_shapes(observations[key], part) for key, part in space.items()}
    return observations.reshape(-1) if isinstance(space, spaces.Discrete) else observations


class ResidualModel(BaseModel):
    """A network that reads the offline policy's features. It trains its own copy of any CNN or features extractor."""

    reference: OfflineReference
    _encoding_policy: EncoderPolicy

    def __init__(self, reference: OfflineReference) -> None:
        source = reference.source
        super().__init__(source.observation_space, reference.action_space, normalize_images=False)
        vars(self)["reference"] = reference  # not a submodule, so that no optimizer or Polyak update changes it
        encoders = {name: module for name, module in source.named_children() if name in _ENCODER_MODULES}
        trainable = {name: module for name, module in encoders.items() if list(module.parameters())}
        self.feature_dim, self.encoders = (
            source.n_features,
            nn.ModuleDict(copy.deepcopy(trainable)).requires_grad_(True),
        )
        # A shallow copy shares all other modules with the offline policy.
        vars(self)["_encoding_policy"] = policy = copy.copy(source)
        policy._modules = source._modules | dict(self.encoders.items())

    def train(self, mode: bool = True) -> Self:
        """Keep the encoders in evaluation mode, so that learning and acting see the same features."""
        self.training = mode
        return self

    def encode_observations(self, observations: Tree) -> th.Tensor:
        """Return the features of raw observations, with shape (B, feature_dim)."""
        return self._encoding_policy.encode_observations(_restore_shapes(observations, self.observation_space))


def make_residual_network(
    input_dim: int, widths: Sequence[int], output_dim: int, activation_fn: ActivationFactory, layer_norm: bool = False
) -> nn.Sequential:
    """Return an MLP whose outputs are 0 before training. LayerNorm bounds a value network's extrapolation."""
    network = nn.Sequential()
    for width in widths:
        normalization = [nn.LayerNorm(width, elementwise_affine=False)] if layer_norm else []
        network.extend([nn.Linear(input_dim, width), *normalization, activation_fn()])
        input_dim = width
    output = nn.Linear(input_dim, output_dim)
    nn.init.zeros_(output.weight)
    nn.init.zeros_(output.bias)
    return network.append(output)


class ResidualPolicy:
    """A mixin that precedes an SB3 policy class among the bases; see :func:`make_policy_class`.

    :param source_class: The offline policy's class.
    :param source_arguments: Its constructor arguments.
    :param keeps_critics: Whether the critics have the layers of the offline policy's.
    :param hold: See :class:`TrustRegion`.
    """

    def __init__(
        self,
        *args: object,
        source_class: type[EncoderPolicy],
        source_arguments: dict,
        keeps_critics: bool,
        hold: int,
        **kwargs: object,
    ) -> None:
        self.source_class, self.source_arguments = source_class, source_arguments
        self.keeps_critics, self.hold = keeps_critics, hold
        super().__init__(*args, **kwargs)

    def _build(self: Any, lr_schedule: Schedule) -> None:
        self.reference = OfflineReference(self.source_class(**self.source_arguments), self.action_space, self.hold)
        self._build_networks(lr_schedule)

    def _build_networks(self, lr_schedule: Schedule) -> None:
        super()._build(lr_schedule)  # type: ignore[misc]

    def _get_constructor_parameters(self) -> dict[str, object]:
        own = {name: getattr(self, name) for name in ("source_class", "source_arguments", "keeps_critics", "hold")}
        return super()._get_constructor_parameters() | own  # type: ignore[misc]

    def copy_weights_from(self: Any, source: EncoderPolicy) -> None:
        """Copy the weights of ``source`` to the frozen policy, and to each network that starts from them."""
        self.reference.source.load_state_dict(source.state_dict())
        for module in self.modules():
            if isinstance(module, ResidualModel):
                for name, encoder in module.encoders.items():
                    encoder.load_state_dict(source.get_submodule(name).state_dict())


def make_policy_class(mixin: type[ResidualPolicy], base: type[BasePolicy]) -> type[BasePolicy]:
    """Return a subclass of SB3's policy class ``base`` with the networks of ``mixin``."""
    return type(f"Offline{base.__name__}", (mixin, base), {})
