"""The layer that goes where nn.PReLU or nn.GELU would."""

import torch
from torch import Tensor

from .. import checks, functional
from .base import CurveModule, Device
from .initial import CurveInit


class GPActivation(CurveModule):
    """One learned curve for each of the `num_features` channels along `dim`.

    The other arguments are GPLinear's.
    """

    def __init__(
        self,
        num_features: int,
        num_points: int = 6,
        *,
        dim: int = -1,
        domain: tuple[float, float] = (-1, 1),
        mean: str = "linear",
        learn_kernel: bool = False,
        init: CurveInit | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        num_features = checks.integer("num_features", num_features)
        super().__init__(
            (num_features,),
            num_points,
            domain=domain,
            mean=mean,
            tied=False,
            learn_kernel=learn_kernel,
            init=init,
            device=device,
            dtype=dtype,
        )
        self.num_features, self.dim = num_features, checks.integer("dim", dim, None)
        self.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        return functional.gp_activation(x, *self.curve_parameters(), mean=self.mean, dim=self.dim)

    def extra_repr(self) -> str:
        return f"{self.num_features}, {super().extra_repr()}, dim={self.dim}"
