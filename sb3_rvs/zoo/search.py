"""The search spaces of the zoo's ``--optimize``."""

from typing import TYPE_CHECKING

from stable_baselines3.common.utils import LinearSchedule

from sb3_rvs.algorithms.registry import ALL_ALGORITHMS
from sb3_rvs.common.types import Kwargs

if TYPE_CHECKING:
    from optuna import Trial

#: A copy of each algorithm's ``search_space`` by zoo name, which a program may edit.
SPACES = {name: dict(algorithm.search_space) for name, algorithm in ALL_ALGORITHMS.items()}


def sample_hyperparameters(algo: str, trial: Trial, n_actions: int, n_envs: int, additional_args: Kwargs) -> Kwargs:
    """Return one Optuna trial's arguments for the algorithm with this zoo name."""
    for name, values in SPACES[algo].items():
        if isinstance(values, list):
            trial.suggest_categorical(name, values)
        else:
            trial.suggest_float(name, *values, log=True)
    schedule = LinearSchedule(trial.params["learning_rate"], 0.0, 1.0)
    return convert_hyperparameters(algo, trial.params) | {"learning_rate": schedule}


def convert_hyperparameters(algo: str, sampled_params: Kwargs) -> Kwargs:
    """Return a stored trial's values as the entries of a zoo config."""
    config: Kwargs = sampled_params | {"learning_rate": f"lin_{sampled_params['learning_rate']}"}
    if "width" in config:  # otherwise the config's policy_kwargs stay, with any features extractor
        config["policy_kwargs"] = {"net_arch": [config.pop("width")] * (3 if algo == "rebrac" else 2)}
    if "dropout" in config:
        config["policy_kwargs"]["dropout"] = config.pop("dropout")
    return config
