"""Writes an exported program that takes gradients inside, with the installed release.

    PYTHONPATH=<a checkout of the release> python write_slopes.py <folder>

A release's fixtures are written once and never again: later releases must read them as they are.
"""

import sys
from pathlib import Path

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import kstgp_fast as kg

if __name__ == "__main__":
    torch.manual_seed(0)
    layer, frozen = kg.GPLinear(2, 3), kg.freeze(kg.GPLinear(3, 2))
    conv, x = kg.GPConv1d(2, 1, 2), torch.rand(4, 2)

    def slopes(x):
        x = x.detach().requires_grad_()
        y = conv(frozen(layer(x)).T[None])
        return torch.autograd.grad(y.sin().sum(), [x, conv.control_y])

    program = torch.export.export(make_fx(slopes)(x), (x,))
    for node in program.graph.nodes:  # These would hold the writer's paths.
        node.meta.pop("stack_trace", None)
    torch.export.save(program, Path(sys.argv[1], "slopes.pt2"))
    torch.save((x, slopes(x)), Path(sys.argv[1], "slopes.pt"))
