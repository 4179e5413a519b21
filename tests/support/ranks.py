"""Checks that run on every rank of a group. test_distributed.py starts them."""

import contextlib
import os
import runpy
import signal
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import kstgp_fast as kg
from kstgp_fast import distributed as kd

from .layers import kernels_seen
from .networks import assert_all_close, network, oracle_output
from .oracle import error

ROWS = 12
EXAMPLE = Path(__file__).parents[2] / "examples" / "train_distributed.py"


class Layout:
    """One kind of parallelism: how it wraps a network, and this rank's rows of a batch."""

    def __init__(self, kind):
        self.kind, ranks = kind, dist.get_world_size()
        shape = {"units": (1, ranks), "2d": (2, ranks // 2)}.get(kind, (ranks, 1))
        self.mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "units"))
        self.parts = shape[0]

    def wrap(self, net, **options):
        if self.kind == "ddp":
            return DistributedDataParallel(net)
        if self.kind == "fsdp":
            return fully_shard(net, mesh=self.mesh["data"], **options)
        return kd.shard_units(
            net, self.mesh if self.kind == "2d" else self.mesh["units"], **options
        )

    def rows(self, tensor):
        return tensor.chunk(self.parts)[self.mesh.get_local_rank("data")]


def whole(tensors):
    return [t.full_tensor() if isinstance(t, DTensor) else t for t in tensors]


def batch(step):
    x = torch.randn(ROWS, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(step))
    return x, x[:, :2].sin()


class Run:
    def __init__(self, model, rows=lambda tensor: tensor):
        self.model, self.rows = model, rows
        self.optimizer = torch.optim.AdamW(kg.parameter_groups(model, 0.03, weight_decay=0.1))
        getattr(model, "module", model).damp_levels(self.optimizer)
        self.extra = {"schedule": torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 12)}

    def train(self, steps):
        for step in steps:
            x, target = map(self.rows, batch(step))
            self.optimizer.zero_grad()
            (self.model(x) - target).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
            self.optimizer.step()
            self.extra["schedule"].step()
        return self

    def assert_matches(self, other):
        assert_all_close(whole(self.model.parameters()), other.model.parameters(), 1e-9)


def matches_one_process(layout, variant, **options):
    """Outputs and gradients against the oracle, and ten steps against one process."""
    single = network(variant, **options)
    # Only fully_shard leaves it to the user to start every rank with the same values.
    seed = 0 if layout.kind == "fsdp" else dist.get_rank()
    model = layout.wrap(network(variant, seed=seed, **options))
    x, target = batch(0)
    own_x = layout.rows(x).clone().requires_grad_()
    want, got = oracle_output(single, x.requires_grad_()), model(own_x)
    (want - target).square().mean().backward()
    (got - layout.rows(target)).square().mean().backward()
    assert error(got, layout.rows(want)) < 1e-9
    assert error(own_x.grad / layout.parts, layout.rows(x.grad)) < 1e-8
    grads = whole(p.grad for p in model.parameters())
    assert_all_close(grads, [p.grad for p in single.parameters()], 1e-8)
    Run(model, layout.rows).train(range(10)).assert_matches(Run(single).train(range(10)))


def mixed_precision(layout):
    single, x = network(dtype=torch.float32), batch(0)[0].float()
    options = {}
    if layout.kind in ("fsdp", "2d"):
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = layout.wrap(network(dtype=torch.float32), **options)
    with torch.autocast("cpu", torch.bfloat16, enabled=not options):
        y = model(layout.rows(x))
    want = oracle_output(single, x)
    y.float().square().mean().backward(), want.square().mean().backward()
    grads = whole(p.grad for p in model.parameters())
    assert (y.dtype, grads[0].dtype) == (torch.bfloat16, torch.float32)
    assert error(y, layout.rows(want)) < 0.02
    assert_all_close(grads, [p.grad for p in single.parameters()], 0.05)
    if options:
        with torch.no_grad():
            model(layout.rows(x))
        with pytest.raises(TypeError, match="cannot grow"):
            model.grow(9)
        assert_all_close(kd.gather_units(model).parameters(), single.parameters(), 1e-15)


class Watch(TorchDispatchMode):
    """Records every collective, and the largest tensor that is really allocated."""

    def __init__(self):
        super().__init__()
        self.collectives, self.largest = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # DTensor then runs, and its local operations come here.
        result = operator(*args, **kwargs or {})
        if "c10d" in operator.namespace:
            self.collectives.append((operator.__name__, tuple(args[0][0].shape)))
        elif type(result) is torch.Tensor and not result.is_meta:
            self.largest = max(self.largest, result.numel())
        return result


def communicates_twice_at_most(layout):
    units = 7 if torch.__version__ >= "2.13" else 8  # docs/scaling.md says why.
    model, x = layout.wrap(network("learned kernel", units)), batch(0)[0]
    forward, backward = ("allreduce_.default", (ROWS, 2)), ("allreduce_.default", (ROWS, 5))
    for needs_grad, expected in ((False, [forward]), (True, [forward, backward])):
        with Watch() as watch:
            model(x.requires_grad_(needs_grad)).sum().backward()
        assert watch.collectives == expected, watch.collectives


def second_derivatives(layout):
    single, model = network("tied"), layout.wrap(network("tied"))
    x = batch(0)[0].requires_grad_()

    def gradients(function, net):
        (slope,) = torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)
        return whole(torch.autograd.grad(slope.square().sum(), [x, *net.parameters()]))

    want = gradients(lambda x: oracle_output(single, x), single)
    assert_all_close(gradients(model, model), want, 1e-8)


def starts_from_meta(layout, variant, units):
    """The first rank's seed gives what it gives on a mesh of one, however it is cut into draws."""
    alone = Layout("ddp").mesh["units"]
    single = kd.gather_units(kd.shard_units(network(variant, units, device="meta"), alone))
    with mock.patch.object(kd.initial, "_DRAW_ELEMENTS", 40):
        model = layout.wrap(network(variant, units, device="meta", seed=dist.get_rank()))
    gathered = kd.gather_units(model)
    assert type(gathered) is kg.KSTNetwork
    assert_all_close(gathered.state_dict().values(), single.state_dict().values(), 1e-15)
    Run(model, layout.rows).train(range(2)).assert_matches(Run(single).train(range(2)))


def no_rank_builds_it_all(layout):
    planned = kg.KSTNetwork(256, repetitions=599, device="meta")
    with Watch() as watch:
        model = layout.wrap(planned)
        model(torch.zeros(1, 256))
    share = model.inner.control_y.to_local()
    assert share.shape == (200, 256, 6)
    assert len(share.unique(dim=0)) == 200
    assert watch.largest < 0.4 * model.inner.control_y.numel(), watch.largest


def refusals(layout):
    model, mesh = layout.wrap(network()), layout.mesh["units"]
    huge = kg.KSTNetwork(10**6, repetitions="kolmogorov", device="meta")
    for call, message in [
        (lambda: layout.wrap(model), "sharded already"),
        (lambda: layout.wrap(huge), "share of 1,000,001 units needs 56 TB"),
        (lambda: layout.wrap(model.inner), "must be a KSTNetwork"),
        (lambda: kd.shard_units(network(), None), "must be a DeviceMesh"),
        (lambda: kd.shard_units(network(), mesh, mp_policy=None), "is for fully_shard"),
        (lambda: model.grow(9), "cannot grow"),
        (model.fit_kernel, "gather_units"),
        (model.reset_parameters, "cannot be reset"),
        (lambda: model(torch.zeros(3, 4, dtype=torch.float64)), "5 features"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def subclass_as_a_head(layout):
    class Doubled(kg.KSTNetwork):
        def forward(self, x):
            return 2 * super().forward(x)

    def build():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(5, 3), Doubled(3, 2, repetitions=2)).double()

    single, model = build(), build()
    layout.wrap(model[1])
    for net in (single, model):
        net(batch(0)[0]).square().sum().backward()
    grads = whole(p.grad for p in model.parameters())
    assert_all_close(grads, [p.grad for p in single.parameters()], 1e-12)


def grows_under_ddp():
    layout, net, single = Layout("ddp"), network(units=2), Run(network(units=2)).train(range(2))
    run = Run(layout.wrap(net), layout.rows).train(range(2))
    torch.manual_seed(dist.get_rank())
    net.grow(5, run.optimizer)
    run.model = layout.wrap(net)
    torch.manual_seed(0)
    single.model.grow(5, single.optimizer)
    run.train(range(2, 5)).assert_matches(single.train(range(2, 5)))


def resume_and_train(kind, folder, start):
    """Takes over from whichever group saved last, and must stay on one process's course."""
    layout = Layout(kind)
    run = Run(layout.wrap(network(seed=start)), layout.rows)
    assert kd.load_checkpoint(folder, run.model, run.optimizer, extra=run.extra) == (start or None)
    run.train(range(start, start + 2)).assert_matches(Run(network()).train(range(start + 2)))
    kd.save_checkpoint(folder, start + 2, run.model, run.optimizer, extra=run.extra)


def two_ranks():
    for kind in ("ddp", "fsdp", "units"):
        layout = Layout(kind)
        matches_one_process(layout, "default")
        matches_one_process(layout, "tied", block_size=2)
        with kernels_seen() as seen:
            matches_one_process(layout, "cauchy", block_size=2)
        assert seen == {"cauchy"}
        mixed_precision(layout)
    for check in (communicates_twice_at_most, second_derivatives, refusals, subclass_as_a_head):
        check(layout)
    starts_from_meta(layout, "cauchy", 7)
    grows_under_ddp()


def three_ranks():
    matches_one_process(Layout("ddp"), "learned kernel")
    matches_one_process(Layout("fsdp"), "default")
    layout = Layout("units")
    matches_one_process(layout, "default")
    matches_one_process(layout, "tied", units=4, block_size=1)  # The last rank has no unit.
    starts_from_meta(layout, "default", 7)
    starts_from_meta(layout, "tied", 4)
    no_rank_builds_it_all(layout)


def two_by_two():
    layout = Layout("2d")
    matches_one_process(layout, "default", block_size=2)
    matches_one_process(layout, "tied")
    mixed_precision(layout)
    starts_from_meta(layout, "default", 7)
    with pytest.raises(ValueError, match="leave one with none"):
        layout.wrap(network(units=1))


def dies_in_mid_run():
    run = Run(Layout("units").wrap(network())).train(range(2))
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    run.train(range(2, 4))


def example(log, *runs):
    """examples/train_distributed.py with each of these arguments, writing to the log."""
    script = runpy.run_path(str(EXAMPLE))
    with open(log, "a") as file, contextlib.redirect_stdout(file):
        for argv in runs:
            script["train"](script["parse"](argv), torch.device("cpu"))
