"""Higher derivatives, vmap and per-sample gradients: ``python -m bench.derivatives [PART ...]``."""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, func, nn

import kstgp_fast as kg
from kstgp_fast.benchmark.peers import GaussianBasis
from kstgp_fast.benchmark.timing import peak_bytes

from . import tasks
from .parts import CPU, Calls, compare, run_parts


def _networks(widths: Sequence[int]) -> dict[str, nn.Module]:
    layers: dict[str, Callable[[int, int], nn.Module]] = {
        "Gaussian basis": functools.partial(GaussianBasis, points=6),
        "default": kg.GPLinear,
        "own points": functools.partial(kg.GPLinear, tied=False),
    }
    return {
        name: nn.Sequential(*itertools.starmap(layer, itertools.pairwise(widths)))
        for name, layer in layers.items()
    }


def _laplacian_step(model: nn.Module, x: Tensor) -> None:
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    bends = [
        torch.autograd.grad(slope[:, d].sum(), x, create_graph=True)[0][:, d]
        for d in range(x.shape[1])
    ]
    loss = (torch.stack(bends).sum(0) - 1).square().mean()
    torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)


def laplacian() -> None:
    for widths, rows in (([2, 32, 32, 1], 2048), ([2, 5, 1], 4096)):
        x = 2 * torch.rand(rows, 2) - 1
        calls: Calls = {
            name: functools.partial(_laplacian_step, model, x)
            for name, model in _networks(widths).items()
        }
        compare(f"a step with a Laplacian loss, {widths} on {rows} rows", calls, 15)


def _helmholtz_step(task: tasks.Helmholtz, model: nn.Module) -> None:
    task.training_loss(model).backward()


def jet() -> None:
    for widths in ([2, 16, 1], [2, 32, 32, 1]):
        model = kg.GPNetwork(widths)
        ways = {"nested autograd": tasks.by_autograd, "kg.jet": kg.jet}
        calls: Calls = {
            name: functools.partial(_helmholtz_step, tasks.Helmholtz(0, way), model)
            for name, way in ways.items()
        }
        compare(f"a step on Helmholtz's equation, {widths} on 1024 rows", calls, 41)


def ensemble() -> None:
    x, members = torch.randn(64, 5), [kg.GPNetwork([5, 4, 1]) for _ in range(64)]
    state = func.stack_module_state(members)
    mapped = func.vmap(lambda *own: func.functional_call(members[0], own, (x,)))
    wide, together = kg.GPNetwork([5, 256, 1]), kg.Ensemble(members)
    calls: Calls = {
        "one [5, 256, 1]": lambda: wide(x).square().sum().backward(),
        "Ensemble": lambda: together(x).square().sum().backward(),
        "vmap": lambda: mapped(*state).square().sum().backward(),
        "in turn": lambda: [member(x).square().sum().backward() for member in members],
    }
    compare("a step of 64 networks of [5, 4, 1] on 64 rows", calls, 41)


def _per_sample_gradients(model: nn.Module, x: Tensor) -> object:
    def loss(parameters: dict[str, Tensor], row: Tensor) -> Tensor:
        y: Tensor = func.functional_call(model, parameters, (row[None],))
        return y.square().sum()

    parameters = {name: p.detach() for name, p in model.named_parameters()}
    return func.vmap(func.grad(loss), (None, 0))(parameters, x)


def per_sample() -> None:
    x, models = torch.randn(256, 32), _networks([32, 32, 1])
    calls: Calls = {
        name: functools.partial(_per_sample_gradients, model, x) for name, model in models.items()
    }
    compare("per-sample gradients, [32, 32, 1] on 256 rows", calls, 15)


def vmap() -> None:
    for rows, (name, model) in itertools.product((256, 4096), _networks([32, 32, 1]).items()):
        x = torch.randn(rows, 32)
        calls: Calls = {
            "one batch": functools.partial(model, x),
            "vmap": functools.partial(func.vmap(model), x),
        }
        compare(f"the forward pass of [32, 32, 1] on {rows} rows, {name}", calls, 41)


def memory() -> None:
    print("the peak memory of a step with a Laplacian loss, [2, width, width, 1]")
    for rows, width in itertools.product((8192, 16384), (64, 128)):
        model = _networks([2, width, width, 1])["default"]
        step = functools.partial(_laplacian_step, model, 2 * torch.rand(rows, 2) - 1)
        step()
        peak = peak_bytes(step, CPU) or 0
        each = f"{peak / (rows * width):.0f} bytes for each row and unit"
        print(f"  {rows} rows, width {width}: {peak / 1e6:.0f} MB, {each}")


PARTS = {part.__name__: part for part in (laplacian, jet, ensemble, per_sample, vmap, memory)}

if __name__ == "__main__":
    run_parts(PARTS, __doc__)
