"""Shows the progress of a long edit. tqdm is imported only when a bar is asked for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .._core.extras import require

Advance = Callable[[int], object]  # It takes the number of steps just done.


@contextmanager
def progress_bar(shown: bool, action: str, total: int | None, unit: str) -> Iterator[Advance]:
    if not shown:
        yield lambda steps: None
        return
    require("progress=True", "tqdm")
    from tqdm.auto import tqdm

    with tqdm(desc=action, total=total, unit=unit) as bar:
        yield bar.update
