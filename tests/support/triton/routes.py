"""The Triton backend's routes: compiled on a GPU, and otherwise interpreted on the CPU."""

import contextlib
import functools
import importlib
import importlib.util
import os
from unittest import mock

import torch

import kstgp_fast as kg
from kstgp_fast import backends


def _interpreter_requested():
    return mock.patch.dict(os.environ, TRITON_INTERPRET="1")


@contextlib.contextmanager
def interpreted():
    """The variable is set only in here, so other tests and their subprocesses never see it."""
    from .gpu_arithmetic import like_a_gpu
    from .memory_checker import checked_memory
    from .quick_interpreter import quick_interpreter

    backends.why_missing.cache_clear()
    try:
        with (
            _interpreter_requested(),
            quick_interpreter(),
            like_a_gpu(),
            checked_memory(),
            kg.use_backend("triton"),
        ):
            yield
    finally:
        backends.why_missing.cache_clear()


def routes(Route):
    no_gpu = backends.why_missing("triton", torch.device("cuda"))
    no_interpreter = None
    if importlib.util.find_spec("triton") is None:
        no_interpreter = "Triton is not installed"
    elif no_gpu is None:
        no_interpreter = "a process either compiles or interprets, and this one has a GPU"
    else:
        # Triton decides between the two as it is imported, which torch.compile also does.
        with _interpreter_requested():
            importlib.import_module("triton")
    compiled = functools.partial(kg.use_backend, "triton")
    return [
        Route("triton-interpreter", interpreted, missing=no_interpreter),
        Route("triton-gpu", compiled, device="cuda", missing=no_gpu),
    ]
