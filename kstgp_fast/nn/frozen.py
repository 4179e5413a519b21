"""Inference modules: the solve is done once, and its curves are all that is kept."""

import copy
import functools
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .._core import checks, formulas, hooks
from .._core.casts import keeping_32_bits, keeping_dtype
from .._core.curves import (
    ALPHA,
    CENTRES,
    LENGTHSCALE,
    LEVEL,
    SLOPE,
    Spec,
    curves_shape,
    point_count,
)
from .._core.kernels import FITTED, KERNELS, Kernel, with_free_alpha
from .._core.neurons import Neurons
from .._ops import calls
from .._ops.solved_layer import SolvedOperands, SolvedOptions
from ..backends import backend_for
from .activation import GPActivation, on_channels
from .base import CurveModule, check_model, check_whole
from .conv import GPConv
from .form import Form, FormedModule, is_form_key
from .linear import GPLinear
from .members import GPLinearMembers
from .network import KSTNetwork
from .summed import SummedModule
from .tracing import as_leaf

# Rounded to float32, solved weights change a curve by up to about 1e-7 / noise of its size.
_LEAST_FLOAT32_NOISE = 5e-4

_UNDER_64_BITS = (torch.float32, *checks.HALF_DTYPES)


class FrozenModule(FormedModule):
    """Holds solved curves, which keep as many bits as they need whatever the model is cast to."""

    # The mean and the gain are in the curves. "line" says that they are a basis with the linear
    # mean, so that products can leave one of them out.
    _FORM: ClassVar = {
        "kernel": "_kernel",
        "tied": "tied",
        "float64": "_needs_float64",
        "line": "_has_line",
    }
    _ANCHOR = "curves"
    curves: Tensor
    mix: Tensor | None  # A tied layer's coefficients. State dicts have this name for them.
    bias: Tensor | None  # It is None where the curves' levels hold the bias.
    # Released pickles have no such attributes of their own.
    _kernel, _needs_float64, _has_line = FITTED.name, False, False
    base: str | None = None  # an activation's

    def __init__(
        self, layer: CurveModule, neurons: Neurons, bias: Tensor | None, spec: Spec
    ) -> None:
        super().__init__()
        dtype, tied = checks.compute_dtype(neurons.control_y.dtype), spec.layout == "tied"
        neurons = Neurons._make(tensor.detach().to(dtype).resolve_neg() for tensor in neurons)
        bias = None if bias is None else bias.detach().to(dtype, copy=True)
        solved = backend_for(neurons.control_y.device).solve_layer(neurons, bias, spec)
        self.layout, self.method, self._kernel = spec.layout, spec.method, spec.kernel.name
        self._has_line = tied and spec.mean == "linear"
        self._named, self._form_without_record = layer._named, layer._form_without_record
        if dtype == torch.float64 and not neurons.noise.is_meta:
            self._needs_float64 = bool((neurons.noise < _LEAST_FLOAT32_NOISE).any())
        self.register_buffer("curves", solved.curves)
        self.register_buffer("mix", neurons.control_y.clone() if tied else None)
        self.register_buffer("bias", solved.bias)
        self.record_form()
        self.eval()

    @property
    def kernel(self) -> str:
        return self._kernel

    @property
    def kind(self) -> Kernel:
        return KERNELS[self._kernel]

    @property
    def tied(self) -> bool:
        return self.layout == "tied"

    def _control_shape(self) -> tuple[int, int, int]:
        inputs, outputs, points = checks.solved_curves(self.curves)
        return outputs if self.mix is None else len(self.mix), inputs, points

    def _has_shape_of(self, state: Mapping[str, Any], prefix: str) -> bool:
        shapes = [curves_shape(self._control_shape(), layout) for layout in ("summed", "tied")]
        return getattr(state.get(f"{prefix}curves"), "shape", shapes[0]) in shapes

    def _stated_form(self, state: Mapping[str, Any], prefix: str, recorded: Form | None) -> Form:
        form, curves = recorded or {}, state.get(f"{prefix}curves")
        if not isinstance(curves, Tensor):
            return form
        if recorded is None:  # It does not tell its kernel's noise, so float64 has to stay.
            form = {"tied": f"{prefix}mix" in state, "float64": curves.dtype == torch.float64}
            form["line"] = form["tied"] and not curves.is_meta and bool(curves[:, SLOPE].any())
            form |= self._form_without_record
        elif form["float64"] and curves.dtype != torch.float64:
            raise ValueError(
                f"the state's {prefix}curves need float64, but were rounded to {curves.dtype}. "
                "Load the state as it was saved, and cast the model."
            )
        if not curves.is_meta:
            # A learned alpha, or an average of states, is 1 only up to rounding.
            if ((curves[:, ALPHA] - 1).abs() > 1e-6).any():
                form["kernel"] = with_free_alpha(form.get("kernel"))
            elif "kernel" in self._named:
                form["kernel"] = self.kernel
        return form

    def _change(self, option: str, value: Any, state: Mapping[str, Any], prefix: str) -> None:
        if option == "tied":
            shape, self.layout = self._control_shape(), "tied" if value else "summed"
            unfilled = functools.partial(self.curves.new_full, fill_value=math.nan)
            self.curves = unfilled(curves_shape(shape, self.layout))
            self.mix = unfilled(shape) if value else None
            self.bias = unfilled(shape[:1]) if f"{prefix}bias" in state else None
            self.record_form()
        elif option != "float64":
            super()._change(option, value, state, prefix)
        elif value:  # The other way round, float64 does no harm.
            self.double()._needs_float64 = True

    def _follow_unrecorded_load(self) -> None:
        self.follow({name: t for name, t in self.named_buffers() if not is_form_key(name)}, "")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "FrozenModule":
        super()._apply((keeping_dtype if self._needs_float64 else keeping_32_bits)(fn), recurse)
        return self

    def arrays(self, *, compact: bool = False) -> dict[str, Tensor]:
        """Every curve's numbers, ``(outputs, inputs)`` and for the last two ``(..., n)``::

        level + slope * (x - centres[0]) + sum_j weights[j] * k(x, centres[j])

        The layer's gain is in them, and its bias is in the level of the first input's curves.
        An activation's `base` is not.

        With `compact`, a tied layer gives what its outputs share only once: the lengthscale,
        alpha and centres then have 1 for `outputs`, and so broadcast in the same formula.
        """
        if compact and self.mix is None:
            raise ValueError("only a tied layer has a compact form")
        fields, points = self.curves.permute(2, 0, 1).clone(), point_count(self.curves)
        if self.mix is not None:
            linear = [LEVEL, SLOPE, *range(CENTRES + points, CENTRES + 2 * points)]
            wide = formulas.solve_dtype(fields)
            mixed = torch.einsum("oij,jif->oif", self.mix.to(wide), fields[..., linear].to(wide))
            fields = fields[:1].repeat(len(self.mix), 1, 1)
            fields[..., linear] = mixed.to(fields.dtype)
        if self.bias is not None:
            fields[:, 0, LEVEL] += self.bias
        head = {"level": LEVEL, "slope": SLOPE, "lengthscale": LENGTHSCALE, "alpha": ALPHA}
        centres, weights = fields[..., CENTRES:].chunk(2, -1)
        found = {name: fields[..., index] for name, index in head.items()}
        found |= {"centres": centres, "weights": weights}
        if not compact:
            return found
        shared = ("lengthscale", "alpha", "centres")
        return {name: (t[:1] if name in shared else t).clone() for name, t in found.items()}

    def _evaluate(
        self,
        x: Tensor,
        dim: int | None = None,
        patches: tuple[int, ...] | None = None,
        members: int = 0,
    ) -> Tensor:
        # nn.Module's attribute fallback would cost a single row a tenth of its time.
        buffers: dict[str, Any] = self._buffers
        if not torch.compiler.is_compiling() and buffers["curves"] is not self._placed[0]:
            self._notice_unrecorded_load()
        if self._needs_float64 and getattr(x, "dtype", None) in _UNDER_64_BITS:
            y = self._evaluate(x.double(), dim, patches, members)
            return y.to(x.dtype if dim is not None else calls.autocast_dtype(x) or x.dtype)
        operands = SolvedOperands(x, buffers["curves"], buffers["mix"], buffers["bias"])
        base, mean = self.base or "none", "linear" if self._has_line else "zero"
        options = SolvedOptions(self.method, dim, patches, self._kernel, "off", base, mean, members)
        return calls.solved_layer(operands, options)

    def extra_repr(self) -> str:
        return (
            f"num_points={point_count(self.curves)}, layout={self.layout!r}, kernel={self.kernel!r}"
        )


def _summed(layer: SummedModule) -> tuple[Neurons, Tensor | None, Spec]:
    layout = "tied" if layer.tied else "summed"
    spec = Spec(layout, layer.mean, layer.method, layer.gain, kernel=layer.kind)
    return Neurons.of(layer.call_parameters()), layer.bias, spec


class FrozenLinear(FrozenModule):
    def __init__(self, layer: GPLinear) -> None:
        super().__init__(layer, *_summed(layer))
        self.in_features, self.out_features = layer.in_features, layer.out_features

    def forward(self, x: Tensor) -> Tensor:
        return as_leaf(self, x) if isinstance(x, Proxy) else self._evaluate(x)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {super().extra_repr()}"


class FrozenMembers(FrozenModule):
    offsets: Tensor | None  # each member's bias

    def __init__(self, layer: GPLinearMembers) -> None:
        neurons, bias, spec = _summed(layer)
        super().__init__(layer, neurons, None, spec)
        self.members = layer.members
        self.register_buffer(
            "offsets", None if bias is None else bias.detach().to(self.curves, copy=True)
        )
        self.record_form()

    def forward(self, x: Tensor) -> Tensor:
        y = self._evaluate(x, members=self.members)
        return y if self.offsets is None else y + self.offsets[:, None].to(y.dtype)


class FrozenConv(FrozenModule):
    def __init__(self, layer: GPConv) -> None:
        super().__init__(layer, *_summed(layer))
        self.geometry = layer.geometry()

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Proxy):
            return as_leaf(self, x)
        y = self._evaluate(self.geometry.images(x), None, self.geometry.patches())
        return self.geometry.result(y, x)


class FrozenActivation(FrozenModule):
    _FORM: ClassVar = {"kernel": "_kernel", "base": "base", "float64": "_needs_float64"}
    inplace = False  # Released pickles have no such attribute of their own.

    def __init__(self, layer: GPActivation) -> None:
        neurons = Neurons._make(
            tensor[:, None] for tensor in Neurons.of(layer.channel_parameters())
        )
        spec = Spec("channels", layer.mean, "exact", 1.0, kernel=layer.kind)
        super().__init__(layer, neurons, None, spec)
        self.num_features, self.dim, self.base = layer.num_features, layer.dim, layer.base
        self.inplace = layer.inplace

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Proxy):
            return as_leaf(self, x)
        return on_channels(self._evaluate, x, self.num_features, self.dim, self.inplace)


def _frozen(name: str, module: nn.Module) -> nn.Module | None:
    """The frozen form of one of this package's modules."""
    forms: dict[type, Callable[..., nn.Module]] = {
        GPLinear: FrozenLinear,
        GPLinearMembers: FrozenMembers,
        GPConv: FrozenConv,
        GPActivation: FrozenActivation,
        KSTNetwork: lambda network: nn.Sequential(
            OrderedDict(inner=freeze(network.inner), outer=freeze(network.outer))
        ),
    }
    kind = next((kind for kind in forms if isinstance(module, kind)), None)
    if kind is None:
        return None
    if type(module).forward is not kind.forward or hooks.has_forward_hooks(module):  # type: ignore[attr-defined]
        if not isinstance(module, CurveModule):
            return None  # The network keeps its own forward, over frozen layers.
        raise TypeError(
            f"cannot freeze {name or 'the layer'}: its own forward method or its forward hooks "
            "would be lost"
        )
    return forms[kind](module)


def freeze(model: nn.Module) -> nn.Module:
    """Copies a model for inference, with every layer of curves solved once.

    The copy is in eval mode and has nothing to train, though gradients pass through to its input.
    Later changes to `model` do not reach it.

    Args:
        model: any module.

    Returns:
        The frozen copy.

    Example:
        >>> layer, x = kg.GPLinear(5, 3), torch.rand(8, 5)
        >>> torch.testing.assert_close(kg.freeze(layer)(x), layer(x))
    """
    check_model(model)
    check_whole("freeze", model)
    # deepcopy takes what it finds in its memo, which also keeps shared layers shared.
    memo: dict[int, object] = {}
    with torch.inference_mode(False), torch.no_grad():
        for name, module in model.named_modules():
            if id(module) not in memo and (frozen := _frozen(name, module)) is not None:
                memo[id(module)] = frozen
                for child, layer in frozen.named_children():
                    memo.setdefault(id(getattr(module, child)), layer)
        result = copy.deepcopy(model, memo)
    # Copying a TransformerDecoderLayer hides its activation module behind a plain ReLU.
    for module in model.modules():
        if isinstance(module, nn.TransformerDecoderLayer) and "activation" not in vars(module):
            vars(memo[id(module)]).pop("activation", None)
    return result.eval().requires_grad_(False)
