"""Trains many small networks side by side, as the units of one wide layer.

On a table a step's time is mostly overhead, so a dozen *members* cost little more than one. Each
has its own penalties and its own weights for the rows. Their average is again a KSTNetwork.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.optim.adam import adam  # The class would import Dynamo, which takes seconds.

from .. import functional
from .._core.kernels import KERNELS
from .._core.neurons import Neurons
from ..nn.network import KSTNetwork
from . import monotonic
from .networks import OUTER_REACH, flat_network, set_curves, set_lines
from .rows import Layout, Rows
from .settings import USUAL_SMOOTHNESS, USUAL_WEIGHT_DECAY, Rung, Settings
from .starts import default_start, paper_start, shape_basis

_BETAS, _PAPER_BETAS = (0.9, 0.99), (0.9, 0.999)
_WIDTH_BOUNDS = math.log(0.4), math.log(4)


class Parts(NamedTuple):
    """Holds the trained tensors, or something that each of their elements has."""

    inner_shapes: Tensor  # (units, numbers, points): control_y, in the shape basis
    inner_x: Tensor  # (units, numbers, points)
    inner_widths: Tensor  # (units, numbers): the logarithm of the lengthscale's growth
    weights: Tensor  # (indicators, units)
    outer_shapes: Tensor  # (outputs, units, points)
    outer_x: Tensor  # (outputs, units, points)
    bias: Tensor  # (members, outputs)


class Members:
    """Holds the members' parameters in one flat tensor, so that Adam's step is a few operations."""

    def __init__(
        self,
        rungs: Sequence[Rung],
        layout: Layout,
        rows: Rows,
        constant: Tensor,
        settings: Settings,
        generator: Generator,
    ) -> None:
        """`rows` are on the CPU, and `constant` is the score that every member starts from."""
        self._layout, self._settings, device = layout, settings, settings.device
        self._sizes = sizes = [rung.units for rung in rungs]
        owners = torch.repeat_interleave(torch.tensor(sizes, device="cpu"))
        basis, bends = shape_basis(settings.points)
        self._betas = _PAPER_BETAS if settings.paper else _BETAS
        if settings.paper:
            start = paper_start(sizes, rows, settings, generator)
            if not (settings.smoothness or settings.weight_decay):
                basis = torch.diag(torch.ones_like(bends))  # The paper trains the plain values.
        else:
            start = default_start(sizes, rows, layout.signs, settings.points, generator)
        inner, outer = start.inner, start.outer
        first = Parts(
            inner.control_y @ basis.T,
            inner.control_x,
            torch.zeros_like(inner.lengthscale),
            rows.indicators.new_zeros(rows.indicators.shape[1], len(owners)),
            outer.control_y @ basis.T,
            outer.control_x,
            constant.repeat(len(sizes), 1) * (not settings.paper),
        )
        factors = rows.weights.new_tensor(rungs)[owners]  # (units, a Rung's fields)
        # The penalties pull the outer curves to their first lines. Pulling them to zero as well as
        # the inner ones would make the constant a local optimum.
        anchors = first._replace(
            inner_shapes=0 * first.inner_shapes, outer_shapes=start.lines @ basis.T
        )

        def flat(values: Sequence[Tensor | float]) -> Tensor:
            pairs = zip(values, first, strict=True)
            return torch.cat([(value + 0 * like).flatten() for value, like in pairs]).to(device)

        self._flat, self._anchors = flat(first), flat(anchors)
        self._rates = settings.learning_rate * flat(self._rate_factors(start.step))
        self._stiffness = 2 * flat(self._penalties(factors, bends)) / settings.evidence
        zeros = (torch.zeros_like(self._flat) for _ in range(4))
        self._gradient, self._means, self._squares, self._moves = zeros
        self._steps, counts = self._flat.new_zeros(()), [t.numel() for t in first]
        self.parts = Parts(*map(Tensor.view_as, self._flat.split(counts), first))
        for part, gradient in zip(self.parts, self._gradient.split(counts), strict=True):
            part.requires_grad_().grad = gradient.view_as(part)

        self._basis, self._signs = basis.to(device), layout.signs.float().to(device)
        self._varying = torch.ones_like(self._basis[0])  # It drops a curve's level.
        self._varying[0] = 0
        self._constrained = layout.signs.nonzero()[:, 0].tolist()
        self._kernels = [[t.contiguous().to(device) for t in each[2:]] for each in (inner, outer)]
        self._membership = torch.nn.functional.one_hot(owners).float().to(device)
        # With this gain on the outer curves, a member's size leaves its prior alone.
        gains = torch.ones_like(factors[:, 0]) if settings.paper else factors[:, 0].rsqrt()
        self._gains = gains.to(device)
        self._sums = self._membership * self._gains[:, None]
        strength = bool(settings.sparsity) * settings.weight_decay / USUAL_WEIGHT_DECAY
        selection = factors[:, 4:] * strength / math.sqrt(settings.evidence)
        self._selection = selection.to(device)

    def _rate_factors(self, step: float) -> list[float]:
        if self._settings.paper:
            # It has one rate for both coordinates, a fixed kernel and no bias.
            return [1, 1, 0, 1, 1, 1, 0]
        values = 0.5 * math.sqrt(self._settings.points)
        return [values * step, 0.1, 0.25, step, values, 0.1 * OUTER_REACH, 0.5]

    def _penalties(self, factors: Tensor, bends: Tensor) -> list[Tensor | float]:
        """Returns the weight of each element's squared distance from its anchor."""
        settings = self._settings
        _, size, bend, outer, _ = factors.T[..., None]
        smoothness = settings.smoothness / USUAL_SMOOTHNESS
        decay = torch.full_like(bends, settings.weight_decay / settings.points)
        decay[0] /= 50  # A curve's level only shifts its unit.
        bends = smoothness * bends / settings.points
        # Moved points and a changed lengthscale also bend a curve.
        moves = smoothness * bend
        return [
            (size * decay + 10 * bend * bends)[:, None],
            moves[:, None],
            0.1 * moves,
            settings.weight_decay * size[:, 0] / 2,
            outer * (decay / 3 + bends),
            moves,
            0.0,
        ]

    def _curves(self) -> tuple[list[Tensor], list[Tensor]]:
        parts, (lengthscale, *others) = self.parts, self._kernels[0]
        lengthscale = lengthscale * parts.inner_widths.exp()
        inner = [parts.inner_x, parts.inner_shapes @ self._basis, lengthscale, *others]
        outer = [parts.outer_x, parts.outer_shapes @ self._basis, *self._kernels[1]]
        if columns := self._constrained:
            grid = monotonic.training_grid(lengthscale, outer=False)
            tilts = torch.zeros_like(lengthscale)
            own = [t[:, columns] for t in inner]
            tilts[:, columns] = monotonic.sampled_tilts(own, self._signs[columns], grid)
            inner[1] = inner[1] + tilts[..., None] * inner[0]
            tilts = monotonic.sampled_tilts(outer, 1.0, monotonic.training_grid(grid, outer=True))
            outer[1] = outer[1] + tilts[..., None] * outer[0]
        return inner, outer

    def scores(self, rows: Rows) -> Tensor:
        """Returns ``(rows, members, outputs)``."""
        inner, outer = self._curves()
        mean = "zero" if self._settings.paper else "linear"
        # The default start has alpha at 1, so it trains on the faster kernel in any case.
        is_cauchy = not self._settings.paper or KERNELS[self._settings.kernel].is_rational

        def arguments(
            curves: Sequence[Tensor],
        ) -> tuple[Tensor, Tensor, Tensor, Tensor | float, Tensor]:
            x, y, lengthscale, alpha, noise = curves
            return x, y, lengthscale, 1 if is_cauchy else alpha, noise

        if not self._layout.numbers:
            sums = rows.indicators @ self.parts.weights
        else:
            sums = functional.gp_linear(rows.numbers, *arguments(inner), mean=mean)
            if self._layout.indicators:
                sums = sums.addmm(rows.indicators, self.parts.weights)
        if len(outer[0]) == 1:
            values = functional.gp_activation(sums, *arguments([t[0] for t in outer]), mean=mean)
            return (values @ self._sums)[..., None] + self.parts.bias
        outer[1] = outer[1] * self._gains[:, None]
        pieces = zip(*(t.split(self._sizes, 1) for t in (sums, *outer)), strict=True)
        scores = [functional.gp_linear(x, *arguments(own), mean=mean) for x, *own in pieces]
        return torch.stack(scores, 1) + self.parts.bias

    def step(
        self, rows: Rows, scores: Tensor, slopes: Tensor, rate: float, strength: float
    ) -> None:
        """Takes Adam's step from the loss's slopes. `strength` scales the penalties."""
        with torch.no_grad():
            torch.sub(self._flat, self._anchors, out=self._gradient).mul_(self._stiffness)
            if self._settings.sparsity and not self._settings.paper:
                self._add_sparsity()
            if strength < 1:
                self._gradient.mul_(strength)
        scores.backward(slopes)
        if self._settings.sparsity and self._settings.paper and self._layout.numbers:
            (self._settings.sparsity * self._sampled_sds(rows.numbers).sum()).backward()
        with torch.no_grad():
            # Adam has one rate, so it moves a tensor of zeros and each element then takes its own.
            adam(
                [self._moves.zero_()],
                [self._gradient],
                [self._means],
                [self._squares],
                [],
                [self._steps],
                fused=True,
                amsgrad=False,
                beta1=self._betas[0],
                beta2=self._betas[1],
                lr=rate,
                weight_decay=0.0,
                eps=1e-9,
                maximize=False,
            )
            self._flat.addcmul_(self._rates, self._moves)
            self.parts.inner_widths.nan_to_num_().clamp_(*_WIDTH_BOUNDS)

    def _sampled_sds(self, numbers: Tensor) -> Tensor:
        """Returns the sd of each of the paper's inner curves over a batch.

        Its control points move so freely that they could gather where a curve is flat, so their
        values cannot stand in for the curve.
        """
        curves = [t.flatten(0, 1) for t in self._curves()[0]]
        values = functional.gp_activation(numbers.repeat(1, sum(self._sizes)), *curves)
        sds: Tensor = torch.linalg.vector_norm(values - values.mean(0), dim=0)
        return sds / math.sqrt(len(values))

    def _add_sparsity(self) -> None:
        """Adds the gradient of each inner curve's sd, and of each feature's over a whole member.

        The control values stand in for the curve, which saves evaluating every curve on its own.
        """
        shapes, gradient = self.parts.inner_shapes, self.parts.inner_shapes.grad
        assert gradient is not None
        points = shapes.shape[-1]
        varying = shapes * self._varying
        variances = (varying * varying) @ self._varying / points
        of_member = self._membership @ (self._membership.T @ variances)
        pulls = (variances + 1e-6).rsqrt_().mul_(self._settings.sparsity)
        pulls.addcmul_(self._selection, of_member.add_(1e-5).rsqrt_())
        gradient.addcmul_(varying, pulls[..., None], value=1 / points)

    def state(self) -> Tensor:
        return self._flat.clone()

    @torch.no_grad()
    def restore(self, state: Tensor) -> None:
        self._flat.copy_(state)

    @torch.no_grad()
    def network(self, shares: Tensor) -> KSTNetwork:
        """Returns the members' weighted mean, without the units of those that have no share."""

        def precise(tensor: Tensor) -> Tensor:
            return tensor.cpu().double()  # In this order: MPS has no float64.

        inner, outer = ([*map(precise, curves)] for curves in self._curves())
        gains, layout = precise(self._sums @ shares), self._layout
        outer[1] = outer[1] * gains[:, None]
        kept = gains.nonzero()[:, 0]
        network = flat_network(layout, len(kept), len(outer[0]), self._settings)
        set_curves(network.inner, layout.numbers, Neurons(*(t[kept] for t in inner)))
        set_curves(network.outer, [*range(len(kept))], Neurons(*(t[:, kept] for t in outer)))
        weights = layout.centred(precise(self.parts.weights))
        set_lines(network.inner, layout.indicators, weights.T[kept])
        if network.outer.bias is not None:
            network.outer.bias.copy_(precise(shares @ self.parts.bias))
        if self._constrained:
            monotonic.enforce(
                network, {layout.numbers[i]: int(layout.signs[i]) for i in self._constrained}, 1.0
            )
        return network
