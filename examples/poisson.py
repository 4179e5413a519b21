"""Solves -laplacian(u) = f on [-1, 1]^2, with u = 0 on the edge, by a physics-informed loss.

The loss holds second derivatives of the network, so its gradient is of third order. Three networks
get the same training, each until its relative error is under 1e-3.
"""

import argparse
import math
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import kstgp_fast as kg
from kstgp_fast.benchmark.peers import GaussianBasis

Network = Callable[[Tensor], Tensor]
GOAL = 1e-3
ADAM_STEPS, LBFGS_STEPS_AT_ONCE = 100, 25


def solution(x: Tensor) -> Tensor:
    return torch.sin(math.pi * x).prod(1)


def trial(model: Network, x: Tensor) -> Tensor:
    """The factor is zero on the edge, so the loss needs no term for it."""
    return (1 - x[:, 0] ** 2) * (1 - x[:, 1] ** 2) * model(x)[:, 0]


def laplacian(u: Tensor, x: Tensor) -> Tensor:
    (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    return sum(
        torch.autograd.grad(slope[:, d].sum(), x, create_graph=True)[0][:, d] for d in (0, 1)
    )


def loss(model: Network, points: Tensor) -> Tensor:
    x = points.clone().requires_grad_()
    return (laplacian(trial(model, x), x) + 2 * math.pi**2 * solution(points)).square().mean()


def network() -> nn.Module:
    inner = kg.GPLinear(2, 16)
    return nn.Sequential(inner, kg.GPLinear(16, 1, domain=(-2, 2)))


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
    networks = {"curves": network, "Gaussian basis": gaussian_network, "tanh MLP": tanh_network}
    errors = {}
    for name, build in networks.items():
        torch.manual_seed(0)
        errors[name] = solve(name, build(), steps)
    return errors["curves"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="the most for each network")
    main(parser.parse_args().steps)
