"""The layers by the independent formulas, and a record of which backend ran."""

import contextlib
import re
from unittest import mock

import torch
from torch import nn

import kstgp_fast as kg
from kstgp_fast._core import formulas
from kstgp_fast._core.curves import Spec
from kstgp_fast._ops import dispatch
from kstgp_fast._ops.layer import LAYER
from kstgp_fast.backends import backend_for
from kstgp_fast.backends.gpu.features import Features

from . import oracle


def roughened(model):
    """Moves every parameter off its regular start, so that no term of a gradient is zero."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05 if "control_x" in name else 0.3)
    return model


def _convolution(layer, x, parameters):
    """Torch's own convolution, with one-hot weights, cuts out the patches."""
    rank, groups = len(layer.kernel_size), layer.groups
    inputs = parameters[1].shape[1]
    padding = layer.padding
    if layer.padding_mode != "zeros":
        margins = [size for size in reversed(padding) for _ in range(2)]
        x, padding = nn.functional.pad(x, margins, layer.padding_mode), 0
    one_hot = (
        torch.eye(inputs, dtype=x.dtype).repeat(groups, 1).unflatten(1, (-1, *layer.kernel_size))
    )
    convolve = (nn.functional.conv1d, nn.functional.conv2d, nn.functional.conv3d)[rank - 1]
    patches = convolve(x, one_hot, None, layer.stride, padding, layer.dilation, groups)
    patches = patches.movedim(-rank - 1, -1)
    patches = patches.reshape(*patches.shape[:-1], groups, inputs)
    patches = patches.repeat_interleave(layer.out_channels // groups, -2)
    return oracle.curves(patches, *parameters, layer.mean).sum(-1)


def formula(layer, x):
    """What the layer should give for x, in x's dtype on the CPU, and differentiable."""
    if isinstance(layer, kg.KSTNetwork | kg.GPNetwork | nn.Sequential):
        for part in getattr(layer, "layers", layer):
            x = formula(part, x)
        return x
    if isinstance(layer, nn.Linear):
        return x @ layer.weight.to(x).T + (0 if layer.bias is None else layer.bias.to(x))
    if not hasattr(layer, "curve_parameters"):
        return layer(x)
    parameters = [tensor.to(x) for tensor in layer.curve_parameters()]
    if isinstance(layer, kg.GPActivation):
        copies = x.shape[layer.dim] // layer.groups
        parameters = [tensor.repeat_interleave(copies, 0) for tensor in parameters]
        return oracle.gp_activation(x, *parameters, mean=layer.mean, dim=layer.dim, base=layer.base)
    bias = 0 if layer.bias is None else layer.bias.to(x)
    if isinstance(layer, kg.GPLinear):
        return layer.gain * oracle.gp_linear(x, *parameters, mean=layer.mean) + bias
    y = layer.gain * _convolution(layer, x, parameters) + bias
    return y.movedim(-1, -len(layer.kernel_size) - 1)


class ByFormula(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return formula(self.layer, x)


def leaves(model, x):
    return [x.clone().requires_grad_(), *(p for p in model.parameters() if p.requires_grad)]


def step(model, x, call=None):
    x, *parameters = leaves(model, x)
    y = (model if call is None else call)(x)
    return [y, *torch.autograd.grad(y.sin().sum(), [x, *parameters])]


def assert_all_close(got, want, limit):
    assert len(got) == len(want) > 0
    for index, (found, expected) in enumerate(zip(got, want, strict=True)):
        assert expected.any(), f"result {index} is all zero, so it shows nothing"
        error = oracle.error(found, expected)
        assert error <= limit, f"result {index}: error {error:.2e} is over {limit:.2e}"


@contextlib.contextmanager
def without_remembered_passes():
    """Every call inside asks the backend's `forward` and `backward`, where a spy can see it."""
    with (
        mock.patch.object(dispatch, "_calls", {}),
        mock.patch.object(LAYER, "whole_pass", return_value=None),
    ):
        yield


@contextlib.contextmanager
def kernels_seen(device="cpu"):
    """The set of `Spec.kernel` over every step that the device's current backend is asked for."""
    backend, seen = backend_for(torch.device(device)), set()

    def spy(step):
        def call(*args):
            seen.update(argument.kernel.name for argument in args if isinstance(argument, Spec))
            return step(*args)

        return call

    with contextlib.ExitStack() as stack:
        stack.enter_context(without_remembered_passes())
        for name in ("forward", "backward", "apply", "apply_backward"):
            stack.enter_context(mock.patch.object(backend, name, spy(getattr(backend, name))))
        yield seen


@contextlib.contextmanager
def steps_of(backend):
    """The set of the backend's steps that ran, among "forward" and "backward"."""
    ran = set()

    def spy(name, step):
        def call(*args):
            ran.add("backward" if name.endswith("backward") else "forward")
            return step(*args)

        return call

    with contextlib.ExitStack() as stack:
        stack.enter_context(without_remembered_passes())
        for name in ("forward", "backward"):  # A GPU's fused features are no method of a backend.
            own = spy(name, getattr(Features, name))
            stack.enter_context(mock.patch.object(Features, name, own))
        for name in dir(backend):
            if re.fullmatch(
                "(for|back)ward|(evaluate|tied|tied_derivative|features|jet|members)(_backward)?",
                name,
            ):
                spied = spy(name, getattr(backend, name))
                stack.enter_context(mock.patch.object(backend, name, spied))
        yield ran


@contextlib.contextmanager
def only_on_kernels(device="cpu"):
    """Fails unless the current backend runs, and no curve is evaluated by the formulas."""
    refuse = mock.Mock(side_effect=AssertionError("the formulas evaluated a curve"))
    with (
        steps_of(backend_for(torch.device(device))) as ran,
        mock.patch.multiple(formulas, evaluate=refuse, curve_derivatives=refuse),
    ):
        yield
    assert ran
