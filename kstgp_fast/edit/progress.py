"""Shows the progress of a long edit. tqdm is imported only when a bar is asked for."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[int], object]  # It takes the number of steps just done.


@contextmanager
def progress_bar(shown: bool, action: str, total: int, unit: str) -> Iterator[Advance]:
    if not shown:
        yield lambda steps: None
        return
    if importlib.util.find_spec("tqdm") is None:
        raise ModuleNotFoundError("progress=True needs tqdm: pip install 'kstgp_fast[explain]'")
    from tqdm.auto import tqdm

    with tqdm(desc=action, total=total, unit=unit) as bar:
        yield bar.update
