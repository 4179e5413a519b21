"""The layer as one would write it in ordinary torch: the baseline of the demo and the benchmark.

It keeps tensors of rows x outputs x inputs x points for autograd, and solves in the input's dtype.
"""

from torch import Tensor

from .._core import formulas
from ..nn.linear import GPLinear


def plain_layer(layer: GPLinear, x: Tensor) -> Tensor:
    neurons = layer.curve_parameters().expanded()
    y = formulas.evaluate("summed", x, formulas.solve(*neurons, mean=layer.mean, gain=layer.gain))
    return y if layer.bias is None else y + layer.bias
