"""The first stage of every built-in policy: encoding observations of any space as one feature vector."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor

from sb3_rvs.buffers.base import OfflineBuffer
from sb3_rvs.buffers.batches import EncoderInputs
from sb3_rvs.common.checks import check_range
from sb3_rvs.common.trees import Tree, iter_leaves, tree_map
from sb3_rvs.common.types import Kwargs
from sb3_rvs.networks.backbones import BUILT_IN_ENCODERS, TimmBackbone
from sb3_rvs.networks.encoder import Encoder, concatenate_features
from sb3_rvs.networks.keypoints import ImageSettings
from sb3_rvs.networks.numpy_inference import has_global_hooks
from sb3_rvs.policies.base import OfflinePolicy
from sb3_rvs.policies.raw_frames import CameraSizes, resize_raw_frames

PRETRAINED_LEARNING_RATE_SCALE = 0.1


class EncoderKwargs(TypedDict, total=False):
    """The keyword arguments of :class:`EncoderPolicy`."""

    normalize: bool
    n_frequencies: int
    image_shapes: Sequence[Sequence[int]]
    camera_sizes: CameraSizes | None
    image_encoder: str
    crop_fraction: float
    pretrained: bool
    freeze_backbone: bool
    features_extractor_class: type[BaseFeaturesExtractor] | None
    features_extractor_kwargs: Kwargs | None
    normalize_images: bool
    optimizer_class: type[th.optim.Optimizer]
    optimizer_kwargs: Kwargs | None
    learning_rate_scales: Mapping[str, float] | None


class EncoderPolicy(OfflinePolicy):
    """Encodes observations with the built-in :class:`Encoder`, or with the user's features extractor.

    :param normalize: Whether to standardize continuous inputs, and cloned actions, with the dataset's statistics.
    :param n_frequencies: The number of Fourier features per input. They resolve small goals and thin walls sooner.
    :param image_shapes: Set by the algorithm. Shapes of float, grayscale or stacked frames that also get a CNN.
    :param camera_sizes: Set by the algorithm. ``predict`` resizes frames of these sizes, as the dataset did.
    :param image_encoder: ``"spatial_softmax"``, which the algorithms choose by default, the name of a timm model to put
        before that softmax, or ``"nature"`` for SB3's ``NatureCNN``.
    :param crop_fraction: The size of the crop, which is random in training and else central. ``"nature"`` has none.
    :param pretrained: Whether a timm model starts from its published weights, which are downloaded once.
    :param freeze_backbone: Whether those weights stay fixed. Otherwise they learn at a tenth of the learning rate,
        unless ``learning_rate_scales`` names the encoder.
    :param features_extractor_class: Encodes the observation in place of the built-in encoder, as in SB3.
    :param features_extractor_kwargs: Its arguments or, without it, the image encoder's ``features_dim``.
    :param normalize_images: As in SB3: False if images are floats that are already scaled.
    :param optimizer_class: It is fused if it has that option.
    :param optimizer_kwargs: Its arguments.
    :param learning_rate_scales: Multipliers of the learning rate by submodule name, such as ``{"encoder": 0.1}``.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        normalize: bool = True,
        n_frequencies: int = 0,
        image_shapes: Sequence[Sequence[int]] = (),
        camera_sizes: CameraSizes | None = None,
        image_encoder: str = "nature",
        crop_fraction: float = 0.96,
        pretrained: bool = True,
        freeze_backbone: bool = False,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: Kwargs | None = None,
        normalize_images: bool = True,
        optimizer_class: type[th.optim.Optimizer] = th.optim.Adam,
        optimizer_kwargs: Kwargs | None = None,
        learning_rate_scales: Mapping[str, float] | None = None,
    ) -> None:
        super().__init__(
            observation_space,
            action_space,
            features_extractor_class or FlattenExtractor,
            dict(features_extractor_kwargs or {}),
            normalize_images=normalize_images,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
        )
        self.normalize, self.learning_rate_scales = normalize, dict(learning_rate_scales or {})
        self.has_extractor, self.camera_sizes = features_extractor_class is not None, dict(camera_sizes or {})
        self.normalizes_inputs = normalize and not self.has_extractor
        inputs, cnn_kwargs, self.n_features = self._get_input_spaces(), self.features_extractor_kwargs, 0
        if self.has_extractor:
            self.features_extractor = self.make_features_extractor()
            self.n_features, cnn_kwargs = self.features_extractor.features_dim, {}
            del inputs["observation"]
        space = spaces.Dict(inputs)
        settings = ImageSettings(image_encoder, crop_fraction, pretrained, freeze_backbone)
        self.encoder = Encoder(space, normalize, normalize_images, cnn_kwargs, n_frequencies, image_shapes, settings)
        self.n_features += self.encoder.features_dim
        if image_encoder not in BUILT_IN_ENCODERS and not self.encoder.cnns:
            raise ValueError(
                f"image_encoder={image_encoder!r} has no image to read. Use 'CnnPolicy' or 'MultiInputPolicy' on "
                "observations with images, and no features_extractor_class."
            )
        if not any(name.startswith("encoder") for name in self.learning_rate_scales):
            backbones = (name for name, x in self.named_modules() if isinstance(x, TimmBackbone) and x.pretrained)
            self.learning_rate_scales |= dict.fromkeys(backbones, PRETRAINED_LEARNING_RATE_SCALE)

    @property
    def device(self) -> th.device:
        return self.encoder.normalizer.mean.device  # SB3's search through the parameters takes a tenth of predict

    def _get_input_spaces(self) -> dict[str, spaces.Space]:
        """Return the spaces that the built-in encoder reads."""
        return {"observation": self.observation_space}

    def _make_optimizer(self, groups: Iterable[Kwargs], learning_rate: float) -> th.optim.Optimizer:
        """Return an optimizer for parameter ``groups``, which are split further by ``learning_rate_scales``."""
        scales: dict[th.Tensor, float] = {}
        for name, scale in sorted(self.learning_rate_scales.items()):  # a nested module comes later, and overrides
            if not (parameters := [p for path, p in self.named_parameters() if f"{path}.".startswith(f"{name}.")]):
                names = sorted({path.partition(".")[0] for path, p in self.named_parameters() if p.requires_grad})
                raise ValueError(f"learning_rate_scales names '{name}', which has no parameters. Choose from {names}.")
            scales |= dict.fromkeys(parameters, check_range(scale, f"learning_rate_scales['{name}']", 0, th.inf))
        split_groups = [
            group | {"params": [p for p in group["params"] if scales.get(p, 1.0) == scale], "lr_scale": scale}
            for group in groups
            for scale in dict.fromkeys(scales.get(parameter, 1.0) for parameter in group["params"]) or [1.0]
        ]
        return make_optimizer(split_groups, learning_rate, self.optimizer_class, **self.optimizer_kwargs)

    def _check_observation(self, observation: Tree) -> tuple[Tree, bool]:
        if self.camera_sizes:
            observation = resize_raw_frames(observation, self.observation_space, self.camera_sizes)
        return super()._check_observation(observation)

    def _fit_encoder(self, observations: Tree, outcomes: Tree = None) -> None:
        self.encoder.fit(_name_inputs(observations, outcomes))

    def fit_constant_inputs(self, buffer: OfflineBuffer) -> None:
        """Stop ignoring the constant inputs that a new ``buffer`` varies. Actions on earlier data do not change."""
        buffer = getattr(buffer, "labels", None) or buffer
        self.encoder.fit_constant_columns(_name_inputs(buffer.observations, getattr(buffer, "outcomes", None)))

    def _prepare_inputs(self, observations: Tree, outcomes: Tree = None) -> EncoderInputs:
        inputs = self.encoder.prepare(_name_inputs(observations, outcomes))
        return inputs | dict(iter_leaves(observations, "raw")) if self.has_extractor else inputs

    def encode_inputs(self, inputs: EncoderInputs) -> th.Tensor:
        """Return the features of prepared inputs, with shape (B, n_features)."""
        parts = self.encoder.encode(inputs)
        if self.has_extractor:
            raw = inputs.get("raw", {name[4:]: part for name, part in inputs.items() if name.startswith("raw/")})
            raw = tree_map(th.Tensor.contiguous, raw)  # frames may be stored channels-last, on which view() fails
            parts.append(self.extract_features(raw, self.features_extractor))
        return concatenate_features(parts)

    def encode_observations(self, observations: Tree) -> th.Tensor:
        """Return the features of raw observations, under the current command."""
        return self.encode_inputs(self._prepare_inputs(observations, self._get_condition(observations)))

    def _encode_numpy(self, batch: Tree, outcome: np.ndarray | None = None) -> np.ndarray | None:
        """Return :meth:`encode_observations` of a batch of one in NumPy, or None if it needs torch."""
        encoder, rows = self.encoder, next(iter(batch.values())) if isinstance(batch, dict) else batch
        is_builtin = type(self).__module__.startswith("sb3_rvs.") and type(encoder) is Encoder
        if len(rows) != 1 or self.has_extractor or not is_builtin or "forward" in vars(self) or has_global_hooks():
            return None
        return encoder.encode_numpy(_name_inputs(batch, outcome)) if encoder.normalizer.mean.is_cpu else None

    def _get_condition(self, observations: Tree) -> Tree:
        """Return the outcome that the policy is conditioned on when it acts, or None."""

    def _predict(self, observation: Tree, deterministic: bool = False) -> th.Tensor:
        return self.forward(observation, deterministic)


def _name_inputs(observations: Tree, outcomes: Tree) -> dict[str, Tree]:
    """Return each array under the name that :class:`Encoder` knows it by."""
    if isinstance(observations, dict) or isinstance(outcomes, dict):
        return dict(iter_leaves({"observation": observations, "outcome": outcomes}))
    return {"/observation": observations, "/outcome": outcomes}


def make_optimizer(
    parameters: Iterable, learning_rate: float, cls: type[th.optim.Optimizer] = th.optim.Adam, /, **settings: Any
) -> th.optim.Optimizer:
    """Return an optimizer that is fused if ``cls`` has that option."""
    defaults: Kwargs = {"lr": learning_rate} | ({"fused": True} if "fused" in inspect.signature(cls).parameters else {})
    return cls(parameters, **defaults | settings)
