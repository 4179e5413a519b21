"""Shows the progress of a long job. tqdm is imported only when a bar is asked for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from .extras import require


class Advance(Protocol):
    def __call__(self, steps: int, note: str = "") -> None:
        """Counts the steps just done, and shows the note beside the bar."""


def unshown(steps: int, note: str = "") -> None:
    """The Advance of a job without a bar."""


@contextmanager
def progress_bar(shown: bool, action: str, total: int | None, unit: str) -> Iterator[Advance]:
    if not shown:
        yield unshown
        return
    require("the progress bar", "tqdm")
    from tqdm.auto import tqdm

    with tqdm(desc=action, total=total, unit=unit) as bar:

        def advance(steps: int, note: str = "") -> None:
            bar.set_postfix_str(note, refresh=False)
            bar.update(steps)

        yield advance
