"""Varied small networks, and their outputs by the oracle."""

import torch

import kstgp_fast as kg

from . import oracle

VARIANTS = {
    "default": {},
    "learned kernel": {"learn_kernel": True, "mean": "zero"},
    "tied": {"tied": True, "learn_kernel": True, "init": kg.CurveInit(points="random")},
    "cauchy": {"kernel": "cauchy"},
}


def network(variant="default", units=7, dtype=torch.float64, seed=0, **options):
    torch.manual_seed(seed)
    built = kg.KSTNetwork(
        5, 2, repetitions=units - 1, num_points=4, dtype=dtype, **VARIANTS[variant], **options
    )
    torch.nn.init.normal_(built.outer.bias)
    return built


def oracle_output(network, x):
    x = x.double()
    for layer in network.layers:
        parameters = [tensor.double() for tensor in layer.curve_parameters()]
        x = layer.gain * oracle.gp_linear(x, *parameters, mean=layer.mean)
        x = x if layer.bias is None else x + layer.bias
    return x


def assert_all_close(got, want, tolerance):
    errors = [oracle.error(a, b) for a, b in zip(got, want, strict=True)]
    assert errors
    assert all(error < tolerance for error in errors), errors
