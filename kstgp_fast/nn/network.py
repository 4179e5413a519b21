"""The paper's topology."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import checks
from .base import Device
from .config import check_keys, layer_arguments, layer_config
from .initial import CurveInit
from .linear import GPLinear

_SHALLOW_INIT = CurveInit(slope_sd=0.5)


class KSTNetwork(nn.Module):
    """``F(x) = sum_r outer_r(sum_d inner_rd(x_d))``, over ``repetitions + 1`` units.

    `domain` is the range of the inputs, `bias` is the output's, and `outer_init` replaces `init`
    for the outer curves. Other keywords go to both GPLinear layers, `inner` and `outer`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int = 1,
        *,
        repetitions: int = 1,
        num_points: int = 6,
        bias: bool = True,
        domain: tuple[float, float] = (-1, 1),
        init: CurveInit = _SHALLOW_INIT,
        outer_init: CurveInit | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        units = checks.integer("repetitions", repetitions, least=0) + 1
        self.inner = GPLinear(
            in_features, units, num_points, bias=False, domain=domain, init=init, **options
        )
        self.outer = GPLinear(
            units, out_features, num_points, bias=bias, init=outer_init or init, **options
        )

    @classmethod
    def paper(
        cls, in_features: int, out_features: int = 1, *, repetitions: int = 1, **options: Any
    ) -> "KSTNetwork":
        """The paper's model as it stands: zero prior mean, plain sums and no bias."""

        def init(fan_in: int) -> CurveInit:
            return CurveInit(scale=0.5 * fan_in**-0.5, slope_sd=0)

        return cls(
            in_features,
            out_features,
            repetitions=repetitions,
            bias=False,
            mean="zero",
            gain=1.0,
            init=init(checks.integer("in_features", in_features)),
            outer_init=init(checks.integer("repetitions", repetitions, least=0) + 1),
            **options,
        )

    def config(self) -> dict[str, Any]:
        """The architecture as it is now, in JSON's types. `from_config` rebuilds it."""
        return {name: layer_config(name, getattr(self, name)) for name in ("inner", "outer")}

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], device: Device = None, dtype: torch.dtype | None = None
    ) -> "KSTNetwork":
        """A newly initialised network of the architecture that `config()` described."""
        check_keys("config", config, ("inner", "outer"))
        inner = layer_arguments("config['inner']", config["inner"])
        outer = layer_arguments("config['outer']", config["outer"])
        if inner["out_features"] != outer["in_features"]:
            raise ValueError(
                f"config has {inner['out_features']} inner outputs, "
                f"but {outer['in_features']} outer inputs"
            )
        network = cls.__new__(cls)
        nn.Module.__init__(network)
        network.inner = GPLinear(**inner, device=device, dtype=dtype)
        network.outer = GPLinear(**outer, device=device, dtype=dtype)
        return network

    @property
    def in_features(self) -> int:
        return self.inner.in_features

    @property
    def out_features(self) -> int:
        return self.outer.out_features

    @property
    def repetitions(self) -> int:
        return self.inner.out_features - 1

    def reset_parameters(self) -> None:
        self.inner.reset_parameters()
        self.outer.reset_parameters()

    def fit_kernel(self) -> None:
        """Fits each neuron's kernel to its present control points. This changes the curves."""
        self.inner.fit_kernel()
        self.outer.fit_kernel()

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.outer(self.inner(x))
        return y
