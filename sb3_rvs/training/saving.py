"""Building a model's policy, and saving and loading the model as a declared config and state."""

from collections.abc import Iterable, Mapping
from typing import ClassVar, Self

import numpy as np
import torch as th
from stable_baselines3.common.utils import get_system_info

from sb3_rvs.checkpoints.archive import Location, read_checkpoint, read_parameters, write_archive
from sb3_rvs.checkpoints.limits import limit_allocations
from sb3_rvs.checkpoints.migrations import check_policy_hooks
from sb3_rvs.checkpoints.serialization import check_not_missing, encode_setting, tabulate_schedule
from sb3_rvs.common.signatures import get_parameters
from sb3_rvs.common.trees import tree_map
from sb3_rvs.common.types import EnvSource, Kwargs, Names
from sb3_rvs.policies.encoding import EncoderPolicy
from sb3_rvs.training.transfer import TransferableModel

_OPTIMIZER_SETTINGS = ("optimizer_class", "optimizer_kwargs", "weight_decay", "learning_rate_scales")


class SavableModel(TransferableModel):
    """A model whose zip holds no pickle. Its config is the parameters of its constructors."""

    #: Classes with the same name here open each other's zips. By default, it is the name of the class.
    saved_as: ClassVar[str] = ""
    #: Settings that give the weights their meaning, and so never change.
    _fixed_settings: ClassVar[Names] = ()
    #: The attributes to save beside the config, by their stored names. Subclasses declare further ones.
    _state_attributes: ClassVar[dict[str, str]] = {
        "observation_space": "observation_space",
        "action_space": "action_space",
        "spaces_inferred": "_spaces_inferred",
        "channels_last": "_channels_last",
        "time_limit": "_time_limit",
        "env_id": "_env_id",
        "observation_columns": "_observation_columns",
        "observation_column_groups": "_observation_column_groups",
        "action_columns": "_action_columns",
        "table_metadata": "_table_metadata",
        "policy_defaults": "_policy_defaults",
    }
    #: The policy's arguments that the user did not pass, as they were resolved when the model was created.
    _policy_defaults: Kwargs
    #: The attributes that a subclass set before it called the base constructor. They are saved too.
    _subclass_attributes: frozenset[str]
    #: The arguments that were passed for the parameters of a user's subclass. ``load`` passes them again.
    _subclass_arguments: Kwargs

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        model, parameters = super().__new__(cls), get_parameters(cls.__init__).values()
        positional = [parameter.name for parameter in parameters if parameter.kind != parameter.KEYWORD_ONLY]
        model._subclass_arguments = cls._select_subclass_arguments(dict(zip(positional, args, strict=False)) | kwargs)
        return model

    @classmethod
    def _select_subclass_arguments(cls, arguments: Kwargs) -> Kwargs:
        built_in = next(base for base in cls.__mro__ if base.__module__.startswith("sb3_rvs."))
        names = get_parameters(cls).keys() - get_parameters(built_in).keys()
        return {name: value for name, value in arguments.items() if name in names}

    @classmethod
    def _get_setting_names(cls) -> list[str]:
        """Return the constructor parameters that are kept as attributes. A command is saved with the weights."""
        names = [name for name in get_parameters(cls) if name not in ("policy", "env", "_init_setup_model")]
        return ["policy_class", *(name for name in names if not isinstance(getattr(cls, name, None), property))]

    @classmethod
    def _get_state_attributes(cls) -> dict[str, str]:
        return {key: name for base in cls.__mro__ for key, name in vars(base).get("_state_attributes", {}).items()}

    def _get_policy_settings(self) -> Kwargs:
        """Return the policy's arguments that always follow the algorithm's settings."""
        return {}

    def _get_policy_arguments(self) -> Kwargs:
        return self._policy_defaults | self.policy_kwargs | self._get_policy_settings()

    def _setup_model(self) -> None:
        check_not_missing(policy_class=self.policy_class, policy_kwargs=self.policy_kwargs)
        self._setup_lr_schedule()
        self.set_random_seed(self.seed)
        arguments = self._get_policy_arguments()
        policy = self.policy_class(self.observation_space, self.action_space, self.lr_schedule, **arguments)
        assert isinstance(policy, EncoderPolicy), f"{self.policy_class} must derive from one of this package's policies"
        self.policy = policy.move_to_device(self.device)
        self.policy.set_training_mode(False)

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        names = [name for name, value in vars(self.policy).items() if isinstance(value, th.optim.Optimizer)]
        return ["policy", *(f"policy.{name}" for name in names)], []

    def save(self, path: Location, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """Write a zip atomically. It holds no dataset and no pickle.

        A model that has diverged, or that has a setting which JSON cannot hold, raises ``ValueError``.

        :param path: A path, to which ``.zip`` is added if it has no suffix, or an open binary file.
        :param exclude: Settings to leave out. Of one that JSON cannot hold, a placeholder is saved instead, and
            ``load`` needs its value.
        :param include: Further attributes to save.
        """
        self._check_divergence()
        included = set(include or ())
        excluded = set(exclude or ()) - included
        config, values = {}, self._subclass_arguments | vars(self)
        for name in (name for name in self._get_setting_names() if name in values.keys() - {"dataset", "device"}):
            value = tabulate_schedule(self.learning_rate) if name == "learning_rate" else values[name]
            # A function such as goal_fn is needed only to resume training, which asks for it.
            encoded = encode_setting(name, value, name in {*excluded, "replay_buffer_kwargs"})
            if name not in excluded or name == "policy_class" or ":missing:" in repr(encoded):
                config[name] = encoded
        state = {key: getattr(self, name) for key, name in self._get_state_attributes().items()}
        passed = {name for name, value in self.policy_kwargs.items() if value is not None and "policy_kwargs" in config}
        state["policy_defaults"] = {name: value for name, value in self.policy.arguments.items() if name not in passed}
        state = {key: encode_setting(key, value) for key, value in state.items()}
        data = {"algorithm": self.saved_as or type(self).__name__, "config": config, "state": state}
        names = included | (self._subclass_attributes & vars(self).keys() - excluded)
        names -= {*config, *self._get_state_attributes().values()}
        if reserved := sorted(names & {*data, *state}):
            raise ValueError(f"Cannot save the attributes {reserved}, because a zip uses these names. Rename them.")
        attributes = {name: encode_setting(name, getattr(self, name)) for name in sorted(names)}
        write_archive(path, attributes | data, self.get_parameters())

    @classmethod
    def load(
        cls,
        path: Location,
        env: EnvSource | None = None,
        device: th.device | str = "auto",
        custom_objects: Mapping[str, object] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        allow_pickle: bool = False,
        **kwargs: object,
    ) -> Self:
        """Load a zip. To act, it needs nothing else; to resume training, pass ``dataset=``.

        :param custom_objects: Saved entries to replace. Names that the zip lacks are ignored.
        :param allow_pickle: Unpickle entries that another program has added, which can run any code.
        :param kwargs: Settings to change, by their constructor names. Dicts are merged into the saved ones.
        """
        if print_system_info:
            print("== CURRENT SYSTEM INFO ==")
            get_system_info()
        overrides = custom_objects or {}
        algorithm, entries, included, version = read_checkpoint(path, overrides, allow_pickle, print_system_info, cls)
        if algorithm != (cls.saved_as or cls.__name__):
            raise ValueError(
                f"{path} holds a model of {algorithm}. Open it with {algorithm}.load, not {cls.__name__}.load."
            )
        cls = cls._get_saved_subclass(entries)
        if version == 1 and "policy_kwargs" not in kwargs:
            check_policy_hooks(cls)
        check_not_missing(**(arguments := cls._select_subclass_arguments(entries | kwargs)))
        model = cls(entries["policy_class"], None, device=device, _init_setup_model=False, **arguments)
        model._subclass_attributes |= included
        if unknown := [name for name in kwargs if name not in (*dir(model), *entries, *arguments)]:
            raise ValueError(f"{cls.__name__}.load got the unknown settings {unknown}.")
        names = (*cls._get_setting_names(), *model._subclass_attributes)
        attribute_names = {name: name for name in names} | cls._get_state_attributes()
        vars(model).update({name: entries[key] for key, name in attribute_names.items() if key in entries})
        saved = dict(vars(model))
        changed_names = kwargs.keys() & attribute_names.values() & saved.keys() - {"dataset"}
        changes = {name: kwargs.pop(name) for name in changed_names}
        for name, value in changes.items():
            vars(model)[name] = saved[name] | (value or {}) if isinstance(saved[name], dict) else value
        if changed := _find_changes(saved, vars(model), cls._fixed_settings):
            raise ValueError(f"The weights in {path} were trained for {changed}, which load cannot change.")

        parameters, arguments = read_parameters(path), model.policy_kwargs | {"action_space": model.action_space}
        with limit_allocations(parameters["policy"], model.policy_class, arguments, path):
            model._setup_model()
        if "policy_kwargs" in overrides or _find_changes(
            saved["policy_kwargs"], model.policy_kwargs, _OPTIMIZER_SETTINGS
        ):
            parameters = model.get_parameters() | {"policy": parameters["policy"]}  # the optimizers are reinitialized
        model.set_parameters(parameters)
        model.policy.check_precision()
        if env is not None:
            model.set_env(env)
        model._after_load(**kwargs)
        return model

    @classmethod
    def _get_saved_subclass(cls, entries: Kwargs) -> type[Self]:
        """Return the class to instantiate for a zip's ``entries``."""
        return cls

    def set_parameters(
        self, load_path_or_dict: Location | dict, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """Load state dicts from :meth:`get_parameters`, or from a zip under the same size limits as :meth:`load`.

        An optimizer keeps its own state if the saved one has other parameter groups or ``learning_rate_scales``.
        """
        source, own = load_path_or_dict, self.get_parameters()
        parameters = dict(source) if isinstance(source, dict) else read_parameters(source)
        for name in parameters.keys() & own.keys() - {"policy"}:
            if _describe_groups(parameters[name]) != _describe_groups(own[name]):
                parameters[name] = own[name]
        try:
            super().set_parameters(parameters, exact_match)
        except RuntimeError as error:
            raise ValueError(f"The saved weights do not fit the policy's settings: {error}") from error

    def _after_load(self, **settings: object) -> None:
        """Apply the arguments of :meth:`load` that are not entries of the zip, such as ``dataset`` and ``goal``."""
        for name, value in settings.items():
            if name != "dataset":
                setattr(self, name, value)
        if settings.get("dataset") is not None:
            self.set_dataset(settings["dataset"])  # type: ignore[attr-defined]


def _describe_groups(state_dict: Kwargs) -> list[tuple[int, float]]:
    return [(len(group["params"]), group.get("lr_scale", 1.0)) for group in state_dict.get("param_groups", ())]


def _find_changes(saved: Mapping[str, object], new: Mapping[str, object], names: Iterable[str]) -> dict[str, object]:
    """Return the saved values of the ``names`` that differ. Lists and tuples of the same items are equal."""

    def normalize(value: object) -> object:
        return tree_map(lambda leaf: np.ravel(leaf).tolist(), value)

    return {name: saved.get(name) for name in names if normalize(saved.get(name)) != normalize(new.get(name))}
