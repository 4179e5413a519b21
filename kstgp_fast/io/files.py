"""Writes a file so that a reader finds the old content or the new, and never a part."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

PathLike = str | os.PathLike[str]


def check_replaceable(path: PathLike) -> None:
    """Raises unless a new file may take `path`'s place."""
    name, target = os.fspath(path), Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"the folder of {name} does not exist")
    if target.exists():
        if not target.is_file():
            raise ValueError(f"{name} exists and is not a regular file")
        # A rename ignores the file's permissions, and os.access lets root write anything.
        if not (target.stat().st_mode & 0o222 and os.access(target, os.W_OK)):
            raise PermissionError(errno.EACCES, "The file is read-only", name)
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(errno.EACCES, "The file's folder is read-only", name)


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a temporary path beside `path`, which replaces `path` if the block succeeds."""
    check_replaceable(path)
    target = Path(os.path.realpath(path))  # A link keeps pointing at the file.
    draft = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, draft, str(draft)):
            raise
        # The caller knows nothing of the draft, and a full disk names no file at all.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with suppress(OSError):  # The draft may be gone, and this must not hide the first error.
            draft.unlink()


def is_stream(path: PathLike) -> bool:
    """Returns whether the path is a pipe or a device, which has no old content to lose."""
    return Path(path).is_fifo() or Path(path).is_char_device()


def write_whole(path: PathLike, content: bytes) -> None:
    with nullcontext(Path(path)) if is_stream(path) else replacing(path) as destination:
        destination.write_bytes(content)
