"""A pass of curves with their own points on the CPU, solve and all, in one native call."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.curves import Grads, Kept, Spec, curves_shape, plan_bytes
from .._core.neurons import Neurons, Parameters
from .compiled import address, dense
from .extension import native


class LayerCall:
    """A WholePass in the layout "summed" or "channels"."""

    def __init__(
        self, spec: Spec, x_shape: torch.Size, shape: torch.Size, dtype: torch.dtype, target: int
    ) -> None:
        outputs, inputs, points = shape
        inner = x_shape[2] if spec.layout == "channels" else 1
        self._shape = native.LayerShape(
            native.Dtype.float32 if dtype == torch.float32 else native.Dtype.float64,
            native.Layout.__members__[spec.layout],
            native.Method.__members__[spec.method],
            spec.kernel.is_rational,
            *(x_shape[0] * inner, inputs, outputs, inner, points),
            spec.mean == "linear",
            spec.gain,
            native.Base.__members__[spec.base],
        )
        self.is_fused = native.cpu_fuses(self._shape, target)  # It then stores no curves.
        self._y_shape = tuple(x_shape) if spec.layout == "channels" else (x_shape[0], outputs)
        self._curves_shape = curves_shape(shape, spec.layout)
        keeps_plans = spec.keeps and not self.is_fused and native.cpu_may_table(self._shape, target)
        self._plan_bytes = plan_bytes(x_shape[0], inputs, points) if keeps_plans else 0
        self._dtype, self._target, self._full_shapes = dtype, target, spec.full_shapes

    def forward(self, given: Sequence[Any]) -> tuple[Tensor, Kept]:
        x, like, operands = given[0], given[2], self._operands(given)
        y = like.new_empty(*self._y_shape)  # torch reads separate sizes more quickly than a tuple.
        curves = None if self.is_fused else like.new_empty(*self._curves_shape)
        plans = like.new_empty(self._plan_bytes, dtype=torch.uint8) if self._plan_bytes else None
        is_valid = native.cpu_layer(
            self._shape,
            [0 if t is None else t.data_ptr() for t in operands],
            y.data_ptr(),
            (address(curves), address(plans), self._plan_bytes),
            self._target,
            torch.get_num_threads(),
        )
        if not is_valid:
            checks.kernel_values(*Neurons.of(given[1:6])[2:])
        return y if x.dtype is self._dtype else y.to(x.dtype), Kept(curves, plans)

    def backward(
        self, grad: Tensor, given: Sequence[Any], kept: Sequence[Any], wanted: Sequence[bool]
    ) -> Grads:
        x, like, operands = given[0], given[2], self._operands((*given[:6], None))
        grads = [
            torch.empty_like(t) if want and t is not None else None
            for t, want in zip(operands, wanted)  # noqa: B905 - A keyword makes zip slow.
        ]
        if wanted[6]:
            grads[6] = like.new_empty(like.shape[0])
        grad, (curves, plans) = dense(grad, self._dtype), kept[:2]
        curves = curves if curves is None else curves.contiguous()
        plans = plans if plans is None else plans.contiguous()
        native.cpu_layer_backward(
            self._shape,
            [0 if t is None else t.data_ptr() for t in operands],
            grad.data_ptr(),
            (address(curves), address(plans), 0 if plans is None else plans.numel()),
            [0 if t is None else t.data_ptr() for t in grads],
            self._target,
            torch.get_num_threads(),
        )
        if self._full_shapes and x.dtype is self._dtype:
            return grads
        return [
            found if found is None or own is None else found.sum_to_size(own.shape).to(own.dtype)
            for found, own in zip(grads, (*given[:6], None), strict=True)
        ]

    def sample_backward(
        self, grad: Tensor, x: Tensor, parameters: Parameters, wanted: Sequence[bool]
    ) -> Grads:
        """`Backend.sample_backward`, where this call is one sample's and is fused."""
        like, operands = parameters[1], self._operands((x, *parameters, None))
        shapes = [x.shape[1:], *[like.shape] * 2, *[like.shape[:2]] * 3, like.shape[:1]]
        # malloc gives two blocks of this size back to the system after each step, and keeps one.
        # Fresh pages would cost more than the arithmetic.
        points = iter(like.new_empty(wanted[1] + wanted[2], len(x), *like.shape))
        grads = [
            (next(points) if index in (1, 2) else like.new_empty(len(x), *shape)) if want else None
            for index, (shape, want) in enumerate(zip(shapes, wanted, strict=True))
        ]
        grad = grad.contiguous()
        native.cpu_layer_sample_backward(
            self._shape,
            len(x),
            [*map(address, operands)],
            grad.data_ptr(),
            [*map(address, grads)],
            self._target,
            torch.get_num_threads(),
        )
        return grads

    def _operands(self, tensors: Sequence[Any]) -> list[Tensor | None]:
        """The operands as LayerTensors in csrc/args.h describes them."""
        if not self._full_shapes or tensors[0].dtype is not self._dtype:
            full, has_alpha = Neurons.of(tensors[1:6]).expanded(), tensors[4] is not None
            parameters = (*full[:3], full.alpha if has_alpha else None, full.noise)
            tensors = (tensors[0].to(self._dtype), *parameters, tensors[6])
        return [t if t is None else t.contiguous() for t in tensors]


layer_call = functools.lru_cache(4096)(LayerCall)
