"""Adds the algorithms, their default configs and their search spaces to RL Zoo."""

import functools
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

from stable_baselines3.common.vec_env import VecEnv

from sb3_rvs.algorithms.registry import ALL_ALGORITHMS
from sb3_rvs.common.types import Kwargs
from sb3_rvs.data.dataset import OfflineDataset
from sb3_rvs.data.formats.robotics.cameras import get_image_sizes
from sb3_rvs.data.loading import load_dataset
from sb3_rvs.envs.lookup import get_time_limit, import_pusht, import_robotics
from sb3_rvs.zoo import search
from sb3_rvs.zoo.masks import attach_masks

if TYPE_CHECKING:
    from rl_zoo3.exp_manager import ExperimentManager


def register() -> None:
    """Run by the import hook once ``rl_zoo3`` is imported. It changes nothing for the zoo's own algorithms."""
    import rl_zoo3
    from rl_zoo3 import ALGOS
    from rl_zoo3.exp_manager import ExperimentManager
    from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER

    for name, algorithm in ALL_ALGORITHMS.items():
        ALGOS.setdefault(name, algorithm)
        HYPERPARAMS_SAMPLER.setdefault(name, functools.partial(search.sample_hyperparameters, name))
        HYPERPARAMS_CONVERTER.setdefault(name, functools.partial(search.convert_hyperparameters, name))
    for import_ids in (import_robotics, import_pusht):  # the zoo requires --env registered before it reads a config
        with suppress(ImportError):
            import_ids()

    rl_zoo3.create_test_env = rl_zoo3.utils.create_test_env = attach_masks(rl_zoo3.create_test_env)

    read = ExperimentManager.read_hyperparameters

    @functools.wraps(read)
    def read_hyperparameters(manager: ExperimentManager) -> tuple[Kwargs, Kwargs]:
        if manager.algo not in ALL_ALGORITHMS:
            return read(manager)
        if _is_missing_default(manager):
            manager.config = str(files("sb3_rvs_zoo_configs") / f"{manager.algo}.yml")
        if manager.trial_id is not None and not (manager.storage and manager.study_name):
            raise ValueError(f"--trial-id {manager.trial_id} requires --storage and --study-name.")
        if manager.trial_id == 0:  # the zoo tests trial_id for truth, so it skips trial 0
            trial = manager.load_trial(str(manager.storage), str(manager.study_name), 0)
            manager.custom_hyperparams = trial | (manager.custom_hyperparams or {})
        hyperparameters, saved = read(manager)
        # The zoo would divide --eval-freq and --save-freq by this, although a step here is one update.
        hyperparameters.pop("n_envs", None)
        return hyperparameters, saved

    ExperimentManager.read_hyperparameters = read_hyperparameters  # type: ignore[method-assign, assignment]

    # The zoo calls this once, after it creates the environment and before it creates, loads or tunes a model.
    preprocess = ExperimentManager._preprocess_action_noise

    @functools.wraps(preprocess)
    def preprocess_hyperparameters(
        manager: ExperimentManager, hyperparameters: Kwargs, saved: Kwargs, env: VecEnv
    ) -> Kwargs:
        if manager.algo in ALL_ALGORITHMS and (options := hyperparameters.pop("dataset_kwargs", None)):
            hyperparameters["dataset"] = _load_config_dataset(hyperparameters.get("dataset"), options, env)
        return preprocess(manager, hyperparameters, saved, env)

    ExperimentManager._preprocess_action_noise = preprocess_hyperparameters  # type: ignore[method-assign, assignment]


def _load_config_dataset(source: object, options: str | Kwargs, env: VecEnv) -> OfflineDataset:
    """Load a config's ``dataset`` with its ``dataset_kwargs``: arguments of ``load_dataset``, and ``prefix``."""
    from rl_zoo3 import exp_manager

    if source is None:
        raise ValueError("dataset_kwargs requires a dataset. Pass -params \"dataset:'id or path'\".")
    # A string is evaluated in the same namespace as the config's policy_kwargs.
    kwargs = eval(options, vars(exp_manager)) if isinstance(options, str) else options
    if not isinstance(kwargs, dict):
        raise ValueError(f"dataset_kwargs must be a dict, such as dict(prefix=1000), not {kwargs!r}.")
    kwargs = {"time_limit": get_time_limit(env)} | kwargs
    if get_image_sizes(env.observation_space):  # It selects a robot dataset's cameras, and their size.
        kwargs.setdefault("observation_space", env.observation_space)
    step_count = kwargs.pop("prefix", None)
    dataset = load_dataset(source, **kwargs)
    return dataset if step_count is None else dataset.prefix(step_count)


def _is_missing_default(manager: ExperimentManager) -> bool:
    """Return whether ``-conf`` was not passed, and the zoo's own directory has no config for the algorithm."""
    config, zoo = Path(manager.config), Path(str(files("rl_zoo3")))
    defaults = {root / "hyperparams" / f"{manager.algo}.yml" for root in (zoo, zoo.parent)}
    return config in defaults and not config.exists()
