"""The ``episodes`` option, and the message that tells how to omit unreadable frames."""

from collections.abc import Collection, Iterable
from itertools import groupby

from sb3_rvs.common.checks import check_count


def check_episodes(episodes: object) -> list[int]:
    """Return the sorted, unique numbers in ``episodes``, or raise ``ValueError``."""
    numbers = list(episodes) if isinstance(episodes, Iterable) and not isinstance(episodes, str) else []
    if not numbers or any(isinstance(number, bool) for number in numbers):
        raise ValueError(f"episodes must be a list or a range of episode numbers, not {episodes!r}.")
    return sorted({check_count(number, "Each number in episodes", minimum=0) for number in numbers})


def check_episodes_exist(episodes: Iterable[int] | None, available: Collection[int]) -> None:
    """Raise ``ValueError`` if ``episodes`` has a number that is not ``available``."""
    if missing := set(episodes or ()).difference(available):
        raise ValueError(f"episodes lists {min(missing)}, but the dataset has only {format_episodes(available)}.")


def format_episodes(episodes: Iterable[int]) -> str:
    """Return a Python expression for ``episodes``, such as ``[0, 1, *range(5, 90)]``."""
    items: list[str] = []
    for _, group in groupby(enumerate(sorted(episodes)), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in group]
        items += [f"*range({run[0]}, {run[-1] + 1})"] if len(run) > 3 else map(str, run)
    return f"[{', '.join(items)}]"


def describe_omission(
    failures: Collection[tuple[int, str]], episodes: Collection[int], keys: list[str], cameras: Collection[str]
) -> str:
    """Return the arguments of ``load_dataset`` that avoid ``failures``, which are pairs of an episode and a camera.

    :param episodes: The selected episodes.
    :param keys: The selected keys, of which some are among the dataset's ``cameras``.
    """
    failed = {camera: {episode for episode, name in failures if name == camera} for _, camera in failures}
    unusable = [camera for camera, numbers in failed.items() if len(numbers) == len(episodes)]
    remaining = set(episodes).difference(*(numbers for camera, numbers in failed.items() if camera not in unusable))
    remedies = []
    if remaining and len(unusable) < len(failed):
        selection = f" and observation_keys={[key for key in keys if key not in unusable]}" if unusable else ""
        remedies.append(f"episodes={format_episodes(remaining)}{selection} to omit what is unreadable")
    if other_keys := [key for key in keys if key not in failed]:
        size = " and no image_size" if set(other_keys).isdisjoint(cameras) else ""
        remedies.append(f"observation_keys={other_keys}{size} to omit the camera{'s' * (len(failed) > 1)}")
    return "Copy the dataset again" + "".join(f", or call load_dataset with {remedy}" for remedy in remedies) + "."
