"""The paper's topology."""

from typing import Any

from torch import Tensor, nn

from .. import checks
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
