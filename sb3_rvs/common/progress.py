"""Progress bars for work that is not training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sb3_rvs.common.extras import import_optional


@contextmanager
def show_progress(total: int, enabled: bool, unit: str) -> Iterator[Callable[[int], object]]:
    """Yield a function that advances a progress bar on stderr by a count. It does nothing unless ``enabled``."""
    if enabled:
        with import_optional("tqdm.auto", "progress", "The progress bar").tqdm(total=total, unit=unit) as bar:
            yield bar.update
    else:
        yield lambda count: None
