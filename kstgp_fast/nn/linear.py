"""The layer that goes where nn.Linear would."""

import torch
from torch import Tensor

from .._core import checks
from .._ops import calls
from ..backends.base import MethodChoice
from .base import Device, SummedModule
from .initial import CurveInit


class GPLinear(SummedModule):
    """``y[o] = gain * sum_i curve[o, i](x[i]) + bias[o]``, for x of shape ``(..., in_features)``.

    Args:
        num_points: control points per curve, from 1 to 64.
        domain: where the control points start. Inputs may leave it.
        mean: beyond its points a curve tends to their ``"linear"`` fit, or to ``"zero"``.
        tied: the curves of an input share their control_x and kernel: half the parameters.
        learn_kernel: train lengthscale, alpha and noise too, inside their bounds.
        method: ``"exact"``, ``"table"`` or ``"auto"``; see `choose_method`.
        gain: by default ``1 / sqrt(in_features)``, without which wide layers do not train.
        init: how the curves start.

    Attributes:
        input_columns: once inputs were pruned, the columns of the first data that remain.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        num_points: int = 6,
        *,
        bias: bool = True,
        domain: tuple[float, float] = (-1, 1),
        mean: str = "linear",
        tied: bool = False,
        learn_kernel: bool = False,
        method: str = "auto",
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
            learn_kernel=learn_kernel,
            init=init,
            device=device,
            dtype=dtype,
        )
        self.in_features, self.out_features = in_features, out_features
        self.input_columns: tuple[int, ...] | None = None
        self.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        return calls.layer(x, self.curve_parameters(), self.bias, self.call_options())

    def choose_method(self, x: Tensor) -> MethodChoice:
        """What `forward` does with x on the current backend, and why."""
        return calls.choose_method(x, self.curve_parameters(), self.call_options())

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {super().extra_repr()}"
