"""The layer that goes where nn.Linear would."""

import torch
from torch import Tensor
from torch.fx import Proxy

from .._core import checks
from .._ops import calls
from ..backends.base import MethodChoice
from .base import Device
from .form import Default
from .initial import CurveInit
from .summed import SummedModule
from .tracing import as_leaf


class GPLinear(SummedModule):
    """A layer with a learned curve in place of each weight of nn.Linear.

    It computes ``y[o] = gain * sum_i curve[o, i](x[i]) + bias[o]``, from ``(..., in_features)`` to
    ``(..., out_features)``.

    Args:
        in_features: the size of x's last dimension.
        out_features: the size of the output's.
        num_points: the control points of each curve, from 1 to 64.
        bias: whether the output has one.
        domain: where the control points start. Inputs may leave it.
        mean: beyond its points a curve tends to their ``"linear"`` fit, or to ``"zero"``.
        tied: the curves of an input share their control_x and kernel. The layer is then features
            and a matrix product, which is far faster and has half the parameters.
        kernel: ``"cauchy"`` fixes alpha at 1, which needs no logarithm or exponential, and starts
            every curve from a lengthscale and a noise that depend on no seed. ``"fitted"`` fits
            each curve's lengthscale, alpha and noise to its first points.
        learn_kernel: train the kernel's settings too, inside their bounds. The default kernel is
            then ``"fitted"``.
        method: ``"exact"``, ``"table"`` or ``"auto"``; see `choose_method`. It is for curves with
            their own points, so a layer that names it is not tied by default.
        gain: by default ``1 / sqrt(in_features)``, without which wide layers do not train.
        init: how the curves start.
        device, dtype: as in torch's layers.

    Attributes:
        input_columns: once inputs were pruned, the columns of the first data that remain.

    Example:
        >>> kg.GPLinear(5, 3)(torch.rand(8, 5)).shape
        torch.Size([8, 3])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        num_points: int = 6,
        *,
        bias: bool = True,
        domain: tuple[float, float] = (-1, 1),
        mean: str | Default[str] = Default("linear"),
        tied: bool | Default[bool] = Default(True),
        kernel: str | Default[str] = Default("cauchy"),
        learn_kernel: bool = False,
        method: str | Default[str] = Default("auto"),
        gain: float | None = None,
        init: CurveInit | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        in_features = checks.integer("in_features", in_features)
        out_features = checks.integer("out_features", out_features)
        super().__init__(
            out_features,
            in_features,
            bias,
            method,
            gain,
            num_points=num_points,
            domain=domain,
            mean=mean,
            tied=tied,
            kernel=kernel,
            learn_kernel=learn_kernel,
            init=init,
            device=device,
            dtype=dtype,
        )
        self.in_features, self.out_features = in_features, out_features
        self.input_columns: tuple[int, ...] | None = None
        self.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Proxy):
            return as_leaf(self, x)
        return calls.layer(x, self.call_parameters(), self._parameter("bias"), self.call_options())

    def choose_method(self, x: Tensor) -> MethodChoice:
        """Says what `forward` does with x on the current backend, and why.

        Args:
            x: an input of the layer.

        Returns:
            The choice, with its ``method`` and ``reason``.

        Example:
            >>> kg.GPLinear(5, 3).choose_method(torch.rand(8, 5)).method
            'tied'
        """
        return calls.choose_method(x, self.call_parameters(), self.call_options())

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {super().extra_repr()}"
