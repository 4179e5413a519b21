"""The layers that go where nn.Conv1d, nn.Conv2d and nn.Conv3d would."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .._core import checks
from .._ops import calls
from .base import Device
from .form import Default
from .initial import CurveInit
from .summed import SummedModule
from .tracing import as_leaf

Sizes = int | Sequence[int]
PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


def _sizes(name: str, value: Sizes, count: int, least: int = 1) -> tuple[int, ...]:
    values = value if isinstance(value, Sequence) else (value,) * count
    if len(values) != count:
        raise ValueError(f"{name} must be an integer or {count} of them; got {value!r}")
    return tuple(checks.integer(name, size, least) for size in values)


@dataclass(frozen=True)
class Geometry:
    """How a convolution's input becomes the padded images that the operators take, and back.

    A sequence is an image of width 1. A volume is one image for each depth of the result, whose
    channels are the slices that the kernel meets there.
    """

    channels: int
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    margins: tuple[int, ...]  # They are in the order of torch's pad.
    padding_mode: str

    def patches(self) -> tuple[int, ...]:
        """The fields of curves.Patches."""
        sizes: list[int] = []
        for setting in (self.kernel_size, self.stride, self.dilation):
            sizes += setting[-2:] if len(setting) > 1 else (*setting, 1)
        return (*sizes, self.groups)

    def padded(self, x: Tensor) -> Tensor:
        """x with its margins and a batch dimension."""
        checks.float_tensor("x", x)
        rank = len(self.kernel_size)
        if x.dim() not in (rank + 1, rank + 2) or x.shape[-rank - 1] != self.channels:
            extent = ("length", "height, width", "depth, height, width")[rank - 1]
            raise ValueError(
                f"x must have shape ([batch,] {self.channels}, {extent}); got {tuple(x.shape)}"
            )
        images = x if x.dim() == rank + 2 else x[None]
        if any(self.margins):
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            images = nn.functional.pad(images, self.margins, mode).to(x.dtype)
        for axis in range(rank):
            span = (self.kernel_size[axis] - 1) * self.dilation[axis] + 1
            if images.shape[2 + axis] < span:
                raise ValueError(
                    f"x is {tuple(images.shape[2:])} after padding, but the kernel spans {span}"
                )
        return images

    def images(self, x: Tensor) -> Tensor:
        padded, rank = self.padded(x), len(self.kernel_size)
        if rank < 3:
            return padded if rank == 2 else padded[..., None]
        step, gap = self.stride[0], self.dilation[0]
        length = (self._result_depth(x) - 1) * step + 1
        by_depth, starts = padded.transpose(1, 2), range(0, self.kernel_size[0] * gap, gap)
        slices = [by_depth[:, start : start + length : step] for start in starts]
        return torch.stack(slices, 3).flatten(2, 3).flatten(0, 1)

    def _result_depth(self, x: Tensor) -> int:
        span = (self.kernel_size[0] - 1) * self.dilation[0] + 1
        return (x.shape[-3] + sum(self.margins[4:]) - span) // self.stride[0] + 1

    def result(self, y: Tensor, x: Tensor) -> Tensor:
        rank = len(self.kernel_size)
        if rank == 1:
            y = y.squeeze(3)
        elif rank == 3:
            volumes = x.shape[0] if x.dim() == 5 else 1
            y = y.unflatten(0, (volumes, self._result_depth(x))).transpose(1, 2).contiguous()
        return y if x.dim() == rank + 2 else y.squeeze(0)


class GPConv(SummedModule):
    """Applies a GPLinear to each patch. The arguments are nn.Conv's, then GPLinear's.

    control_y is ``(out_channels, inputs, n)``, where the inputs are a group's channels times the
    kernel's positions, in the order of ``nn.Conv.weight.flatten(1)``. Padding comes before the
    curves, so a padded zero adds its curve's value at zero.
    """

    rank: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        num_points: int = 6,
        domain: tuple[float, float] = (-1, 1),
        mean: str | Default[str] = Default("linear"),
        tied: bool | Default[bool] = Default(True),
        kernel: str | Default[str] = Default("cauchy"),
        learn_kernel: bool = False,
        method: str | Default[str] = Default("auto"),
        gain: float | None = None,
        init: CurveInit | None = None,
    ) -> None:
        in_channels = checks.integer("in_channels", in_channels)
        out_channels = checks.integer("out_channels", out_channels)
        groups = checks.integer("groups", groups)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"groups must divide in_channels={in_channels} and out_channels={out_channels}; "
                f"got {groups}"
            )
        checks.option("padding_mode", padding_mode, PADDING_MODES)
        kernel_size = _sizes("kernel_size", kernel_size, self.rank)
        stride = _sizes("stride", stride, self.rank)
        dilation = _sizes("dilation", dilation, self.rank)
        if isinstance(padding, str):
            checks.option("padding", padding, ("valid", "same"))
            if padding == "same" and max(stride) > 1:
                raise ValueError(f"padding='same' needs a stride of 1; got {stride}")
        else:
            padding = _sizes("padding", padding, self.rank, least=0)
        super().__init__(
            out_channels,
            in_channels // groups * math.prod(kernel_size),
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
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.dilation = kernel_size, stride, dilation
        self.padding, self.padding_mode = padding, padding_mode
        self.reset_parameters()

    def geometry(self) -> Geometry:
        margins: list[int] = []
        for axis in reversed(range(self.rank)):
            if isinstance(self.padding, str):
                same = self.padding == "same"
                total = (self.kernel_size[axis] - 1) * self.dilation[axis] if same else 0
            else:
                total = 2 * self.padding[axis]
            margins += [total // 2, total - total // 2]
        sizes = (self.kernel_size, self.stride, self.dilation)
        return Geometry(self.in_channels, *sizes, self.groups, tuple(margins), self.padding_mode)

    def curve_inputs(self, x: Tensor) -> Tensor:
        images = self.geometry().padded(x)
        return images.movedim(1, -1).reshape(-1, self.in_channels // self.groups)

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, Proxy):
            return as_leaf(self, x)
        geometry = self.geometry()
        options = self.call_options(geometry.patches())
        y = calls.layer(
            geometry.images(x), self.call_parameters(), self._parameter("bias"), options
        )
        return geometry.result(y, x)

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {options}, {super().extra_repr()}"


class GPConv1d(GPConv):
    """A layer with a learned curve in place of each weight of nn.Conv1d.

    It takes x of ``([batch,] in_channels, length)``.

    Args:
        in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias,
            padding_mode, device, dtype: as in nn.Conv1d.
        num_points, domain, mean, tied, kernel, learn_kernel, method, gain, init: as in GPLinear.

    Example:
        >>> kg.GPConv1d(3, 8, 3)(torch.rand(2, 3, 10)).shape
        torch.Size([2, 8, 8])
    """

    rank = 1


class GPConv2d(GPConv):
    """A layer with a learned curve in place of each weight of nn.Conv2d.

    It takes x of ``([batch,] in_channels, height, width)``.

    Args:
        in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias,
            padding_mode, device, dtype: as in nn.Conv2d.
        num_points, domain, mean, tied, kernel, learn_kernel, method, gain, init: as in GPLinear.

    Example:
        >>> kg.GPConv2d(3, 8, 3)(torch.rand(2, 3, 10, 10)).shape
        torch.Size([2, 8, 8, 8])
    """

    rank = 2


class GPConv3d(GPConv):
    """A layer with a learned curve in place of each weight of nn.Conv3d.

    It takes x of ``([batch,] in_channels, depth, height, width)``.

    Args:
        in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias,
            padding_mode, device, dtype: as in nn.Conv3d.
        num_points, domain, mean, tied, kernel, learn_kernel, method, gain, init: as in GPLinear.

    Example:
        >>> kg.GPConv3d(3, 8, 3)(torch.rand(2, 3, 5, 10, 10)).shape
        torch.Size([2, 8, 3, 8, 8])
    """

    rank = 3
