"""Whatever writes a file keeps the old one when it fails, and names the user's path."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import kstgp_fast as kg
from kstgp_fast.explain import Explainer
from kstgp_fast.io import files

WRITERS = {
    "save": lambda path: kg.save(kg.KSTNetwork(1), path),
    "onnx": lambda path: kg.export_onnx(kg.GPLinear(1, 1), torch.rand(2, 1), path),
    "report": lambda path: Explainer(kg.KSTNetwork(1, repetitions=0), np.eye(2, 1)).report(path),
}


@pytest.fixture
def old(tmp_path):
    (path := tmp_path / "old").write_text("the old content")
    return path


def assert_kept(old):
    assert old.read_text() == "the old content"
    assert list(old.parent.iterdir()) == [old]


@pytest.mark.parametrize("writer", WRITERS)
def test_a_read_only_file_is_refused(writer, old):
    old.chmod(0o444)
    with pytest.raises(PermissionError, match="read-only") as caught:
        WRITERS[writer](old)
    assert caught.value.filename == str(old)
    assert_kept(old)


@pytest.mark.parametrize("writer", ["save", "report"])
def test_a_full_disk_leaves_the_old_file_and_names_it(writer, old, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left") as caught:
        WRITERS[writer](old)
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, str(old))
    assert_kept(old)


def test_an_error_never_names_the_draft(old):
    with pytest.raises(FileNotFoundError) as caught, files.replacing(old) as draft:
        draft.read_bytes()
    assert caught.value.filename == str(old)
    with pytest.raises(FileNotFoundError, match="another"), files.replacing(old):
        Path(old.parent, "another").read_bytes()
    assert_kept(old)


def test_a_pipe_is_written_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        files.write_whole(pipe, b"a report")
        assert reader.read() == b"a report"
    assert pipe.is_fifo()
