"""Stores models in every way that release d56d63e offers.

    PYTHONPATH=<a built checkout of the release> python write_models.py <folder>

Each builder below is a user's program. The tests run the same programs on today's package, and
load into them what the release stored.
"""

import sys
import warnings
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import kstgp_fast as kg

TOKENS = torch.arange(8).view(2, 4)


def plain_layers():
    return nn.Sequential(
        nn.Unflatten(1, (1, 3)),
        kg.GPConv1d(1, 2, 2, num_points=3),
        kg.GPActivation(2, 3, dim=1),
        nn.Flatten(),
        kg.GPLinear(4, 3, 3),
        kg.KSTNetwork(3, 2, num_points=3),
        kg.GPNetwork([2, 2, 2], 3),
    )


def layers_with_options():
    return nn.Sequential(
        nn.Unflatten(1, (1, 3, 1, 1)),
        kg.GPConv3d(1, 2, (2, 1, 1), num_points=3, tied=True, kernel="cauchy"),
        kg.GPActivation(2, 3, dim=1, base="gelu", kernel="cauchy"),
        nn.Flatten(),
        kg.GPLinear(4, 3, 3, mean="zero", gain=0.3, kernel="cauchy", learn_kernel=True),
        kg.GPActivation(1, 3, base="tanh", learn_kernel=True),
        kg.KSTNetwork.paper(3, 2, num_points=3),
    )


def swapped(**options):
    """ELU is no fused base, and the ReLU works in place."""
    model = nn.Sequential(
        nn.Linear(3, 3), nn.GELU(), nn.Linear(3, 3), nn.ELU(), nn.Linear(3, 2), nn.ReLU(True)
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        kg.swap(model, [nn.Linear, nn.GELU, nn.ELU, nn.ReLU], num_points=3, **options)
    return model


def grown():
    network = kg.KSTNetwork(3, num_points=3)
    network.grow(3)
    return network


PROGRAMS = {
    "plain": plain_layers,
    "options": layers_with_options,
    "swap": swapped,
    "swap_with_base": lambda: swapped(base="auto"),
    "grown": grown,
}
NETWORKS = {
    "format_2": lambda: kg.KSTNetwork(3, num_points=3, kernel="cauchy", tied=True),
    "format_3": lambda: kg.GPNetwork([3, 2, 1], 3, kernel="fitted"),
}


def precise_network():
    return kg.GPNetwork([3, 1], 16, dtype=torch.float64)


def small_gpt(**options):
    import transformers

    sizes = {"vocab_size": 8, "n_positions": 4, "n_embd": 2, "n_layer": 1, "n_head": 1}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=1.0)
    model = transformers.GPT2LMHeadModel(config).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        kg.swap(model, ["*.mlp.act", "*.c_fc"], num_points=3, **options)
    return model


def optimizer_of(model):
    return torch.optim.Adam(kg.parameter_groups(model, lr=0.05))


def train_step(model, optimizer, x):
    optimizer.zero_grad()
    model(x).sin().sum().backward()
    optimizer.step()


@torch.no_grad()
def shaken(model):
    for parameter in model.parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def write_programs(folder, x):
    expected = {}
    for name, build in PROGRAMS.items():
        model = shaken(build())
        train_step(model, optimizer := optimizer_of(model), x)
        model.zero_grad()
        frozen = kg.freeze(model)
        states = {"state": model.state_dict(), "frozen": frozen.state_dict()}
        save_file(model.state_dict(), folder / f"{name}.safetensors")
        torch.save({"model": model, "frozen": frozen}, folder / f"{name}.pickle")
        torch.save(states | {"optimizer": optimizer.state_dict()}, folder / f"{name}.pt")
        if name in ("plain", "swap"):
            kg.distributed.save_checkpoint(folder / f"{name}_checkpoint", 1, model, optimizer)
        if name == "options":
            write_exported(model, x, folder / "options.pt2")
        expected[name] = model(x).detach()
        train_step(model, optimizer, x)
        expected[f"{name} after the next step"] = model(x).detach()
    return expected


def write_exported(model, x, path):
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    for node in program.graph.nodes:  # A stack trace holds the paths of the machine.
        node.meta.pop("stack_trace", None)
    torch.export.save(program, path)


def write_networks(folder, x):
    expected = {}
    for name, build in NETWORKS.items():
        kg.save(network := shaken(build()), folder / f"{name}.npz")
        expected[name] = network(x).detach()
    rows = 8 * torch.rand(400, 3, dtype=torch.float64) - 4
    kg.fit(network := precise_network(), rows, rows.mul(2).sin().sum(1), max_points=16)
    frozen = kg.freeze(network)
    torch.save({"state": network.state_dict(), "frozen": frozen.state_dict()}, folder / "fit.pt")
    torch.save(frozen, folder / "fit.pickle")
    return expected | {"fit": network(x.double()).detach()}


def write_pretrained(folder):
    expected = {}
    for name, options in {"gpt": {}, "gpt_with_base": {"base": "auto", "tied": True}}.items():
        kg.record_layers(model := shaken(small_gpt(**options)))
        model.save_pretrained(folder / name)
        # A layer norm over two numbers magnifies float32's rounding, which differs between CPUs.
        expected[name] = model.double()(TOKENS).logits.detach()
    return expected


if __name__ == "__main__":
    torch.manual_seed(0)
    target, rows = Path(sys.argv[1]), torch.randn(8, 3)
    found = write_programs(target, rows) | write_networks(target, rows) | write_pretrained(target)
    torch.save(found | {"x": rows}, target / "expected.pt")
