"""What the linear layer and the convolutions share: each output is a sum of curves."""

from typing import Any, ClassVar

from torch import Tensor, nn

from .._core import checks
from .._core.curves import METHODS
from .._ops.layer import LayerOptions
from .base import CurveModule
from .form import Default, value_of


class SummedModule(CurveModule):
    """Computes ``gain * (the sum of an output's curves) + bias``. `options` are CurveModule's."""

    _FORM: ClassVar = {**CurveModule._FORM, "gain": "gain"}
    bias: Tensor | None
    gain = 1.0

    def __init__(
        self,
        outputs: int,
        inputs: int,
        bias: bool,
        method: str | Default[str],
        gain: float | None,
        tied: bool | Default[bool],
        **options: Any,
    ) -> None:
        if isinstance(tied, Default) and not isinstance(method, Default):
            tied = Default(False)  # Only curves with their own points have a method.
        method = value_of(method)
        checks.option("method", method, METHODS)
        gain = None if gain is None else checks.real("gain", gain)
        super().__init__((outputs, inputs), tied=tied, **options)
        self._named |= set() if gain is None else {"gain"}
        self.method, self.gain = method, inputs**-0.5 if gain is None else gain
        offsets = nn.Parameter(self.control_y.new_empty(outputs)) if bias else None
        self.register_parameter("bias", offsets)

    def call_options(self, patches: tuple[int, ...] | None = None) -> LayerOptions:
        return LayerOptions(self.mean, self.method, self.gain, None, patches)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        has_bias = self._parameter("bias") is not None
        ties = "tied=True" if self.tied else f"tied=False, method={self.method!r}"
        return f"{super().extra_repr()}, {ties}, bias={has_bias}"
