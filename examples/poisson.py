"""Solves -laplacian(u) = f on [-1, 1]^2, with u = 0 on the edge, by a physics-informed loss.

The loss holds second derivatives of the network, so its gradient is of third order.
"""

import argparse
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

import kstgp_fast as kg


def solution(x: Tensor) -> Tensor:
    return torch.sin(math.pi * x).prod(1)


def laplacian(u: Tensor, x: Tensor) -> Tensor:
    (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    return sum(
        torch.autograd.grad(slope[:, d].sum(), x, create_graph=True)[0][:, d] for d in (0, 1)
    )


def loss(model: Callable[[Tensor], Tensor], rows: int = 256) -> Tensor:
    inside = (2 * torch.rand(rows, 2) - 1).requires_grad_()
    residual = laplacian(model(inside), inside) + 2 * math.pi**2 * solution(inside.detach())
    edge = 2 * torch.rand(rows, 2) - 1
    edge = edge / edge.abs().amax(1, keepdim=True)
    return 0.01 * residual.square().mean() + model(edge).square().mean()


def network() -> nn.Module:
    inner = kg.GPLinear(2, 5, 8, kernel="cauchy")
    return nn.Sequential(inner, kg.GPLinear(5, 1, 8, domain=(-2, 2), kernel="cauchy"))


def main(steps: int = 1000) -> float:
    torch.manual_seed(0)
    model = network()
    optimizer = torch.optim.Adam(kg.parameter_groups(model, lr=0.03))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 51)] * 2)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
        schedule.step()
        if step % 100 == 0 or step == steps:
            error = ((model(grid)[:, 0] - solution(grid)).norm() / solution(grid).norm()).item()
            print(f"step {step}: relative error {error:.2%}")
    return error


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    main(parser.parse_args().steps)
