"""Skills: random vectors on which an explorer's behavior is conditioned."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from sb3_rvs.common.checks import check_count


@dataclass(frozen=True)
class Skills:
    """A distribution of skills, all of norm 1.

    :param size: The dimension of a skill.
    :param period: The number of steps until the next skill is sampled, or None for one per episode.
    :param one_hot: Skills are one-hot. Otherwise they are uniform on the sphere.
    """

    size: int
    period: int | None = None
    one_hot: bool = True

    def __post_init__(self) -> None:
        check_count(self.size, "A skill's size")
        if self.period is not None:
            check_count(self.period, "A skill's period")

    def iter_episode(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Yield the skill for each step of one episode."""
        while True:
            samples = rng.standard_normal(self.size)
            skill = (samples == samples.max() if self.one_hot else samples / np.linalg.norm(samples)).astype(np.float32)
            yield from itertools.repeat(skill) if self.period is None else itertools.repeat(skill, self.period)
