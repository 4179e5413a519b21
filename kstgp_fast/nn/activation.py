"""The layer that goes where nn.PReLU or nn.GELU would."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .._core import checks, hooks
from .._core.bases import FUNCTIONS, zero_at_infinity
from .._core.formulas import Elementwise
from .._core.neurons import Neurons, Parameters, best_projection
from .._ops import calls
from .._ops.layer import LayerOptions
from .base import CurveModule, Device
from .form import Default, named_among, value_of
from .initial import CurveInit, point_spacing
from .tracing import as_leaf

_SAMPLES = 513


def _sampled(function: Elementwise, x: Tensor) -> Tensor:
    y = function(x.float())  # A module's parameters are most likely float32.
    if not isinstance(y, Tensor) or y.shape != x.shape or not y.isfinite().all():
        raise ValueError("init must map a tensor to finite values of its shape, over the domain")
    return y.double()


@torch.no_grad()
def _fitted(function: Elementwise, layer: CurveModule) -> tuple[Neurons, float]:
    """Returns the curve nearest the function, and its largest error. A function may not pickle."""
    domain, points, mean = layer.domain, layer.num_points, layer.mean

    def grid(count: int) -> Tensor:
        ends = domain if count > 1 else (sum(domain) / 2,) * 2
        return torch.linspace(*ends, count, dtype=torch.float32, device="cpu").double()

    x, control_x, spacing = grid(_SAMPLES), grid(points), point_spacing(domain, points)
    y, anchors = _sampled(function, x), _sampled(function, control_x)
    ratio, alpha, noise = layer.kind.start
    kernels = [
        (scale * spacing, shape, noise)
        for scale in (ratio, 1.0, 2.5)
        for shape in (alpha, 0.3, 10.0)
    ]
    candidates = (
        Neurons(control_x[None, None], anchors[None, None], *x.new_tensor(kernel).view(3, 1, 1))
        for kernel in (kernels[:1] if layer.kind.is_rational else kernels)
    )
    weights = torch.full_like(x, 1 / _SAMPLES)
    curve = best_projection(candidates, x[None], y[None, None], weights, mean, enough=1e-7)
    return curve, (curve.at(x[None], mean) - y).abs().max().item()


def on_channels(
    per_channel: Callable[[Tensor, int], Tensor], x: Tensor, channels: int, dim: int, inplace: bool
) -> Tensor:
    """Calls ``per_channel(x, dim)``. A single channel takes in every element of any x."""
    if inplace:
        checks.float_tensor("x", x)
        saved = x.clone() if torch.is_grad_enabled() else x  # The backward pass reads it.
        return x.copy_(on_channels(per_channel, saved, channels, dim, inplace=False))
    if channels > 1:
        return per_channel(x, dim)
    checks.float_tensor("x", x)
    return per_channel(x[None], 0).squeeze(0)


class GPActivation(CurveModule):
    """A learned curve for each of the `num_features` channels along `dim`.

    With one feature the curve applies to every element of any input, as in nn.PReLU.

    Args:
        num_features: the number of channels.
        dim: the dimension of x that holds them.
        groups: the number of curves, each shared by a run of channels. By default each channel has
            its own.
        base: a fixed function that is added to the curves in the same pass: ``"gelu"``,
            ``"gelu_tanh"``, ``"silu"``, ``"relu"``, ``"tanh"`` or ``"identity"``. The curves then
            start at zero, so the layer starts as that function for every input.
        init: how the curves start. One of those names or an elementwise callable is fitted over
            `domain`; a CurveInit draws random curves. Without a base, the default is the identity
            plus a small random curve. With a function, the default kernel is ``"fitted"``.
        inplace: whether the result overwrites x, as in nn.ReLU. It costs a copy, and is for models
            that rely on it.
        num_points, domain, mean, kernel, learn_kernel, device, dtype: as in GPLinear.

    Example:
        >>> kg.GPActivation(4, dim=1, base="gelu")(torch.randn(2, 4, 9)).shape
        torch.Size([2, 4, 9])
    """

    _FORM: ClassVar = {"kernel": "_kernel", "mean": "mean", "base": "base"}
    # Released pickles have no such attributes of their own.
    base: str | None = None
    inplace = False

    def __init__(
        self,
        num_features: int,
        num_points: int = 6,
        *,
        dim: int = -1,
        groups: int | None = None,
        base: str | Default[Any] | None = Default(None),
        init: str | Elementwise | CurveInit | None = None,
        domain: tuple[float, float] = (-3, 3),
        mean: str | Default[str] = Default("linear"),
        kernel: str | Default[str] = Default("cauchy"),
        learn_kernel: bool = False,
        inplace: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        num_features = checks.integer("num_features", num_features)
        groups = num_features if groups is None else checks.integer("groups", groups)
        if num_features % groups:
            raise ValueError(f"groups must divide num_features={num_features}; got {groups}")
        named, function = named_among(base=base), value_of(base)
        if function is not None:
            checks.option("base", function, FUNCTIONS)
            init = torch.zeros_like if init is None else init
        near_identity = init is None
        is_shaped = init is not torch.zeros_like and (isinstance(init, str) or callable(init))
        if is_shaped and isinstance(kernel, Default):  # A free alpha follows a function closely.
            kernel = Default("fitted")
        if init is None:
            init = CurveInit(slope_sd=0)
        elif isinstance(init, str):
            checks.option("init", init, FUNCTIONS)
            init = FUNCTIONS[init]
        elif isinstance(init, type) or not (callable(init) or isinstance(init, CurveInit)):
            raise TypeError(f"init must be a name, a function or a CurveInit; got {init!r}")
        super().__init__(
            (groups,),
            num_points,
            domain=domain,
            mean=mean,
            tied=False,
            kernel=kernel,
            learn_kernel=learn_kernel,
            init=init if isinstance(init, CurveInit) else None,
            device=device,
            dtype=dtype,
        )
        self.num_features, self.groups, self.base = num_features, groups, function
        self.dim, self.inplace = checks.integer("dim", dim, None), bool(inplace)
        self._named |= named
        self._near_identity = near_identity
        self._start = _fitted(init, self) if callable(init) else None
        self.reset_parameters()

    @property
    def init_error(self) -> float | None:
        """The largest gap, over the domain, between the starting curve and its function."""
        return None if self._start is None else self._start[1]

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Returns to the starting function, or draws new curves."""
        if self._start is None or self.control_y.is_meta:
            super().reset_parameters()
            if self._near_identity:
                self.control_y.add_(self.control_x)
            return
        curve = Neurons._make(
            tensor.cpu() for tensor in self._start[0]
        )  # A load may have moved it.
        if curve.control_x.shape[-1] != self.num_points:  # The layer was refined since.
            self._start = _fitted(lambda x: curve.at(x.double()[None], self.mean)[0, 0], self)
            curve = self._start[0]
        self.record_form()
        self.spacing.fill_(point_spacing(self.domain, self.num_points))
        self.control_x.copy_(curve.control_x[0])
        self.control_y.copy_(curve.control_y[0])
        self.set_kernel(*(setting[0] for setting in curve[2:]))

    def curve_inputs(self, x: Tensor) -> Tensor:
        if self.groups == 1:
            return x.reshape(-1, 1)
        return x.movedim(self.dim, 0).reshape(self.groups, -1).T

    def channel_parameters(self) -> Parameters:
        """`call_parameters`, with a group's curve repeated for each of its channels."""
        parameters, sharing = self.call_parameters(), self.num_features // self.groups
        if sharing == 1:
            return parameters
        # In 16 bits, each channel's gradient would be rounded before the group's are added up.
        dtype = checks.compute_dtype(self.control_y.dtype)
        repeated = (
            t if t is None else t.to(dtype).repeat_interleave(sharing, 0) for t in parameters
        )
        return cast(Parameters, tuple(repeated))

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Proxy):
            return as_leaf(self, x)

        def per_channel(x: Tensor, dim: int) -> Tensor:
            options = LayerOptions(self.mean, "exact", 1.0, dim, base=self.base or "none")
            return calls.layer(x, self.channel_parameters(), None, options)

        return on_channels(per_channel, x, self.num_features, self.dim, self.inplace)

    def extra_repr(self) -> str:
        groups = "" if self.groups == self.num_features else f", groups={self.groups}"
        base = "" if self.base is None else f", base={self.base!r}"
        options = f"dim={self.dim}{groups}{base}" + ", inplace=True" * self.inplace
        return f"{self.num_features}, {super().extra_repr()}, {options}"


class WithCurves(nn.Module):
    """Computes ``function(x) + curves(x)``, for a function that no fused base computes."""

    # Released pickles have no such attributes of their own.
    inplace, _base_is_named = False, True

    def __init__(
        self, function: nn.Module, curves: GPActivation, inplace: bool, base_is_named: bool
    ) -> None:
        super().__init__()
        self.function, self.curves = function, curves
        self.inplace, self._base_is_named = inplace, base_is_named

    def forward(self, x: Tensor) -> Tensor:
        # Each part gets a copy of x, which it may keep for its backward pass or overwrite.
        y: Tensor = zero_at_infinity(self.curves(zero_at_infinity(x, x)), x)
        y = y + self.function(x.clone())
        return x.copy_(y) if self.inplace else y

    def follow(self, state: Mapping[str, Any], prefix: str) -> None:
        """Becomes its curves alone, if the state is that of an activation without the function."""
        if f"{prefix}control_y" not in state and not isinstance(
            state.get(f"{prefix}curves"), Tensor
        ):
            return
        if self._base_is_named:
            raise ValueError(
                f"the state of {prefix[:-1]} does not keep its {type(self.function).__name__} as "
                "the base, but the layer was built with base='auto'. Leave that option out, and "
                "the layer takes the state's."
            )
        curves, inplace = self.curves, self.inplace
        hooks.share_hooks(self, curves)
        self.__class__, self.__dict__ = type(curves), vars(curves)  # type: ignore[assignment]
        self.inplace = inplace

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        self.follow(state_dict, prefix)
        owner = nn.Module if isinstance(self, WithCurves) else type(self)
        owner._load_from_state_dict(self, state_dict, prefix, *others)
