"""Remembers what Triton's interpreter would work out again for each operation. No value changes."""

import contextlib
import dataclasses
from types import SimpleNamespace
from unittest import mock

import triton.language as tl
from triton.language import core
from triton.runtime import interpreter

_tensors, _block_types, _numpy_types = {}, {}, {}


def _tensor(self, handle, type, initialise=core.tensor.__init__):
    if type.name not in _tensors:
        initialise(self, handle, type)
        _tensors[type.name] = dict(vars(self))
    vars(self).update(_tensors[type.name], handle=handle, type=type)


def _block_type(self, element_ty, shape, initialise=core.block_type.__init__):
    key = element_ty.name, *[getattr(size, "value", size) for size in shape]
    if key not in _block_types:
        initialise(self, element_ty, shape)
        _block_types[key] = dict(vars(self))
    vars(self).update(_block_types[key])


def _numpy_type(dtype, find=interpreter._get_np_dtype):
    if dtype.name not in _numpy_types:
        _numpy_types[dtype.name] = find(dtype)
    return _numpy_types[dtype.name]


@contextlib.contextmanager
def quick_interpreter():
    # It patches the language's modules anew for each device function, at a millisecond a call.
    language = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": core}))
    patched = SimpleNamespace(restore=lambda: None)
    builder = interpreter.interpreter_builder
    options = dataclasses.replace(
        builder.options, sanitize_overflow=False
    )  # It ignores the result.
    try:
        with (
            mock.patch.multiple(
                interpreter, _patch_lang=lambda _: patched, _get_np_dtype=_numpy_type
            ),
            mock.patch.object(builder, "options", options),
            mock.patch.object(core.tensor, "__init__", _tensor),
            mock.patch.object(core.block_type, "__init__", _block_type),
        ):
            yield
    finally:
        language.restore()
