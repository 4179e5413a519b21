"""What every layer of curves has: control points, a kernel per neuron, and their initialisation."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .. import checks
from ..curves import MAX_POINTS, MEANS
from . import kernel_fit
from .initial import CurveInit, draw_neurons, point_spacing
from .kernel_fit import KERNEL_NAMES

Device = torch.device | str | int | None


def _checked_domain(domain: Any) -> tuple[float, float]:
    try:
        low, high = domain
    except (TypeError, ValueError):
        raise TypeError(f"domain must be a pair (low, high); got {domain!r}") from None
    low, high = checks.real("domain[0]", low), checks.real("domain[1]", high)
    if low >= high:
        raise ValueError(f"domain must have low < high; got {domain!r}")
    return low, high


class CurveModule(nn.Module):
    """Curves of any batch shape. With `tied`, those along its first dimension share all but y.

    Attributes:
        control_x, control_y: the trained control points.
        lengthscale, alpha, noise: each neuron's kernel. They are buffers; with `learn_kernel` they
            are computed from the parameters ``raw_lengthscale``, ``raw_alpha`` and ``raw_noise``,
            which keeps them inside their bounds.
        spacing: the unit of the lengthscale's prior and bounds, along the last batch dimension.
    """

    spacing: Tensor

    def __init__(
        self,
        batch: tuple[int, ...],
        num_points: int,
        *,
        domain: tuple[float, float],
        mean: str,
        tied: bool,
        learn_kernel: bool,
        init: CurveInit | None,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        checks.option("mean", mean, MEANS)
        if dtype is not None and dtype not in checks.FLOAT_DTYPES:
            raise TypeError(f"dtype must be float32, float64, float16 or bfloat16; got {dtype}")
        if init is not None and not isinstance(init, CurveInit):
            raise TypeError(f"init must be a CurveInit; got {type(init).__name__}")
        self.num_points = checks.integer("num_points", num_points, 1, MAX_POINTS)
        self.domain = _checked_domain(domain)
        self.mean, self.tied, self.learn_kernel = mean, bool(tied), bool(learn_kernel)
        self.init = init or CurveInit()

        def empty(*shape: int) -> Tensor:
            return torch.empty(shape, device=device, dtype=dtype)

        own = (1, *batch[1:]) if tied else batch
        self.control_x = nn.Parameter(empty(*own, self.num_points))
        self.control_y = nn.Parameter(empty(*batch, self.num_points))
        for name in KERNEL_NAMES:
            if learn_kernel:
                self.register_parameter(f"raw_{name}", nn.Parameter(empty(*own)))
            else:
                self._buffers[name] = empty(*own)  # register_buffer refuses a property's name.
        self.register_buffer("spacing", empty(batch[-1]))

    @property
    def lengthscale(self) -> Tensor:
        setting = self._kernel_setting(0)
        return setting * self.spacing if self.learn_kernel else setting

    @property
    def alpha(self) -> Tensor:
        return self._kernel_setting(1)

    @property
    def noise(self) -> Tensor:
        return self._kernel_setting(2)

    def _kernel_setting(self, index: int) -> Tensor:
        name = KERNEL_NAMES[index]
        if self.learn_kernel:
            return kernel_fit.from_unbounded(getattr(self, f"raw_{name}"), index)
        return self._buffers[name]  # type: ignore[return-value]

    def curve_parameters(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """control_x, control_y, lengthscale, alpha and noise, as the functions take them."""
        return self.control_x, self.control_y, self.lengthscale, self.alpha, self.noise

    @torch.no_grad()
    def set_kernel(self, lengthscale: Tensor, alpha: Tensor, noise: Tensor) -> None:
        """Stores new kernel settings. With `learn_kernel` they are moved inside the bounds."""
        settings = (lengthscale, alpha, noise)
        for name, value in zip(KERNEL_NAMES, settings, strict=True):
            checks.float_tensor(name, value)
            checks.broadcast_to_rank(name, value, self.control_x.shape[:-1])
        checks.kernel_values(*settings)
        for index, (name, value) in enumerate(zip(KERNEL_NAMES, settings, strict=True)):
            if self.learn_kernel:
                relative = value / self.spacing.to(value) if index == 0 else value
                getattr(self, f"raw_{name}").copy_(kernel_fit.to_unbounded(relative, index))
            else:
                getattr(self, name).copy_(value)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws new control points and fits each neuron's kernel to them."""
        if self.control_y.is_meta:
            return
        own, sharing = self.control_x.shape[:-1], len(self.control_y) if self.tied else 1
        control_x, control_y, kernels = draw_neurons(
            self.init,
            (math.prod(own), sharing, self.num_points),
            self.domain,
            self.mean,
            checks.compute_dtype(self.control_y.dtype),
        )
        self.spacing.fill_(point_spacing(self.domain, self.num_points))
        self.control_x.copy_(control_x.view_as(self.control_x))
        self.control_y.copy_(control_y.transpose(0, 1).reshape_as(self.control_y))
        self.set_kernel(*kernels.view(*own, 3).unbind(-1))

    @torch.no_grad()
    def fit_kernel(self) -> None:
        """Fits each neuron's kernel to its present control points. This changes the curves."""
        own, points = self.control_x.shape[:-1], self.num_points
        kernels = kernel_fit.fit_kernel(
            self.control_x.reshape(-1, points),
            self.control_y.reshape(-1, math.prod(own), points).transpose(0, 1),
            self.spacing.expand(own).flatten(),
            self.mean,
        )
        self.set_kernel(*kernels.view(*own, 3).unbind(-1))

    def extra_repr(self) -> str:
        flags = "".join(
            f", {name}=True" for name in ("tied", "learn_kernel") if getattr(self, name)
        )
        return f"num_points={self.num_points}, domain={self.domain}, mean={self.mean!r}{flags}"
