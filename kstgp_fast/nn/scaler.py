"""The estimators' scaling of numbers as a module, which goes in front of a model's first layer."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._core import checks
from .._core.casts import keeping_32_bits, keeping_dtype
from ..data import cells
from ..data.columns import Array, as_table, read_columns
from ..data.distributions import MOST_PIECES, scaling_of_numbers
from ..data.scaling import Bends, Scaling, Squeeze
from .base import Device

_MOST_ROWS = 100_000  # of the sample. More would not move its quantiles.
_OF_PIECES = ("starts", "heights", "slopes")
_NAMES = ("origin", "width", *_OF_PIECES, "limit")


def _pieces(scaling: Scaling, column: int) -> Array:
    """The start, the height and the slope of each straight piece. The last one is repeated."""
    centre, half_range = scaling.centre[column], scaling.half_range[column]
    pieces = np.array([[centre], [0], [1 / half_range]])
    if bends := dict(scaling.bends).get(column):
        knots, heights = np.array(bends.knots), (np.array(bends.places) - centre) / half_range
        pieces = np.array([knots[:-1], heights[:-1], np.diff(heights) / np.diff(knots)])
    return np.pad(pieces, ((0, 0), (0, MOST_PIECES - pieces.shape[1])), "edge")


def _needs_float64(tensors: dict[str, Any]) -> bool:
    """Whether rounding to float32 could move some column's result by over a thousandth."""
    if not all(
        isinstance(t, Tensor) and t.dtype == torch.float64 and not t.is_meta
        for t in tensors.values()
    ):
        return False
    starts, slopes, origin, width = (tensors[k] for k in ("starts", "slopes", "origin", "width"))
    sizes = torch.cat([t.flatten() for t in tensors.values()]).abs()
    offsets = torch.cat([(starts * slopes).flatten(), origin[width > 0] / width[width > 0]])
    return bool(((sizes > 0) & (sizes.log10().abs() > 18)).any() or offsets.abs().max() > 1e4)


class Scaler(nn.Module):
    """Takes columns like those of a sample to about [-1, 1], where a layer's points start.

    Most columns are only shifted and stretched. A skewed one has its long tail pulled in, and
    outliers are brought near, so the order of values is kept. Results are clipped at +-3, and a
    constant column gives 0. Nothing is trained.

    Args:
        x: the sample, ``(..., columns)``: a tensor, an array or a data frame of finite numbers.
        device: where the module goes. The default is the sample's.
        dtype: by default torch's, or float64 if a column needs it, as timestamps may. Casts
            keep that, and otherwise at least float32.

    Example:
        >>> x = torch.rand(100, 2) * torch.tensor([1.0, 5000.0])
        >>> model = torch.nn.Sequential(kg.Scaler(x), kg.GPLinear(2, 1))
        >>> round(model[0](x).max().item(), 3)
        1.0
    """

    origin: Tensor  # These two are a Squeeze's, and the width is 0 without one.
    width: Tensor
    starts: Tensor  # These three are (columns, pieces).
    heights: Tensor
    slopes: Tensor
    limit: Tensor

    def __init__(self, x: Any, *, device: Device = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        if isinstance(x, Tensor):
            device = x.device if device is None else device
            x = x.detach().cpu().double().numpy()
        if len((table := as_table(x)).shape) > 2:
            table = table.reshape(-1, table.shape[-1])
        if len(table.shape) != 2 or table.shape[0] < 2 or not table.shape[1]:
            raise ValueError(f"x must hold at least two rows of columns; got shape {table.shape}")
        rows = np.column_stack(
            [cells.numbers(own, gaps=False) for own in read_columns(table, None)]
        )
        if len(rows) > _MOST_ROWS:  # The extremes stay, so that no row of the sample is clipped.
            some = np.random.default_rng(0).choice(len(rows), _MOST_ROWS, replace=False)
            rows = np.vstack([rows[some], rows.min(0), rows.max(0)])
        scaling, columns = scaling_of_numbers(rows), range(rows.shape[1])
        squeezes = np.array(
            [dict(scaling.squeezes).get(column, (0, 0)) for column in columns], float
        )
        pieces = np.stack([_pieces(scaling, column) for column in columns], 1)
        arrays = zip(_NAMES, (*squeezes.T, *pieces, scaling.limit), strict=True)
        tensors = {name: torch.from_numpy(array.copy()) for name, array in arrays}
        if dtype is None:
            dtype = torch.float64 if _needs_float64(tensors) else torch.get_default_dtype()
        checks.float_dtype("dtype", dtype)
        target = checks.usable_device(device)
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.to(checks.compute_dtype(dtype)).to(target))

    @classmethod
    def unfitted(cls, num_features: int, dtype: torch.dtype | None = None) -> "Scaler":
        """One on the meta device, which a state can be assigned to."""
        scaler = cls.__new__(cls)
        nn.Module.__init__(scaler)
        for name in _NAMES:
            shape = (MOST_PIECES,) if name in _OF_PIECES else ()
            columns = checks.integer("num_features", num_features)
            scaler.register_buffer(name, torch.empty(columns, *shape, dtype=dtype, device="meta"))
        return scaler

    @property
    def num_features(self) -> int:
        return len(self.limit)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Scaler":
        keeping = keeping_dtype if _needs_float64(self._buffers) else keeping_32_bits
        super()._apply(keeping(fn), recurse)
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        if _needs_float64({name: state.get(prefix + name) for name in _NAMES}):
            self.double()
        super()._load_from_state_dict(state, prefix, *others)

    def _unclipped(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The result, its slope by the squeezed value, and the argument of the squeeze."""
        if not torch.jit.is_tracing() and not isinstance(x, torch.fx.Proxy):
            checks.float_tensor("x", x)
            if x.dim() == 0 or x.shape[-1] != self.num_features:
                raise ValueError(
                    f"x must have {self.num_features} features in its last dimension; got "
                    f"{tuple(x.shape)}"
                )
        is_squeezed = self.width > 0
        ratio = torch.where(
            is_squeezed, (x - self.origin) / torch.where(is_squeezed, self.width, 1), 0
        )
        sign = torch.where(ratio < 0, -1, 1)  # This is asinh, which ONNX has in float32 only.
        z = torch.where(is_squeezed, sign * (sign * ratio + (ratio * ratio + 1).sqrt()).log(), x)
        piece = (z[..., None] > self.starts[:, 1:]).sum(-1)
        piece = piece + MOST_PIECES * torch.arange(self.num_features, device=self.limit.device)
        start, height, slope = (
            t.flatten()[piece] for t in (self.starts, self.heights, self.slopes)
        )
        return height + slope * (z - start), slope, ratio

    def forward(self, x: Tensor) -> Tensor:
        """Maps x of shape ``(..., columns)`` to the same shape and dtype."""
        return self._unclipped(x)[0].clamp(-self.limit, self.limit).to(x.dtype)

    def derivatives(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The result, and its first and second derivative by each element of x."""
        value, slope, ratio = self._unclipped(x)
        width, root = torch.where(self.width > 0, self.width, 1), (1 + ratio * ratio).rsqrt()
        first = slope * (value.abs() <= self.limit) * (self.limit > 0) * root / width
        second = -first * ratio * root * root / width
        return (
            value.clamp(-self.limit, self.limit).to(x.dtype),
            first.to(x.dtype),
            second.to(x.dtype),
        )

    def scaling(self) -> Scaling:
        """The same map as the explanations take it."""
        origin, width, starts, heights, slopes, limit = (
            getattr(self, name).cpu().double().numpy() for name in _NAMES
        )
        is_bent, bends = starts[:, 0] < starts[:, -1], []
        for column in np.flatnonzero(is_bent).tolist():
            knots, first = np.unique(starts[column], return_index=True)
            places, step = heights[column, first], 1 / slopes[column, -1]
            bends.append(
                (
                    column,
                    Bends((*knots.tolist(), knots[-1] + step), (*places.tolist(), places[-1] + 1)),
                )
            )
        squeezes = [(c, Squeeze(origin[c], width[c])) for c in np.flatnonzero(width).tolist()]
        centre = np.where(is_bent, 0, starts[:, 0] - heights[:, 0] / slopes[:, 0])
        half_range = np.where(is_bent, 1, 1 / slopes[:, 0])
        return Scaling(
            centre,
            half_range,
            limit,
            tuple(squeezes),
            fill=np.full_like(centre, np.nan),
            bends=tuple(bends),
        )

    def extra_repr(self) -> str:
        return str(self.num_features)
