"""KSTNetwork is the paper's network: inner curves, their sums, and outer curves."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from ..._core import checks, hooks, torch_private
from .. import optim
from ..base import Device, check_whole
from ..form import Default
from ..initial import CurveInit
from ..linear import GPLinear
from ..tracing import as_leaf
from . import footprint, growth
from .config import check_keys, layer_arguments, layer_config, planned_layer
from .levels import LevelDamper
from .stack import Network, covering_domain
from .units import Blocks, Placement, sum_units

_SHALLOW_INIT = CurveInit(slope_sd=0.5)
_ONE_PROCESS = Placement()


def _unit_count(repetitions: int | str, in_features: int) -> int:
    if isinstance(repetitions, str):
        checks.option("repetitions, unless an integer,", repetitions, ("kolmogorov",))
        return 2 * checks.integer("in_features", in_features) + 1
    return checks.integer("repetitions", repetitions, least=0) + 1


def _is_unmodified(layer: nn.Module) -> bool:
    """Returns whether calling the layer does nothing more than GPLinear.forward."""
    return type(layer).forward is GPLinear.forward and not hooks.has_hooks(layer)


class KSTNetwork(Network):
    """Computes ``F(x) = sum_r outer_r(sum_d inner_rd(x_d))``, over ``repetitions + 1`` units.

    A network that the device's memory cannot hold is refused before anything is allocated.

    Args:
        in_features: the size of the input's last dimension.
        out_features: the size of the output's last dimension.
        repetitions: the paper's R, or ``"kolmogorov"`` for the theorem's ``2 * in_features``.
        num_points: the number of control points of each curve, from 1 to 64.
        bias: whether the output has a bias.
        domain: the range of the inputs.
        outer_domain: where the outer curves' points start. By default it covers the inner sums.
        init: how the curves start.
        outer_init: how the outer curves start, if not by `init`.
        kernel: ``"cauchy"`` or ``"fitted"``, for both layers, as in GPLinear.
        block_size: how many units to work on at a time, which bounds the memory for activations.
            None takes all at once, and ``"auto"`` uses blocks for large networks only.
        device, dtype: as for any torch layer.
        options: other keywords, which go to both GPLinear layers. Those are not `tied` by default.

    Attributes:
        inner: the GPLinear from the inputs to the units.
        outer: the GPLinear from the units to the outputs.
        layers: the two of them, as in GPNetwork.

    Example:
        >>> network = kg.KSTNetwork(5, 2, repetitions=3)
        >>> network(torch.rand(8, 5)).shape
        torch.Size([8, 2])
    """

    inner: GPLinear
    outer: GPLinear

    def __init__(
        self,
        in_features: int,
        out_features: int = 1,
        *,
        repetitions: int | str = 1,
        num_points: int = 6,
        bias: bool = True,
        domain: tuple[float, float] = (-1, 1),
        outer_domain: tuple[float, float] | None = None,
        init: CurveInit = _SHALLOW_INIT,
        outer_init: CurveInit | None = None,
        kernel: str | Default[str] = Default("cauchy"),
        block_size: int | str | None = "auto",
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.block_size = block_size
        units = _unit_count(repetitions, in_features)
        options.setdefault("tied", Default(False))  # A network's curves are read one by one.
        options.update(num_points=num_points, kernel=kernel)
        inner = dict(in_features=in_features, out_features=units, **options)
        outer = {**inner, "in_features": units, "out_features": out_features}
        inner.update(bias=False, domain=domain, init=init)
        if outer_domain is None:
            outer_domain = covering_domain(planned_layer(inner))
        outer.update(bias=bias, domain=outer_domain, init=outer_init or init)
        self._build(inner, outer, device, dtype)

    def _build(
        self,
        inner: dict[str, Any],
        outer: dict[str, Any],
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        planned = planned_layer(inner, dtype), planned_layer(outer, dtype)
        footprint.require_room(*planned, planned[0].out_features, checks.usable_device(device))
        self.inner = GPLinear(**inner, device=device, dtype=dtype)
        self.outer = GPLinear(**outer, device=device, dtype=dtype)

    @classmethod
    def paper(
        cls, in_features: int, out_features: int = 1, *, repetitions: int | str = 1, **options: Any
    ) -> "KSTNetwork":
        """Builds the paper's own model: fitted kernels, a zero prior mean, unscaled sums, no bias.

        Args:
            in_features, out_features, repetitions: as for the constructor.
            options: the constructor's other keywords, except those that this method sets.

        Returns:
            A new network.

        Example:
            >>> kg.KSTNetwork.paper(5).inner.mean
            'zero'
        """

        def init(fan_in: int) -> CurveInit:
            return CurveInit(scale=0.5 * fan_in**-0.5, slope_sd=0)

        options.setdefault("kernel", Default("fitted"))
        return cls(
            in_features,
            out_features,
            repetitions=repetitions,
            bias=False,
            mean="zero",
            gain=1.0,
            init=init(checks.integer("in_features", in_features)),
            outer_init=init(_unit_count(repetitions, in_features)),
            **options,
        )

    def config(self) -> dict[str, Any]:
        """Describes the architecture as it is now, after any growth or edit.

        Returns:
            A dict of JSON's types, which `from_config` takes.

        Example:
            >>> kg.KSTNetwork(5).config()["inner"]["in_features"]
            5
        """
        layers = {name: layer_config(name, getattr(self, name)) for name in ("inner", "outer")}
        return {**layers, "block_size": self.block_size}

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], device: Device = None, dtype: torch.dtype | None = None
    ) -> "KSTNetwork":
        """Builds a network of a given architecture.

        Args:
            config: what `config` returned.
            device, dtype: as for the constructor.

        Returns:
            A newly initialised network, which can load the described network's state dict.

        Example:
            >>> config = kg.KSTNetwork(5, repetitions=3).config()
            >>> kg.KSTNetwork.from_config(config).repetitions
            3
        """
        check_keys("config", config, ("inner", "outer", "block_size"))
        inner = layer_arguments("config['inner']", config["inner"])
        outer = layer_arguments("config['outer']", config["outer"])
        if inner["out_features"] != outer["in_features"]:
            raise ValueError(
                f"config has {inner['out_features']} inner outputs, "
                f"but {outer['in_features']} outer inputs"
            )
        network = cls.__new__(cls)
        nn.Module.__init__(network)
        network.block_size = config["block_size"]
        network._build(inner, outer, device, dtype)
        return network

    @property
    def layers(self) -> tuple[GPLinear, GPLinear]:  # type: ignore[override]
        return self.inner, self.outer

    @property
    def repetitions(self) -> int:
        return self.inner.out_features - 1

    @property
    def block_size(self) -> int | str | None:
        return self._block_size

    @block_size.setter
    def block_size(self, setting: int | str | None) -> None:
        if isinstance(setting, str):
            checks.option("block_size, unless an integer or None,", setting, ("auto",))
        elif setting is not None:
            setting = checks.integer("block_size", setting)
        self._block_size = setting

    def estimate(self, rows: int = 256, *, ranks: int = 1) -> footprint.Estimate:
        """Estimates the memory and the work of a training step.

        Call it on a network built with ``device="meta"`` to know before anything is allocated.

        Args:
            rows: the number of rows in a batch.
            ranks: the number of processes that share the units.

        Returns:
            An Estimate, whose bytes and work are those of the fullest rank.

        Example:
            >>> kg.KSTNetwork(1000, repetitions=999, device="meta").estimate(rows=64).neurons
            1001000
        """
        rows, ranks = checks.integer("rows", rows, least=0), checks.integer("ranks", ranks)
        self.config()  # It refuses layers of other kinds.
        return footprint.estimate(self.inner, self.outer, self.block_size, rows, ranks)

    def grow(self, repetitions: int | str, *optimizers: torch.optim.Optimizer) -> None:
        """Adds units in place. They start with no effect on the output.

        Args:
            repetitions: the new R, or ``"kolmogorov"``.
            optimizers: every optimizer that trains the network, since the parameters are replaced.
                Each keeps its state for the old units and takes on the new ones.

        Example:
            >>> network = kg.KSTNetwork(3)
            >>> optimizer = torch.optim.Adam(network.parameters())
            >>> network.grow(4, optimizer)
            >>> network.repetitions
            4
        """
        units, present = _unit_count(repetitions, self.in_features), self.repetitions + 1
        if units < present:
            raise ValueError(f"repetitions must be at least {present - 1}; got {units - 1}")
        self.config()  # It refuses layers of other kinds.
        # After a forward pass, a module under fully_shard shows unsharded copies of its parameters.
        if any(hasattr(module, "reshard") for module in self.modules()):
            raise TypeError("cannot grow a model under fully_shard; gather a sharded model first")
        check_whole("grow", self)
        if units > present:
            old, listed = [*self.parameters()], optim.checked_optimizers(optimizers, self)
            growth.add_units(self.inner, self.outer, units - present, listed)
            optim.retire(old, self)

    def damp_levels(self, optimizer: torch.optim.Optimizer) -> LevelDamper:
        """Keeps the inner sums under the outer curves during training. Use it for wide inputs.

        After each step it takes back most of the shift that is common to a unit's inner curves,
        which their sum would magnify.

        Args:
            optimizer: the optimizer that trains the inner curves.

        Returns:
            A handle whose ``remove()`` ends the damping.

        Example:
            >>> network = kg.KSTNetwork(100)
            >>> handle = network.damp_levels(torch.optim.Adam(network.parameters()))
            >>> handle.remove()
        """
        optim.checked_optimizers([optimizer], self)
        return LevelDamper(lambda: self.inner, optimizer)

    def forward(self, x: Tensor) -> Tensor:
        """Maps x of shape ``(..., in_features)`` to ``(..., out_features)``."""
        if isinstance(self.inner, GPLinear) and isinstance(self.outer, GPLinear):
            if isinstance(x, Proxy) and self._may_use_blocks(self.inner.out_features):
                return as_leaf(self, x)
            blocks = self._blocks_for(x, self.inner.out_features)
            if blocks is not None:
                if _is_unmodified(self.inner) and _is_unmodified(self.outer):
                    return sum_units(x, self.inner, self.outer, blocks, _ONE_PROCESS)
                warnings.warn(
                    "a layer of this KSTNetwork has hooks or its own forward, so all units run at "
                    "once, in more memory. block_size=None asks for that.",
                    RuntimeWarning,
                    stacklevel=2,
                )
        y: Tensor = self.outer(self.inner(x))
        return y

    def _may_use_blocks(self, units: int) -> bool:
        return (
            units > footprint.BLOCK_GRAIN if self._block_size == "auto" else bool(self._block_size)
        )

    def _blocks_for(self, x: Tensor, units: int) -> Blocks | None:
        if not self._may_use_blocks(units):
            return None
        checks.float_tensor("x", x)
        # A traced graph must not depend on the number of rows.
        rows = x.numel() // self.in_features if torch_private.is_untraced(x) else 0
        return footprint.choose_blocks(self._block_size, self.inner, self.outer, rows, units)
