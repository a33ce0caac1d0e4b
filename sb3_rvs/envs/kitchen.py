"""Franka Kitchen with observations that SB3's ``VecEnv`` accepts, and a selectable ``desired_goal``."""

from typing import Literal, get_args

import gymnasium as gym

from sb3_rvs.common.trees import Tree
from sb3_rvs.envs.lookup import import_robotics
from sb3_rvs.envs.wrappers import FlattenNestedObservation

CommandMode = Literal["all", "one", "random", "dynamic"]


class KitchenCommands(gym.ObservationWrapper, gym.utils.RecordConstructorArgs):
    """Select the subtasks that ``desired_goal`` contains. The reward still counts every subtask.

    :param command: ``"all"`` selects every subtask. ``"one"`` selects ``subtask``, and ``"random"`` samples one per
        episode; in both, the goal of each other object is its initial state. ``"dynamic"`` selects the first
        incomplete subtask, and the goal of each other object is its current state.
    :param subtask: Name of the subtask for ``command="one"``. Defaults to the first subtask.
    """

    def __init__(self, env: gym.Env, command: CommandMode, subtask: str | None = None) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, command=command, subtask=subtask)
        super().__init__(env)
        self._subtasks = list(env.get_wrapper_attr("goal"))
        if command not in get_args(CommandMode):
            raise ValueError(f"command must be one of {get_args(CommandMode)}, not {command!r}.")
        if subtask is not None and (command != "one" or subtask not in self._subtasks):
            raise ValueError(f"subtask={subtask!r} requires command='one' and must be in {self._subtasks}.")
        self._command, self._subtask = command, subtask or self._subtasks[0]

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Tree, dict[str, object]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._initial_state = observation["achieved_goal"]
        if self._command == "random":
            self._subtask = str(self.np_random.choice(self._subtasks))
        return self.observation(observation), info

    def observation(self, observation: Tree) -> Tree:
        if self._command == "all":
            return observation
        goal, selected = self._initial_state, [self._subtask]
        if self._command == "dynamic":
            completed = self.get_wrapper_attr("episode_task_completions")
            goal, selected = observation["achieved_goal"], [key for key in self._subtasks if key not in completed][:1]
        return observation | {"desired_goal": goal | {key: observation["desired_goal"][key] for key in selected}}


def make_kitchen(command: CommandMode = "all", subtask: str | None = None, **kwargs: object) -> gym.Env:
    """Create gymnasium-robotics' Kitchen, with each goal dict flattened to a vector. See :class:`KitchenCommands`."""
    import_robotics("FrankaKitchen-v1")
    from gymnasium_robotics.envs.franka_kitchen import KitchenEnv

    return FlattenNestedObservation(KitchenCommands(KitchenEnv(**kwargs), command, subtask))
