"""Intrinsic rewards, one torch module each."""

from sb3_rvs.exploration.rewards.base import IntrinsicReward
from sb3_rvs.exploration.rewards.coverage import APT, Proto
from sb3_rvs.exploration.rewards.diversity import APS, DIAYN, SMM
from sb3_rvs.exploration.rewards.prediction import ICM, RND, Disagreement

_CLASSES: list[type[IntrinsicReward]] = [ICM, Disagreement, RND, APT, Proto, DIAYN, SMM, APS]
REWARDS = {reward.__name__.lower(): reward for reward in _CLASSES}


def find_reward(explorer: str | type[IntrinsicReward]) -> type[IntrinsicReward]:
    """Return the class of an explorer's reward."""
    if isinstance(explorer, type) and issubclass(explorer, IntrinsicReward):
        return explorer
    if not isinstance(explorer, str) or explorer not in REWARDS:
        raise ValueError(f"Unknown explorer {explorer!r}. Pass one of {list(REWARDS)} or an IntrinsicReward class.")
    return REWARDS[explorer]
