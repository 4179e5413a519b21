"""The tied steps of a backend that has the launches of launches.py."""

import functools
import math
from abc import abstractmethod

import torch
from torch import Tensor

from ..._core import convolution
from ..._core.curves import CENTRES, LENGTHSCALE, Grads, Solved, Spec, WantedGradients, point_count
from ..base import Backend, WholePass
from ..reference import REFERENCE
from . import product
from .features import Features, contiguous
from .launches import FeatureShape, Launches
from .product import Product


class GpuBackend(Backend):
    fuses_tied_derivatives = True

    @abstractmethod
    def feature_launches(self, shape: FeatureShape, device: torch.device) -> Launches: ...

    @abstractmethod
    def processors(self, device: torch.device) -> int: ...

    def whole_pass(self, x: Tensor, control_y: Tensor, spec: Spec) -> WholePass | None:
        if spec.layout != "tied" or spec.members or not _takes_as_it_is(x, control_y, spec):
            return None
        passes = self._product(x, control_y, spec)
        return passes if passes.is_whole else None

    def feature_pass(self, x: Tensor, points: int, curves: int, spec: Spec) -> WholePass | None:
        if not x.numel():
            return None
        dtype = x.dtype if spec.autocast == "off" else getattr(torch, spec.autocast)
        features = self._unpadded(x, points, curves, spec, dtype)
        return features if features.launches.fuses_solve else None

    def convolution_method(self, x: Tensor, solved: Solved, spec: Spec) -> convolution.Method:
        # The product knows nothing of the lines that the coefficients may leave out.
        coefficients = solved.coefficients if solved.slopes is None else None
        if coefficients is not None and _takes_as_it_is(x, coefficients, spec):
            return convolution.Method.IMAGES
        return convolution.Method.PATCHES

    def tied(
        self, x: Tensor, basis: Tensor, control_y: Tensor, bias: Tensor | None, spec: Spec
    ) -> Tensor:
        if not (x.numel() and control_y.numel()):
            return REFERENCE.tied(x, basis, control_y, bias, spec)
        return self._product(x, control_y, spec).output(x, basis, control_y, bias, None)

    def tied_derivative(
        self, x: Tensor, basis: Tensor, control_y: Tensor, spec: Spec, factors: Tensor
    ) -> Tensor:
        if not (x.numel() and control_y.numel()):
            return x.new_zeros(x.shape[0], control_y.shape[0])
        return self._product(x, control_y, spec).output(x, basis, control_y, None, factors)

    def tied_backward(
        self,
        grad: Tensor,
        x: Tensor,
        basis: Tensor,
        control_y: Tensor,
        spec: Spec,
        wanted: WantedGradients,
    ) -> Grads:
        return self.tied_derivative_backward(grad, x, basis, control_y, spec, wanted)

    def tied_derivative_backward(
        self,
        grad: Tensor,
        x: Tensor,
        basis: Tensor,
        control_y: Tensor,
        spec: Spec,
        wanted: WantedGradients,
        factors: Tensor | None = None,
    ) -> Grads:
        if not (x.numel() and control_y.numel()):
            pairs = zip((x, basis, control_y), (*wanted[:2], wanted.control_y), strict=True)
            return [tensor.new_zeros(tensor.shape) if want else None for tensor, want in pairs]
        if wanted.kernel:  # Its gradients are differences of large terms, which 16 bits would lose.
            spec = spec._replace(autocast="off")
        passes = self._product(x, control_y, spec)
        return passes.gradients(grad, x, basis, control_y, wanted, factors)

    def features(
        self, x: Tensor, basis: Tensor, spec: Spec, factors: Tensor | None = None
    ) -> Tensor:
        (inputs, _, curves), rows = basis.shape, x.shape[0]
        if not x.numel():
            return x.new_empty(inputs, curves, rows)
        features = self._unpadded(x, point_count(basis), curves, spec, x.dtype)
        matrix = features.matrix(*contiguous((x, basis.permute(2, 1, 0), factors)), rows)  # type: ignore[call-arg]
        return matrix.view(rows, curves, inputs).permute(2, 1, 0).contiguous()

    def features_backward(
        self,
        grad: Tensor,
        x: Tensor,
        basis: Tensor,
        spec: Spec,
        wanted: WantedGradients,
        factors: Tensor | None = None,
    ) -> Grads:
        grad_x = x.new_empty(x.shape) if wanted.x else None
        if not x.numel():
            return [grad_x, basis.new_zeros(basis.shape) if wanted.curves else None]
        points, matrix = point_count(basis), grad.to(x.dtype).permute(2, 1, 0).flatten(1)
        features = self._unpadded(x, points, basis.shape[2], spec, x.dtype)
        matrix, x, basis, factors = contiguous((matrix, x, basis.permute(2, 1, 0), factors))
        asked = wanted._replace(control_y=False)
        if (partials := features.gradients(matrix, x, basis, factors, grad_x, asked)) is None:
            return [grad_x, None]
        found = partials.sum(0)
        if (
            not features.launches.is_one_pass
        ):  # Each pass leaves the shared fields in another curve.
            shared = found[:, LENGTHSCALE : CENTRES + points]
            shared[0], shared[1:] = shared.sum(0), 0
        return [grad_x, found.permute(2, 1, 0).contiguous()]

    def _product(self, x: Tensor, control_y: Tensor, spec: Spec) -> Product:
        return _product(self, x.device, spec, x.shape, control_y.shape, x.dtype, control_y.dtype)

    def _unpadded(
        self, x: Tensor, points: int, curves: int, spec: Spec, dtype: torch.dtype
    ) -> Features:
        rows, inputs = x.shape
        shape = FeatureShape(spec, x.dtype, x.dtype, dtype, inputs, points, curves, inputs * curves)
        return _features(self, x.device, shape, rows)


def _takes_as_it_is(x: Tensor, control_y: Tensor, spec: Spec) -> bool:
    """Whether a Product serves. Other convolutions are first cut into rows."""
    if not (x.numel() and control_y.numel()):
        return False
    if spec.patches is None:
        return True
    width = product.padded_width(*control_y.shape[1:], spec)  # type: ignore[call-arg]
    image_bytes = math.prod(spec.patches.positions(*x.shape[2:])) * width * control_y.itemsize
    return spec.patches.groups == 1 and image_bytes <= product.CHUNK_BYTES


# A small layer's step takes less time on the GPU than Python takes to plan it.
@functools.lru_cache(4096)
def _features(
    backend: GpuBackend, device: torch.device, shape: FeatureShape, rows: int
) -> Features:
    launches = backend.feature_launches(shape, device)
    return Features(shape, launches, backend.processors(device), rows)


@functools.lru_cache(4096)
def _product(backend: GpuBackend, device: torch.device, *problem: object) -> Product:
    return Product(functools.partial(_features, backend, device), *problem)  # type: ignore[arg-type]
