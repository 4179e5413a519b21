"""Fails a kernel in Triton's interpreter that strays from a tensor, or whose programs collide.

Both faults can leave every result right here, where programs run one after another and a stray
access may put back the value that it found. On a GPU they corrupt memory.
"""

import contextlib
import functools
from unittest import mock

import numpy as np
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

_NOBODY = 0  # Programs count from one.


class _Argument:
    """A tensor that a kernel was given. Offsets count elements from its first one."""

    def __init__(self, name, tensor, writers_by_storage):
        self.name, self.tensor, self._writers_by_storage = name, tensor, writers_by_storage
        self.address, self.shift = tensor.data_ptr(), tensor.itemsize.bit_length() - 1
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        self.span = last + 1 if tensor.numel() else 0
        # A view such as x[:, :3] has gaps, which belong to someone else.
        self.own = None
        if not tensor.is_contiguous():
            self.own = np.zeros(self.span, bool)
            np.lib.stride_tricks.as_strided(self.own, tensor.shape, tensor.stride())[...] = True

    def offsets(self, access, addresses):
        # They are unsigned, so an address below the first becomes a huge offset.
        offsets = (addresses - self.address) >> self.shift
        if offsets.max() < self.span and (self.own is None or self.own[offsets].all()):
            return offsets
        beyond = offsets >= self.span
        stray = addresses[beyond if beyond.any() else ~self.own[offsets]][0]
        raise AssertionError(
            f"{access} outside {self.name}: offset {(int(stray) - self.address) >> self.shift}, "
            f"for shape {tuple(self.tensor.shape)} and strides {self.tensor.stride()}"
        )

    @functools.cached_property
    def writers(self):
        """The program that wrote each element. Views of one storage share the record."""
        storage = self.tensor.untyped_storage()
        empty = np.full(storage.nbytes() >> self.shift, _NOBODY, np.int32)
        writers = self._writers_by_storage.setdefault(storage.data_ptr(), empty)
        return writers[self.tensor.storage_offset() :]

    def claim(self, offsets, program):
        earlier = self.writers[offsets]
        taken = (earlier != _NOBODY) & (earlier != program)
        if taken.any():
            raise AssertionError(f"two programs write {self.name} at offset {offsets[taken][0]}")
        self.writers[offsets] = program


def _check(builder, access, pointers, mask=None):
    argument = getattr(pointers.dtype, "argument", None)
    assert argument is not None, f"{access} through a pointer whose tensor is unknown"
    addresses = pointers.data if mask is None else pointers.data[mask.data.astype(bool, copy=False)]
    if addresses.size:
        offsets = argument.offsets(access, addresses)
        if access == "store":
            argument.claim(offsets, 1 + np.ravel_multi_index(builder.grid_idx, builder.grid_dim))


@contextlib.contextmanager
def checked_memory():
    """Enter it after anything else that replaces the interpreter's loads or stores."""
    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store
    update, swap = InterpreterBuilder.create_atomic_rmw, InterpreterBuilder.create_atomic_cas
    to_host, to_kernel_value = GridExecutor._init_args_hst, interpreter._implicit_cvt
    arguments = {}

    def start_launch(executor, args, kwargs):
        args, kwargs = to_host(executor, args, kwargs)
        writers_by_storage = {}
        arguments.clear()
        for name, value in (*zip(executor.arg_names, args, strict=False), *kwargs.items()):
            if hasattr(value, "data_ptr"):
                label = f"`{name}` of {executor.fn.__name__}"
                arguments[id(value)] = _Argument(label, value, writers_by_storage)
        return args, kwargs

    def tag_pointer(value):
        converted = to_kernel_value(value)
        if id(value) in arguments:
            # Each argument has a type object of its own, and the interpreter hands that object on
            # to every pointer made from it. So following a pointer to its tensor costs nothing.
            converted.handle.dtype.argument = arguments.pop(id(value))
        return converted

    def checked_load(builder, pointers, mask, *rest):
        _check(builder, "load", pointers, mask)
        return load(builder, pointers, mask, *rest)

    def checked_store(builder, pointers, values, mask, *rest):
        _check(builder, "store", pointers, mask)
        return store(builder, pointers, values, mask, *rest)

    def checked_update(builder, operation, pointers, values, mask, *rest):
        _check(builder, "atomic", pointers, mask)
        return update(builder, operation, pointers, values, mask, *rest)

    def checked_swap(builder, pointers, *rest):
        _check(builder, "atomic", pointers)
        return swap(builder, pointers, *rest)

    with (
        mock.patch.object(GridExecutor, "_init_args_hst", start_launch),
        mock.patch.object(interpreter, "_implicit_cvt", tag_pointer),
        mock.patch.multiple(
            InterpreterBuilder,
            create_masked_load=checked_load,
            create_masked_store=checked_store,
            create_atomic_rmw=checked_update,
            create_atomic_cas=checked_swap,
        ),
    ):
        yield
