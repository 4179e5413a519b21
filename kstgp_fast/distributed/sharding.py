"""Spreads a KSTNetwork's units over a DeviceMesh, and brings them together again."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard, distribute_tensor

from .._core import memory
from ..nn.base import held_like
from ..nn.linear import GPLinear
from ..nn.network import KSTNetwork, footprint
from ..nn.network.units import INNER, OUTER, named_tensors, sum_units, unit_dim
from .collectives import MeshPlacement
from .initial import draw_units


class ShardedKSTNetwork(KSTNetwork):
    """A network becomes this in `shard_units`. Its parameters and buffers are DTensors."""

    placement: MeshPlacement

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(x, DTensor):
            raise TypeError("x must be an ordinary tensor, equal on the ranks that share the units")
        units = _units_per_rank(self, self.placement.mesh)
        return sum_units(x, self.inner, self.outer, self._blocks_for(x, units), self.placement)

    def reset_parameters(self) -> None:
        raise TypeError("a sharded network cannot be reset: shard a new one from the meta device")

    def fit_kernel(self) -> None:
        raise TypeError("a sharded network cannot fit its kernels: call gather_units first")


def shard_units(network: KSTNetwork, mesh: DeviceMesh, **fully_shard_options: Any) -> KSTNetwork:
    """Spreads a network's units over the ranks of a mesh, in place.

    Every rank calls this, and makes its optimizer afterwards.

    Args:
        network: the network. On the meta device it is initialised here: each rank draws only its
            own units, and the first rank's seed gives the same network on any mesh. Otherwise it
            keeps the first rank's values.
        mesh: its last dimension holds the units. Ranks along that dimension pass the same batch and
            get the same output. Any earlier dimensions are data parallel.
        fully_shard_options: keywords for ``fully_shard``, which handles the earlier dimensions.

    Returns:
        The same network, whose parameters and buffers are now DTensors.

    Example:
        >>> mesh = torch.distributed.init_device_mesh("cuda", (4,))  # doctest: +SKIP
        >>> network = kg.KSTNetwork(4096, repetitions="kolmogorov", device="meta")
        >>> network = kg.distributed.shard_units(network, mesh)  # doctest: +SKIP
    """
    _check(network, mesh, fully_shard_options)
    names = mesh.mesh_dim_names or ()
    units_mesh = mesh if mesh.ndim == 1 else mesh[names[-1]]
    device = torch.empty(0, device=mesh.device_type).device
    layers = {INNER: network.inner, OUTER: network.outer}

    if network.inner.control_y.is_meta:
        per_rank, units = _units_per_rank(network, units_mesh), network.repetitions + 1
        _require_room(network, per_rank, mesh, device)
        start = min(units_mesh.get_local_rank() * per_rank, units)
        own = range(start, min(start + per_rank, units))
        seeds = _from_first_rank(torch.randint(1 << 62, (2,), device="cpu").to(device), mesh)
        sharded = {
            side: _drawn_shards(layer, side, own, int(seeds[side]), units_mesh, device)
            for side, layer in layers.items()
        }
    else:
        sharded = {
            side: {
                name: distribute_tensor(
                    _from_first_rank(tensor.detach().to(device), mesh, skip_last=True),
                    units_mesh,
                    _placements(layer, side, name),
                )
                for name, tensor in named_tensors(layer).items()
            }
            for side, layer in layers.items()
        }

    for side, layer in layers.items():
        for name, old in named_tensors(layer).items():
            setattr(layer, name, held_like(old, sharded[side][name]))
        layer.record_form()
    kind: type = type(network)
    network.__class__ = _sharded_class(kind)
    network.placement = MeshPlacement(units_mesh)  # type: ignore[assignment]
    if mesh.ndim > 1:
        fully_shard(network, mesh=mesh[names[:-1]], **fully_shard_options)
    return network


def gather_units(network: KSTNetwork, device: torch.device | str = "cpu") -> KSTNetwork:
    """Copies a sharded network into an ordinary one, to explain, edit or save.

    Every rank must call this.

    Args:
        network: the sharded network, which stays as it is.
        device: where the copy goes.

    Returns:
        The whole network, on every rank.

    Example:
        >>> kg.save(kg.distributed.gather_units(network), "network.npz")  # doctest: +SKIP
    """
    if not isinstance(network, KSTNetwork):
        raise TypeError(f"network must be a KSTNetwork; got {type(network).__name__}")
    for module in network.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # A forward pass leaves copies in place, which may have 16 bits.
    whole = KSTNetwork.from_config(network.config(), device="meta")
    held = footprint.held_bytes(network.inner, network.outer, network.repetitions + 1).total
    memory.require("the whole network", held, torch.device(device))
    for source, target in ((network.inner, whole.inner), (network.outer, whole.outer)):
        for name, tensor in named_tensors(source).items():
            full = tensor.detach()
            full = (full.full_tensor() if isinstance(full, DTensor) else full).to(device, copy=True)
            setattr(target, name, held_like(tensor, full))
        target.record_form()
    whole.inner.input_columns = network.inner.input_columns
    return whole.train(network.training)


def _check(network: KSTNetwork, mesh: DeviceMesh, options: dict[str, Any]) -> None:
    if not isinstance(network, KSTNetwork):
        raise TypeError(f"network must be a KSTNetwork; got {type(network).__name__}")
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh; got {type(mesh).__name__}")
    network.config()  # It refuses layers of other kinds.
    if any(isinstance(parameter, DTensor) for parameter in network.parameters()):
        raise ValueError("network is sharded already")
    if mesh.ndim > 3 or (mesh.ndim > 1 and not mesh.mesh_dim_names):
        raise ValueError(f"mesh must have one dimension, or two or three with names; got {mesh}")
    units, ranks = network.inner.out_features, mesh.size(mesh.ndim - 1)
    if mesh.ndim > 1 and _units_per_rank(network, mesh) * (ranks - 1) >= units:
        raise ValueError(
            f"{units} units over {ranks} ranks leave one with none, which fully_shard cannot gather"
        )
    if mesh.ndim == 1 and options:
        raise ValueError(f"{', '.join(options)} is for fully_shard, which a 1-D mesh does not use")


@functools.cache
def _sharded_class(cls: type) -> type:
    """A subclass keeps its own methods, and its ``super().forward`` is the sharded one."""
    if cls is KSTNetwork:
        return ShardedKSTNetwork
    return type(f"Sharded{cls.__name__}", (cls, ShardedKSTNetwork), {})


def _units_per_rank(network: KSTNetwork, mesh: DeviceMesh) -> int:
    """Returns the most units on a rank. As in torch.chunk, the last ranks may have fewer."""
    return -(-network.inner.out_features // mesh.size(mesh.ndim - 1))


def _placements(layer: GPLinear, side: int, name: str) -> list[Shard | Replicate]:
    dim = unit_dim(layer, side, name)
    return [Replicate() if dim is None else Shard(dim)]


def _from_first_rank(tensor: Tensor, mesh: DeviceMesh, *, skip_last: bool = False) -> Tensor:
    tensor = tensor.contiguous()
    for dim in range(mesh.ndim - skip_last):
        dist.broadcast(tensor, group=mesh.get_group(dim), group_src=0)
    return tensor


def _require_room(network: KSTNetwork, units: int, mesh: DeviceMesh, device: torch.device) -> None:
    """All ranks refuse if one must, so that none is left waiting."""
    held = footprint.held_bytes(network.inner, network.outer, units).total
    unknown = torch.iinfo(torch.int64).max
    left = memory.available_bytes(device)
    least = torch.tensor(unknown if left is None else left, device=device)
    for dim in range(mesh.ndim):
        dist.all_reduce(least, dist.ReduceOp.MIN, group=mesh.get_group(dim))
    if held > int(least):
        raise memory.refusal(
            f"a rank's share of {units:,} units", held, int(least), device, footprint.ADVICE
        )


def _drawn_shards(
    layer: GPLinear, side: int, own: range, seed: int, mesh: DeviceMesh, device: torch.device
) -> dict[str, Tensor]:
    """Returns the layer's tensors with new values, of which this rank holds its `own` units."""
    shards = draw_units(layer, side, own, seed, device)
    return {
        name: DTensor.from_local(
            shards[name], mesh, _placements(layer, side, name), shape=t.shape, stride=t.stride()
        )
        for name, t in named_tensors(layer).items()
    }
