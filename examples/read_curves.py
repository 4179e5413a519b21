"""Learns y = sin(3 a) + b^2 with one layer, and draws its two curves with their control points."""

from pathlib import Path

import torch
from matplotlib import pyplot

import kstgp_fast as kg


def main(picture: Path = Path("curves.png")) -> float:
    torch.manual_seed(0)
    x = 2 * torch.rand(1000, 2) - 1
    y = torch.sin(3 * x[:, :1]) + x[:, 1:] ** 2

    layer = kg.GPLinear(2, 1)
    optimizer = torch.optim.Adam(kg.parameter_groups(layer, lr=0.1))
    for _ in range(300):
        optimizer.zero_grad()
        loss = (layer(x) - y).square().mean()
        loss.backward()
        optimizer.step()

    # As an activation, each input's curve is evaluated apart from the other's.
    own = [tensor[0].detach() for tensor in layer.curve_parameters()]
    grid = torch.linspace(-1, 1, 200)
    curves = layer.gain * kg.functional.gp_activation(
        grid[:, None].expand(-1, 2), *own, mean=layer.mean
    )
    figure, axes = pyplot.subplots(1, 2, figsize=(7, 2.1), layout="constrained")
    for index, (axis, name) in enumerate(zip(axes, "ab", strict=True)):
        axis.plot(grid, curves[:, index], label="learned curve")
        axis.plot(own[0][index], layer.gain * own[1][index], "o", label="control points")
        axis.set_xlabel(name)
        axis.spines[["top", "right"]].set_visible(False)
    axes[1].legend(frameon=False)
    figure.savefig(picture, dpi=100)
    pyplot.close(figure)
    return loss.sqrt().item()


if __name__ == "__main__":
    print(f"RMSE {main():.3f}; the curves are in curves.png")
