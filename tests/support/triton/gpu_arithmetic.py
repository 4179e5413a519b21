"""Puts back into Triton's interpreter what it hides of an NVIDIA GPU's arithmetic.

The kernels run unchanged; it is the interpreter's own operations that are replaced.
"""

import contextlib
from unittest import mock

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, TensorHandle

_LONGEST_RUN = 128  # A GPU's tiles have no longer side, so their sums keep the harsher order.


def _scatter(values):
    """Numbers spread evenly over [-1, 1) that depend on nothing but the values' bits."""
    bits = np.ascontiguousarray(values).view(np.uint32) * np.uint32(0x9E3779B1)
    return ((bits ^ bits >> 15) * np.uint32(0x85EBCA6B)).view(np.int32) * 2.0**-31


def _float32(values):
    values = values.astype(np.float32)
    return TensorHandle(np.where(abs(values) < 2.0**-126, np.float32(0), values), tl.float32)


def _log2(builder, x):
    """lg2.approx: an absolute error of up to 2^-22 below 2, and up to 2 ulp above."""
    if x.dtype != tl.float32:
        return builder.unary_op(x, np.log2)
    exact = np.log2(x.data.astype(np.float64))
    ulp = 2.0 ** (np.frexp(np.maximum(abs(exact), 1))[1] - 24)
    return _float32(exact + 1.5 * ulp * _scatter(x.data))


def _exp2(builder, x):
    """ex2.approx.ftz: up to 2 ulp, and no denormals."""
    if x.dtype != tl.float32:
        return builder.unary_op(x, np.exp2)
    exact = np.exp2(x.data.astype(np.float64))
    return _float32(exact + 1.5 * 2.0 ** (np.frexp(exact)[1] - 24) * _scatter(x.data) * (exact > 0))


def _multiply(builder, a, b):
    product = builder.binary_op(a, b, np.multiply)
    product.factors = a.data, b.data
    return product


def _fused(operation, builder, a, b):
    """The compiler contracts a float32 product and a sum into one operation, with one rounding."""
    for product in (b, a):
        if hasattr(product, "factors") and product.dtype == tl.float32:
            exact = np.multiply(*product.factors, dtype=np.float64)
            terms = (exact, b.data) if product is a else (a.data, exact)
            return TensorHandle(operation(*terms).astype(np.float32), tl.float32)
    return builder.binary_op(a, b, operation)


def _tf32(values):
    """The tensor cores ignore the last 13 bits."""
    return (np.ascontiguousarray(values).view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


def _dot(builder, a, b, total, precision, _):
    if precision.name == "IEEE":
        return TensorHandle(a.data @ b.data + total.data, total.dtype.scalar)
    assert precision.name == "TF32"
    a, b, total = _tf32(a.data).astype(np.float64), _tf32(b.data), total.data
    for start in range(0, len(b), 8):  # One instruction takes eight terms and rounds towards zero.
        exact = total + a[:, start : start + 8] @ b[start : start + 8]
        total = (exact.view(np.int64) & -(1 << 29)).view(np.float64).astype(np.float32)
    return TensorHandle(total, tl.float32)


def _load(builder, pointers, mask, other, *options, load=InterpreterBuilder.create_masked_load):
    """A masked load without `other` gives anything at all."""
    dtype = pointers.get_element_ty()
    # The interpreter also drops an `other` that is a single zero.
    if other is None and pointers.data.size > 1 and dtype in (tl.float32, tl.float64):
        kind = np.float32 if dtype == tl.float32 else np.float64
        other = TensorHandle(np.full(pointers.data.shape, np.nan, kind), dtype)
    return load(builder, pointers, mask, other, *options)


def _sum(reduction, tile, in_order=ReduceOps.sum):
    """A GPU adds across threads as a tree. numpy would add a large tile's rows one by one."""
    values, axis = tile.handle.data, reduction.axis
    if axis is None or values.shape[axis] <= _LONGEST_RUN:
        return in_order(reduction, tile)
    while values.shape[axis] > 1:
        values = np.add(*np.split(values, 2, axis))
    return reduction.to_tensor(values if reduction.keep_dims else values.squeeze(axis), tile.dtype)


@contextlib.contextmanager
def like_a_gpu():
    operations = {
        "create_log2": _log2,
        "create_exp2": _exp2,
        "create_fmul": _multiply,
        "create_fadd": lambda *operands: _fused(np.add, *operands),
        "create_fsub": lambda *operands: _fused(np.subtract, *operands),
        "create_dot": _dot,
        "create_masked_load": _load,
        # A GPU's minimum and maximum drop a NaN.
        "create_minnumf": lambda builder, a, b: builder.binary_op(a, b, np.fmin),
        "create_maxnumf": lambda builder, a, b: builder.binary_op(a, b, np.fmax),
    }
    with (
        mock.patch.multiple(InterpreterBuilder, **operations),
        mock.patch.object(ReduceOps, "sum", _sum),
    ):
        yield
