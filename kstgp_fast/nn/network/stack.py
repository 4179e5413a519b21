"""GPNetwork is a stack of layers of any depth. Network is what it shares with KSTNetwork."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import checks
from ..base import Device
from ..form import Default
from ..initial import CurveInit, sum_sd
from ..linear import GPLinear
from . import footprint
from .config import check_keys, layer_arguments, layer_config, planned_layer


def covering_domain(first: GPLinear) -> tuple[float, float]:
    """Returns a domain of two sds of a new layer's sums either way, and at least (-1, 1)."""
    reach = 2 * abs(first.gain) * sum_sd(first.init, first.domain, first.in_features)
    reach = max(1.0, float(f"{reach:.2g}"))
    return -reach, reach


class Network(nn.Module):
    """Applies its `layers` in turn. Files, edits, the fit and the Explainer rely only on this."""

    layers: Sequence[GPLinear]

    def config(self) -> dict[str, Any]:
        raise NotImplementedError

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], device: Device = None, dtype: torch.dtype | None = None
    ) -> "Network":
        raise NotImplementedError

    @property
    def in_features(self) -> int:
        return self.layers[0].in_features

    @property
    def out_features(self) -> int:
        return self.layers[-1].out_features

    @property
    def widths(self) -> list[int]:
        """The number of inputs, and then the number of outputs of each layer."""
        return [self.in_features, *(layer.out_features for layer in self.layers)]

    @property
    def kernel(self) -> str:
        return self.layers[0].kernel

    def reset_parameters(self) -> None:
        """Draws new curves for every layer.

        Example:
            >>> kg.GPNetwork([3, 2, 1]).reset_parameters()
        """
        for layer in self.layers:
            layer.reset_parameters()

    def fit_kernel(self) -> None:
        """Fits each neuron's kernel to its present control points. This changes the curves.

        Example:
            >>> kg.GPNetwork([3, 2, 1]).fit_kernel()
        """
        for layer in self.layers:
            layer.fit_kernel()


def _checked_widths(widths: object) -> list[int]:
    if isinstance(widths, str | Mapping) or not isinstance(widths, Iterable):
        raise TypeError(f"widths must be a list of integers, such as [2, 5, 1]; got {widths!r}")
    sizes = [checks.integer(f"widths[{index}]", width) for index, width in enumerate(widths)]
    if len(sizes) < 2:
        raise ValueError(f"widths must hold at least the inputs and the outputs; got {sizes}")
    return sizes


class GPNetwork(Network):
    """A stack of GPLinear layers of any depth.

    A network that the device's memory cannot hold is refused before anything is allocated.

    Args:
        widths: the number of inputs, of units in each hidden layer, and of outputs.
        num_points: the number of control points of each curve, from 1 to 64, or a list with one
            for each layer.
        kernel: ``"cauchy"`` or ``"fitted"``, as in GPLinear.
        bias: whether the output has a bias. A hidden unit needs none.
        domain: the range of the inputs.
        hidden_domain: where the later layers' points start. By default it is twice as wide as
            the first layer's sums.
        init: how the curves start. The default is ``CurveInit(slope_sd=0.5)``.
        device, dtype: as for any torch layer.
        options: other keywords, which go to every GPLinear. Its layers are not `tied` by default.

    Attributes:
        layers: the GPLinear layers, from the inputs to the outputs.

    Example:
        >>> network = kg.GPNetwork([2, 5, 5, 1])
        >>> len(network.layers), network(torch.rand(8, 2)).shape
        (3, torch.Size([8, 1]))
    """

    def __init__(
        self,
        widths: Iterable[int],
        num_points: int | Sequence[int] = 6,
        *,
        kernel: str | Default[str] = Default("cauchy"),
        bias: bool = True,
        domain: tuple[float, float] = (-1, 1),
        hidden_domain: tuple[float, float] | None = None,
        init: CurveInit | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        options.setdefault("tied", Default(False))  # A network's curves are read one by one.
        init = CurveInit(slope_sd=0.5) if init is None else init
        options.update(kernel=kernel, init=init, bias=False, domain=domain)
        sizes = list(itertools.pairwise(_checked_widths(widths)))
        counts = num_points if isinstance(num_points, list | tuple) else [num_points] * len(sizes)
        if len(counts) != len(sizes):
            raise ValueError(
                f"num_points must be one number, or one for each of the {len(sizes)} layers; "
                f"got {num_points}"
            )
        layers = [
            dict(in_features=inputs, out_features=outputs, num_points=points, **options)
            for (inputs, outputs), points in zip(sizes, counts, strict=True)
        ]
        if hidden_domain is None:
            reach = 2 * covering_domain(planned_layer(layers[0]))[1]  # The sums grow in training.
            hidden_domain = -reach, reach
        for arguments in layers[1:]:
            arguments["domain"] = hidden_domain
        layers[-1]["bias"] = bias
        self._build(layers, device, dtype)
        for layer in self.layers:  # This network's default has always been the Cauchy kernel.
            layer._form_without_record = {"kernel": "cauchy"} if isinstance(kernel, Default) else {}

    @classmethod
    def of_layers(cls, layers: Iterable[GPLinear]) -> "GPNetwork":
        network = cls.__new__(cls)
        nn.Module.__init__(network)
        network.layers = nn.ModuleList(layers)  # type: ignore[assignment]
        return network

    def _build(
        self, layers: list[dict[str, Any]], device: Device, dtype: torch.dtype | None
    ) -> None:
        planned = [planned_layer(arguments, dtype) for arguments in layers]
        footprint.require_room_for_stack(planned, checks.usable_device(device))
        built = [GPLinear(**arguments, device=device, dtype=dtype) for arguments in layers]
        self.layers = nn.ModuleList(built)  # type: ignore[assignment]

    def config(self) -> dict[str, Any]:
        """Describes the architecture as it is now, after any edit.

        Returns:
            A dict of JSON's types, which `from_config` takes.

        Example:
            >>> kg.GPNetwork([5, 3, 1]).config()["layers"][1]["in_features"]
            3
        """
        return {"layers": [layer_config(f"layers[{i}]", m) for i, m in enumerate(self.layers)]}

    @classmethod
    def from_config(
        cls, config: Mapping[str, Any], device: Device = None, dtype: torch.dtype | None = None
    ) -> "GPNetwork":
        """Builds a network of a given architecture.

        Args:
            config: what `config` returned.
            device, dtype: as for the constructor.

        Returns:
            A newly initialised network, which can load the described network's state dict.

        Example:
            >>> kg.GPNetwork.from_config(kg.GPNetwork([5, 3, 1]).config()).widths
            [5, 3, 1]
        """
        check_keys("config", config, ("layers",))
        if not isinstance(listed := config["layers"], list) or not listed:
            raise ValueError("config['layers'] must be a list of at least one layer")
        layers = [layer_arguments(f"config['layers'][{i}]", each) for i, each in enumerate(listed)]
        for index, (layer, following) in enumerate(itertools.pairwise(layers)):
            if layer["out_features"] != following["in_features"]:
                raise ValueError(
                    f"config gives layer {index} {layer['out_features']} outputs, "
                    f"but the next one {following['in_features']} inputs"
                )
        network = cls.of_layers([])
        network._build(layers, device, dtype)
        return network

    def forward(self, x: Tensor) -> Tensor:
        """Maps x of shape ``(..., widths[0])`` to ``(..., widths[-1])``."""
        for layer in self.layers:
            x = layer(x)
        return x
