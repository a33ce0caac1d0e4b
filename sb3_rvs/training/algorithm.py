"""The base class of every offline learner: its settings, and its path from a dataset to buffers."""

import copy
import math
from typing import Any, ClassVar, Literal, TypedDict

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule

from sb3_rvs.buffers.base import OfflineBuffer
from sb3_rvs.buffers.batches import Batch
from sb3_rvs.checkpoints.serialization import check_not_missing
from sb3_rvs.common.checks import check_bool_or_auto, check_count, check_range
from sb3_rvs.common.signatures import accepts_argument, check_boolean_arguments, get_default_arguments
from sb3_rvs.common.spaces import get_bounds
from sb3_rvs.common.types import DatasetSource, EnvSource, Kwargs, Names
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.storage.frames import CAMERA_SIZES_KEY
from sb3_rvs.networks.images import find_image_shapes
from sb3_rvs.policies.encoding import EncoderPolicy
from sb3_rvs.training.callbacks import SpacesOnlyEnv
from sb3_rvs.training.engine import EngineSettings
from sb3_rvs.training.loop import TrainingLoop

type Buffers = tuple[OfflineBuffer, OfflineBuffer | None]
#: What the zoo's ``--optimize`` searches: a list of choices, or the ends of a range on a log scale.
type SearchSpace = dict[str, list | tuple[float, float]]


class OfflineKwargs(TypedDict, total=False):
    """The keyword arguments of :class:`OfflineAlgorithm`."""

    learning_rate: float | Schedule | None
    batch_size: int
    history: int
    validation_fraction: float
    max_grad_norm: float | None
    replay_buffer_class: type[OfflineBuffer] | None
    replay_buffer_kwargs: Kwargs | None
    mixed_precision: bool | Literal["auto"]
    cuda_graph: bool | Literal["auto"]
    policy_kwargs: Kwargs | None
    tensorboard_log: str | None
    verbose: int
    seed: int | None
    device: th.device | str
    _init_setup_model: bool


class OfflineAlgorithm[B: Batch](TrainingLoop[B]):
    """Learns from a dataset. One timestep is one gradient step, which steps no environment.

    Assigning a setting, before or during ``learn``, takes effect at the next update or raises ``ValueError``.

    :param policy: ``"MlpPolicy"``, ``"CnnPolicy"``, ``"MultiInputPolicy"`` or a policy class.
    :param env: An id, an environment, a ``VecEnv`` or None. It provides the spaces and the time limit.
    :param dataset: Anything that :func:`sb3_rvs.load_dataset` reads.
    :param learning_rate: A constant, or a function of the progress remaining. By default it decays linearly
        to 0, from 3e-3 or, with images, a features extractor or a value-based learner, from 1e-3. Chunk learners start
        from 2e-3, or from 3e-3 with the built-in image encoder. The default restarts in each
        ``learn`` call that extends the run.
    :param batch_size: The number of samples per gradient step.
    :param history: The number of observations per decision, including the current one. Above 1, pass the ``state``
        that ``predict`` returns to its next call.
    :param validation_fraction: The fraction of episodes to hold out for ``train/validation_loss``.
    :param max_grad_norm: Clip the norm of each optimizer's gradients to this value. None disables clipping.
    :param replay_buffer_class: The buffer that samples the dataset.
    :param replay_buffer_kwargs: Its arguments.
    :param mixed_precision: Whether hidden layers run under bfloat16 autocast; ``"auto"`` where that is faster.
    :param cuda_graph: On a GPU, capture each kind of update as a CUDA graph and replay it. ``"auto"`` does so unless a
        class or hook of yours takes part, because a replay runs no Python.
    :param policy_kwargs: Arguments of the policy, such as ``net_arch``.
    :param tensorboard_log: A directory for TensorBoard's files.
    :param verbose: 1 prints the log.
    :param seed: The same seed gives the same result on the same machine.
    :param device: The device of the data and the networks.
    """

    #: Whether ``learn`` steps ``env``.
    steps_env: ClassVar[bool] = False
    search_space: ClassVar[SearchSpace] = {
        "learning_rate": (1e-4, 1e-2),
        "batch_size": [128, 256, 512, 1024],
        "width": [128, 256, 512, 1024],
    }
    _fixed_settings: ClassVar[Names] = ("history",)
    #: Settings that ``load`` can change, but an assignment cannot.
    _load_only_settings: ClassVar[Names] = ("device", "policy_class", "policy_kwargs")
    _load_only_settings += ("replay_buffer_class", "replay_buffer_kwargs")
    #: Settings whose assignment rebuilds the buffers.
    _buffer_settings: ClassVar[Names] = ("validation_fraction",)
    _state_attributes: ClassVar[dict[str, str]] = {"buffer_defaults": "_buffer_defaults"}
    #: Settings that must be integers from 1, numbers from 0, or numbers in [0, 1]. Each class lists only its own.
    _count_settings: ClassVar[Names] = ("batch_size", "history")
    _non_negative_settings: ClassVar[Names] = ()
    _fraction_settings: ClassVar[Names] = ()
    #: The names whose assignment goes through :meth:`_change_setting`. Empty until the policy is built.
    _guarded_names: frozenset[str] = frozenset()

    def __init__(
        self,
        policy: str | type[EncoderPolicy],
        env: EnvSource | None = None,
        dataset: DatasetSource = None,
        *,
        learning_rate: float | Schedule | None = None,
        batch_size: int = 256,
        history: int = 1,
        validation_fraction: float = 0.0,
        max_grad_norm: float | None = None,
        replay_buffer_class: type[OfflineBuffer] | None = None,
        replay_buffer_kwargs: Kwargs | None = None,
        mixed_precision: bool | Literal["auto"] = "auto",
        cuda_graph: bool | Literal["auto"] = False,
        policy_kwargs: Kwargs | None = None,
        tensorboard_log: str | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        **unknown: object,
    ) -> None:
        if unknown:
            raise TypeError(
                f"{type(self).__name__} got the unexpected keyword argument {next(iter(unknown))!r}. Options for "
                "reading, such as columns=, go to load_dataset, and those of the networks in policy_kwargs."
            )
        self._subclass_attributes = frozenset(vars(self)) - {"_subclass_arguments"}
        super().__init__(
            policy,
            env,
            learning_rate=learning_rate,
            policy_kwargs=dict(policy_kwargs or {}),
            tensorboard_log=tensorboard_log,
            verbose=verbose,
            seed=None if seed is None else int(seed),
            device=device,
        )
        self.batch_size, self.validation_fraction, self.max_grad_norm = batch_size, validation_fraction, max_grad_norm
        self.replay_buffer_class, self.replay_buffer_kwargs = replay_buffer_class, dict(replay_buffer_kwargs or {})
        self.mixed_precision, self.cuda_graph = mixed_precision, cuda_graph
        self.history = check_count(history, "history")
        self._policy_defaults = {}
        #: The default arguments of each buffer class, by name, as they were when the model first used it.
        self._buffer_defaults: dict[str, Kwargs] = {}
        if _init_setup_model:
            self._data_seed = int(np.random.randint(2**31) if seed is None else seed)
            check_boolean_arguments(type(self), vars(self))
            self._resolve_defaults(self._read_first_dataset(dataset), policy)
            self._setup_model()
            self.policy.fit(self.replay_buffer)
            self.policy.check_precision()
            if self.validation_buffer is not None:
                self.policy.add_actions(self.validation_buffer.actions)

    # Construction

    def _get_default_dataset(self) -> DatasetSource:
        """Return the data to use if ``dataset`` is None."""
        raise ValueError(
            f"{type(self).__name__} learns from data: pass dataset= (in the zoo, -params \"dataset:'id or path'\")."
        )

    def _read_first_dataset(self, source: DatasetSource) -> OfflineDataset:
        """Read ``source`` in the environment's spaces or, without an environment, adopt its spaces."""
        source = self._get_default_dataset() if source is None else source
        data = self._read_dataset(source, None if self.env is None else self.action_space, self._env_id)
        if self.env is None:
            self._adopt_spaces(self._vectorize_env(SpacesOnlyEnv(data.observation_space, data.action_space)))
            self._spaces_inferred = data.spaces_inferred
        return data.with_spaces(self.observation_space, self.action_space)

    def _resolve_defaults(self, dataset: OfflineDataset, policy: str | type[EncoderPolicy]) -> None:
        """Fix every default that depends on the data. This runs once per model, and the zip stores its results."""
        vars(self).update(self._infer_settings(dataset))
        self._set_data(dataset, self._make_buffers(dataset))
        inferred: Kwargs = {"logged_actions_only": not isinstance(self.action_space, spaces.Box)}
        inferred["uses_action_masks"] = getattr(self.replay_buffer, "action_masks", None) is not None
        inferred["camera_sizes"] = dataset.metadata.get(CAMERA_SIZES_KEY)
        inferred["image_encoder"] = "spatial_softmax"  # the policy's own default is for files that store none
        if policy in ("CnnPolicy", "MultiInputPolicy") and not self.policy_kwargs.get("features_extractor_class"):
            normalize_images = self.policy_kwargs.get("normalize_images", True)
            inferred["image_shapes"] = find_image_shapes(dataset, policy == "CnnPolicy", normalize_images)
        accepted = {name: x for name, x in inferred.items() if x and accepts_argument(self.policy_class, name)}
        self._policy_defaults = accepted | self._infer_policy_arguments()

    def _infer_settings(self, dataset: OfflineDataset) -> Kwargs:
        """Return values for the attributes whose default depends on the first ``dataset``."""
        return {}

    def _infer_policy_arguments(self) -> Kwargs:
        """Return the policy's default arguments, given the settings and the first ``replay_buffer``."""
        return {}

    def _get_policy_arguments(self) -> Kwargs:
        if "history" in self.policy_kwargs:
            raise ValueError(f"Pass ['history'] to {type(self).__name__} itself, not in policy_kwargs.")
        if self.history > 1 and not accepts_argument(self.policy_class, "history"):
            raise ValueError(f"history={self.history} needs a HistoryPolicy, not {self.policy_class.__name__}.")
        return super()._get_policy_arguments() | ({"history": self.history} if self.history > 1 else {})

    def _setup_model(self) -> None:
        self._check_settings()
        check_boolean_arguments(self.policy_class, self.policy_kwargs)
        for part, default in (("optimizer", th.optim.Adam), ("features_extractor", None)):
            if callable(owner := self.policy_kwargs.get(f"{part}_class", default)):
                check_boolean_arguments(owner, self.policy_kwargs.get(f"{part}_kwargs"))
        super()._setup_model()
        self._guarded_names = frozenset({*self._get_setting_names(), "lr_schedule"})

    # Settings

    def _check_settings(self) -> None:
        """Validate the settings of a new or loaded model, and after each assignment."""
        check_boolean_arguments(type(self), vars(self))
        for declared in map(vars, type(self).__mro__):
            for name in declared.get("_count_settings", ()):
                setattr(self, name, check_count(getattr(self, name), name))
            for kind, high in (("_non_negative_settings", math.inf), ("_fraction_settings", 1)):
                for name in declared.get(kind, ()):
                    check_range(getattr(self, name), name, 0, high)
        self.seed = None if self.seed is None else check_count(self.seed, "seed", minimum=0)
        for name in ("mixed_precision", "cuda_graph"):
            check_bool_or_auto(getattr(self, name), name)
        if not (self.learning_rate is None or callable(self.learning_rate)):
            check_range(self.learning_rate, "learning_rate", 0, math.inf)
        if self.max_grad_norm is not None and not check_range(self.max_grad_norm, "max_grad_norm", 0, math.inf):
            raise ValueError("max_grad_norm must be above 0, or None for no clipping.")

    def __setattr__(self, name: str, value: object) -> None:
        if name in self._guarded_names:
            self._change_setting("learning_rate" if name == "lr_schedule" else name, value)
        else:
            super().__setattr__(name, value)

    def _change_setting(self, name: str, value: Any) -> None:
        """Apply an assignment to a built model, or raise ``ValueError`` and leave the model unchanged."""
        if name == "dataset":
            self.set_dataset(value)
            return
        if name in (*self._fixed_settings, *self._load_only_settings) and value is not getattr(self, name):
            remedy = "Train a new model" if name in self._fixed_settings else "Save it, and pass the new value to load"
            raise ValueError(f"{name} cannot change in a model that is built. {remedy}.")
        if name in ("verbose", "tensorboard_log") and self._is_learning:
            raise ValueError(f"{name} cannot change during learn. Assign it before the call.")
        candidate = copy.copy(self)
        vars(candidate).update({"_guarded_names": frozenset(), name: value})
        candidate._check_settings()
        candidate._setup_lr_schedule()
        if name in self._buffer_settings and self.dataset is not None:
            candidate._replace_data(self.dataset)
        if name in EngineSettings._fields and self._engine is not None:
            self._engine.configure(self._engine.buffer, candidate._get_engine_settings())
        vars(self).update(vars(candidate), _guarded_names=self._guarded_names)

    # Data

    def set_dataset(self, dataset: DatasetSource) -> None:
        """Train on ``dataset`` from now on. The policy keeps its goal or target, and its non-constant statistics."""
        source = self._get_default_dataset() if dataset is None else dataset
        data = self._read_dataset(source, self.action_space, self._env_id)
        if data.spaces_inferred:
            _check_discrete_actions(data.actions, self.action_space)
        self._replace_data(data.with_spaces(self.observation_space, self._widen_action_space(data.action_space)))
        self.action_space = self.policy.action_space = self._widen_action_space(data.action_space)

    def _replace_data(self, dataset: OfflineDataset) -> None:
        check_not_missing(replay_buffer_class=self.replay_buffer_class, replay_buffer_kwargs=self.replay_buffer_kwargs)
        buffers = self._make_buffers(dataset)
        self._adapt_policy(buffers[0])
        if buffers[1] is not None:
            self.policy.add_actions(buffers[1].actions)
        self._set_data(dataset, buffers)

    def _adapt_policy(self, buffer: OfflineBuffer) -> None:
        """Prepare the trained policy for a new training ``buffer``, or raise ``ValueError`` if it does not fit."""
        self.policy.check_actions(buffer)
        self.policy.add_actions(buffer.actions)
        self.policy.fit_constant_inputs(buffer)
        self.policy.check_precision()

    def _set_data(self, dataset: OfflineDataset, buffers: Buffers) -> None:
        self._adopt_columns(dataset)
        self.replay_buffer, self.validation_buffer = buffers
        vars(self)["dataset"] = dataset  # an assignment would call set_dataset

    def _make_buffers(self, dataset: OfflineDataset) -> Buffers:
        """Return the training buffer and the validation buffer."""
        training = self._filter_episodes(dataset)
        if not self.validation_fraction:
            return self._make_buffer(training), None
        check_range(self.validation_fraction, "validation_fraction", -math.inf, math.inf)
        training, held_out = training.split(self.validation_fraction, self._data_seed)
        return self._make_buffer(training), self._make_buffer(held_out)

    def _filter_episodes(self, dataset: OfflineDataset) -> OfflineDataset:
        """Return the episodes to learn from."""
        return dataset

    def _make_buffer(self, dataset: OfflineDataset) -> OfflineBuffer:
        return self._instantiate_buffer(self.replay_buffer_class or OfflineBuffer, dataset, self.replay_buffer_kwargs)

    def _instantiate_buffer[T: OfflineBuffer](self, cls: type[T], dataset: OfflineDataset, arguments: Kwargs) -> T:
        """Create a buffer with the defaults that ``cls`` had when this model first used it."""
        check_boolean_arguments(cls, arguments)
        current = {name: value for name, value in get_default_arguments(cls).items() if name != "device"}
        defaults = self._buffer_defaults.setdefault(cls.__name__, current) if current else {}
        buffer = cls(dataset, self.device, **defaults | arguments)
        if self.history > 1:
            buffer.set_history(self.history)
        return buffer


def _check_discrete_actions(actions: np.ndarray, space: spaces.Space) -> None:
    """Raise ``ValueError`` with a space that would fit, if ``actions`` lie outside a model's discrete ``space``."""
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return
    rows, (low, high) = actions.reshape(len(actions), -1), get_bounds(space)
    if rows.shape[1] != len(low) or not ((rows < low) | (rows > high)).any():
        return
    start = np.minimum(low, rows.min(axis=0)).astype(np.int64).reshape(space.shape)
    counts = np.maximum(high, rows.max(axis=0)).astype(np.int64).reshape(space.shape) - start + 1
    start_argument = f", start={start.tolist()}" if start.any() else ""
    raise ValueError(
        f"The dataset has actions outside the model's action space {space}. Train a new model with an env that "
        f"declares all actions, or on load_dataset(..., action_space={type(space).__name__}({counts.tolist()}"
        f"{start_argument})). Later datasets may then add any action of that space."
    )
