"""Writing a file so that a reader finds the old one or the new one, never a part."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A path to write, beside `path`. It takes `path`'s place when the block succeeds."""
    target = Path(os.path.realpath(path))  # A link keeps pointing at the file.
    if target.exists() and not target.is_file():
        raise ValueError(f"{os.fspath(path)} exists and is not a regular file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"the folder of {os.fspath(path)} does not exist")
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
