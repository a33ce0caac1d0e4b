"""The five goal-reaching tasks of GCSL (Ghosh et al., 2021), on which the RvS paper trains with random data."""

from typing import NamedTuple

TIME_LIMIT = 50


class GoalTaskSpec(NamedTuple):
    """A task's entry point, the id of its random dataset, and that dataset's number of steps in the papers."""

    entry_point: str
    dataset: str
    n_steps: int


GOAL_TASKS = {
    f"sb3_rvs/{name}-v0": GoalTaskSpec(f"{__name__}.{module}:{name}", f"sb3_rvs/{name.lower()}-random-v0", n_steps)
    for name, module, n_steps in [
        ("FourRooms", "rooms", 50_000),
        ("Door", "manipulation", 100_000),
        ("Pusher", "manipulation", 500_000),
        ("LunarGoal", "lunar", 100_000),
        ("Claw", "manipulation", 500_000),
    ]
}
