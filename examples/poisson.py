"""Solves -laplacian(u) = f on [-1, 1]^2, with u = 0 on the edge, by a physics-informed loss.

The loss holds second derivatives of the network, so its gradient is of third order. Four networks
get the same training, each until its relative error is under 1e-3.
"""

import argparse
import math
import time

import torch
from torch import Tensor, nn

import kstgp_fast as kg
from kstgp_fast.benchmark.peers import GaussianBasis, siren

GOAL = 1e-3
ADAM_STEPS, LBFGS_STEPS_AT_ONCE = 100, 25


def solution(x: Tensor) -> Tensor:
    return torch.sin(math.pi * x).prod(1)


def trial(model: nn.Module, x: Tensor) -> Tensor:
    """The factor is zero on the edge, so the loss needs no term for it."""
    return (1 - x[:, 0] ** 2) * (1 - x[:, 1] ** 2) * model(x)[:, 0]


def by_autograd(model: nn.Module, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gives what kg.jet does, for any network with one output."""
    value = model(x := x.clone().requires_grad_())
    (first,) = torch.autograd.grad(value.sum(), x, create_graph=True)
    second = [torch.autograd.grad(first[:, d].sum(), x, create_graph=True)[0][:, d] for d in (0, 1)]
    return value, first[:, None], torch.stack(second, 1)[:, None]


def loss(model: nn.Module, x: Tensor) -> Tensor:
    value, first, second = (kg.jet if isinstance(model, kg.GPNetwork) else by_autograd)(model, x)
    # This is the product rule for `trial`, along each input.
    sides = 1 - x**2
    bends = sides.flip(1) * (sides * second[:, 0] - 4 * x * first[:, 0] - 2 * value)
    return (bends.sum(1) + 2 * math.pi**2 * solution(x)).square().mean()


def network() -> nn.Module:
    return kg.GPNetwork([2, 16, 1])


def gaussian_network() -> nn.Module:
    return nn.Sequential(GaussianBasis(2, 16, 6), GaussianBasis(16, 1, 6))


def tanh_network() -> nn.Module:
    return nn.Sequential(
        nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)
    )


def solve(name: str, model: nn.Module, steps: int) -> float:
    """Adam finds the solution's shape, and L-BFGS its digits."""
    points = 2 * torch.quasirandom.SobolEngine(2).draw(1024) - 1
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 51)] * 2)
    adam = torch.optim.Adam(kg.parameter_groups(model, lr=0.03))
    lbfgs = torch.optim.LBFGS(
        model.parameters(), max_iter=LBFGS_STEPS_AT_ONCE, line_search_fn="strong_wolfe"
    )

    def evaluate() -> Tensor:
        model.zero_grad()
        value = loss(model, points)
        value.backward()
        return value.detach()

    taken, error, start = 0, math.inf, time.perf_counter()
    while taken < steps and not error < GOAL:
        optimizer, count = (adam, 1) if taken < ADAM_STEPS else (lbfgs, LBFGS_STEPS_AT_ONCE)
        optimizer.step(evaluate)
        taken += count
        if optimizer is lbfgs or taken == steps:
            with torch.no_grad():
                error = float((trial(model, grid) - solution(grid)).norm() / solution(grid).norm())
    seconds = time.perf_counter() - start
    print(f"{name:<16} relative error {error:.1e} after {taken} steps and {seconds:.1f} s")
    return error


def main(steps: int = 1000) -> float:
    networks = {
        "curves": network,
        "Gaussian basis": gaussian_network,
        "tanh MLP": tanh_network,
        "SIREN": lambda: siren(2, 32, 32, 1, frequency=3),
    }
    errors = {}
    for name, build in networks.items():
        torch.manual_seed(0)
        errors[name] = solve(name, build(), steps)
    return errors["curves"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="the most for each network")
    main(parser.parse_args().steps)
