"""The layer as torch.library operators, for whatever traces or compiles it.

Anyone can call an operator, so each checks its operands again before a kernel sees them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import checks
from .._core.curves import LAYOUTS, MEANS, METHODS, Neurons, Spec, field_count
from ..backends import backend_for

_OPERANDS = (
    "Tensor x, Tensor control_x, Tensor control_y, Tensor lengthscale, Tensor alpha, Tensor noise, "
    "Tensor? bias, str layout, str mean, str method, float gain"
)
_library = torch.library.Library("kstgp_fast", "FRAGMENT")


def define(name: str, signature: str, run: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    """Registers ``kstgp_fast::<name>``. `shapes` stands in for `run` where tensors are fake."""
    _library.define(name + signature, tags=torch.Tag.pt2_compliant_tag)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kstgp_fast::{name}", shapes, lib=_library)
    return getattr(torch.ops.kstgp_fast, name).default


def expect(name: str, tensor: Tensor, shape: Sequence[int], like: Tensor) -> None:
    checks.float_tensor(name, tensor)
    if (tuple(tensor.shape), tensor.dtype, tensor.device) != (
        tuple(shape),
        like.dtype,
        like.device,
    ):
        raise ValueError(
            f"{name} must be {like.dtype} of shape {tuple(shape)} on {like.device}; "
            f"got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
        )


def check_neurons(neurons: Neurons, spec: Spec) -> tuple[int, int, int]:
    """Checks a layer's parameters and options, and returns the shape of its curves."""
    for name, allowed in (("layout", LAYOUTS), ("mean", MEANS), ("method", METHODS)):
        checks.option(name, getattr(spec, name), allowed)
    control_y, tied = neurons.control_y, spec.layout == "tied"
    if control_y.dim() != 3 or control_y.dtype not in (torch.float32, torch.float64):
        raise ValueError("control_y must have three dimensions and be float32 or float64")
    outputs, inputs, points = control_y.shape
    checks.point_limit("control_y", points)
    own = (1 if tied else outputs, inputs, points)
    for name, tensor in zip(Neurons._fields, neurons, strict=True):
        checks.float_tensor(name, tensor)
        if name != "control_y":
            shape = own if name == "control_x" else own[:2]
            expect(name, tensor, checks.broadcast_to_rank(name, tensor, shape).shape, control_y)
    return inputs, field_count(points), points if tied else outputs


class _Call:
    """An operator's checked operands, and the shapes of its results."""

    def __init__(self, x: Tensor, *operands: object) -> None:
        self.x = x
        self.neurons = Neurons._make(operands[:5])
        self.bias: Tensor | None = operands[5]  # type: ignore[assignment]
        self.spec = Spec._make(operands[6:])
        self.curves_shape = check_neurons(self.neurons, self.spec)
        checks.float_tensor("x", x)
        control_y, layout = self.neurons.control_y, self.spec.layout
        if (control_y.dtype, control_y.device) != (checks.compute_dtype(x.dtype), x.device):
            raise ValueError(
                f"x is {x.dtype} on {x.device}, but control_y is {control_y.dtype} on "
                f"{control_y.device}"
            )
        outputs, inputs, _ = control_y.shape
        if self.bias is not None:
            expect("bias", self.bias, (outputs,), control_y)

        channels = layout == "channels"
        fits = x.dim() == 2 + channels and x.shape[1] == (outputs if channels else inputs)
        if not fits or (channels and inputs != 1) or (self.bias is not None and inputs == 0):
            raise ValueError(
                f"x of shape {tuple(x.shape)} does not fit a {layout} layer whose control_y has "
                f"shape {tuple(control_y.shape)}"
            )
        self.y_shape = x.shape if channels else (x.shape[0], outputs)

    def check_backward(self, grad: Tensor, curves: Tensor, wanted: Sequence[bool]) -> None:
        expect("grad", grad, self.y_shape, self.x)
        expect("curves", curves, self.curves_shape, self.neurons.control_y)
        if len(wanted) != 7 or (wanted[6] and self.bias is None):
            raise ValueError(f"wanted must have a flag for each of the 7 tensors; got {wanted}")


_passed: set[tuple[object, ...]] = set()


def _check_once(check: Callable[..., object], *operands: Any) -> None:
    """A compiled graph repeats its calls, and the checks read nothing but this description."""
    described = [
        (o.shape, o.dtype, o.device, o.layout) if isinstance(o, Tensor) else o for o in operands
    ]
    if (key := (check, *described)) not in _passed:
        check(*operands)
        if len(_passed) >= 4096:
            _passed.clear()
        _passed.add(key)


def _layer(x: Tensor, *operands: Any) -> tuple[Tensor, Tensor]:
    _check_once(_layer_shapes, x, *operands)
    neurons, spec = Neurons._make(operands[:5]), Spec._make(operands[6:])
    with torch.no_grad():
        return backend_for(x.device).forward(x, neurons, operands[5], spec)


def _layer_shapes(x: Tensor, *operands: object) -> tuple[Tensor, Tensor]:
    call = _Call(x, *operands)
    return x.new_empty(call.y_shape), call.neurons.control_y.new_empty(call.curves_shape)


def _layer_backward(
    grad: Tensor, curves: Tensor, wanted: list[bool], x: Tensor, *operands: Any
) -> list[Tensor]:
    _check_once(_layer_backward_shapes, grad, curves, tuple(wanted), x, *operands)
    neurons, spec = Neurons._make(operands[:5]), Spec._make(operands[6:])
    with torch.no_grad():
        grads = backend_for(x.device).backward(grad, x, neurons, curves, spec, wanted)
    return [found for found in grads if found is not None]


def _layer_backward_shapes(
    grad: Tensor, curves: Tensor, wanted: list[bool], x: Tensor, *operands: object
) -> list[Tensor]:
    call = _Call(x, *operands)
    call.check_backward(grad, curves, wanted)
    tensors = zip((x, *call.neurons, call.bias), wanted, strict=True)
    return [t.new_empty(t.shape) for t, want in tensors if want and t is not None]


layer = define("layer", f"({_OPERANDS}) -> (Tensor, Tensor)", _layer, _layer_shapes)
layer_backward = define(
    "layer_backward",
    f"(Tensor grad, Tensor curves, bool[] wanted, {_OPERANDS}) -> Tensor[]",
    _layer_backward,
    _layer_backward_shapes,
)
