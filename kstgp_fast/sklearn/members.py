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
from .._core import memory
from .._core.kernels import KERNELS
from .._core.neurons import Neurons
from ..nn.linear import GPLinear
from ..nn.network import KSTNetwork
from . import monotonic
from .losses import Task
from .networks import ADVICE, OUTER_REACH, flat_inner, flat_outer, joined, set_curves, set_lines
from .rows import Layout, Rows
from .settings import USUAL_POINTS, USUAL_SMOOTHNESS, USUAL_WEIGHT_DECAY, Rung, Settings
from .starts import default_start, paper_start, resolutions, shape_basis

_BETAS, _PAPER_BETAS = (0.9, 0.99), (0.9, 0.999)
_WIDTH_BOUNDS = math.log(0.4), math.log(4)
_FLAT_COPIES = 14  # of the parameters, with Adam's state and the temporaries of a step
_SCORE_ELEMENTS = 1 << 22
_PRIOR_REACH = 1.0


class Parts(NamedTuple):
    """Holds the trained tensors, or something that each of their elements has."""

    inner_shapes: Tensor  # (units, numbers, points): control_y, in the shape basis
    inner_x: Tensor  # (units or 1, numbers, points)
    inner_widths: Tensor  # (units or 1, numbers): the logarithm of the lengthscale's growth
    weights: Tensor  # (indicators, units)
    outer_shapes: Tensor  # (outputs, units, points)
    outer_x: Tensor  # (outputs or 1, units, points)
    bias: Tensor  # (members, outputs)


class Members:
    """Holds the members' parameters in one flat tensor, so that Adam's step is a few operations."""

    def __init__(
        self,
        task: Task,
        rungs: Sequence[Rung],
        layout: Layout,
        rows: Rows,
        settings: Settings,
        generator: Generator,
    ) -> None:
        """`rows` are on the CPU."""
        self._layout, self._settings, device = layout, settings, settings.device
        self._sizes = sizes = [rung.units for rung in rungs]
        _require_room(sum(sizes), len(sizes), layout, task.outputs, settings)
        owners = torch.repeat_interleave(torch.tensor(sizes, device="cpu"))
        bases, bends = zip(*map(shape_basis, (settings.inner_points, settings.points)), strict=True)
        self._betas = _PAPER_BETAS if settings.paper else _BETAS
        if settings.paper:
            start = paper_start(sizes, len(layout.numbers), task.outputs, settings, generator)
            if not (settings.smoothness or settings.weight_decay):
                # The paper trains the plain values.
                bases = tuple(torch.diag(torch.ones_like(each)) for each in bends)
        else:
            start = default_start(rungs, layout, rows, task.outputs, settings, generator)
        constant = task.constant(rows.targets, rows.weights)
        inner, outer = start.inner, start.outer
        first = Parts(
            inner.control_y @ bases[0].T,
            inner.control_x,
            torch.zeros_like(inner.lengthscale),
            rows.numbers.new_zeros(len(layout.indicators), len(owners)),
            outer.control_y @ bases[1].T,
            outer.control_x,
            constant.repeat(len(sizes), 1) * (not settings.paper),
        )
        factors = rows.weights.new_tensor(rungs)[owners]  # (units, a Rung's fields)
        # The penalties pull the outer curves to their first lines. Pulling them to zero as well as
        # the inner ones would make the constant a local optimum.
        anchors = first._replace(
            inner_shapes=0 * first.inner_shapes, outer_shapes=start.lines @ bases[1].T
        )

        def flat(values: Sequence[Tensor | float]) -> Tensor:
            pairs = zip(values, first, strict=True)
            return torch.cat([(value + 0 * like).flatten() for value, like in pairs]).to(device)

        self._flat, self._anchors = flat(first), flat(anchors)
        self._rates = settings.learning_rate * flat(self._rate_factors(start.step, factors))
        self._stiffness = 2 * flat(self._penalties(factors, *bends)) / settings.evidence
        zeros = (torch.zeros_like(self._flat) for _ in range(4))
        self._gradient, self._means, self._squares, self._moves = zeros
        self._steps, counts = self._flat.new_zeros(()), [t.numel() for t in first]
        self.parts = Parts(*map(Tensor.view_as, self._flat.split(counts), first))
        pieces = zip(
            self.parts, self._gradient.split(counts), self._rates.split(counts), strict=True
        )
        for part, gradient, rates in pieces:
            part.requires_grad_(bool(rates.any())).grad = gradient.view_as(part)
        # How far a draw from the prior may take the inner curves and the weights.
        reach = _PRIOR_REACH * start.step * math.sqrt(settings.inner_points)
        self._prior_reach = flat([reach, 0, 0, _PRIOR_REACH, 0, 0, 0])

        self._bases, self._signs = [t.to(device) for t in bases], layout.signs.float().to(device)
        self._varying = torch.ones_like(self._bases[0][0])  # It drops a curve's level.
        self._varying[0] = 0
        self._constrained = layout.signs.nonzero()[:, 0].tolist()
        self._kernels = [[t.contiguous().to(device) for t in each[2:]] for each in (inner, outer)]
        self._membership = torch.nn.functional.one_hot(owners).float().to(device)
        # With this gain on the outer curves, a member's size leaves its prior alone.
        gains = torch.ones_like(factors[:, 0]) if settings.paper else factors[:, 0].rsqrt()
        self._gains = gains.to(device)
        self._sums = self._membership * self._gains[:, None]
        strength = bool(settings.sparsity) * settings.weight_decay / USUAL_WEIGHT_DECAY
        selection = factors[:, 4:5] * strength / math.sqrt(settings.evidence)
        self._selection = selection.to(device)

    def _rate_factors(self, step: float, factors: Tensor) -> list[Tensor | float]:
        settings = self._settings
        if settings.paper:
            # It has one rate for both coordinates, a fixed kernel and no bias.
            return [1, 1, 0, 1, 1, 1, 0]
        inner: Tensor | float = 0.5 * math.sqrt(settings.inner_points) * step
        # Shared points hold still, so that no member depends on another.
        moves = float(not settings.resolutions)
        may_bend = 1 - factors[:, 5:]
        if settings.resolutions:
            # Fine shapes take small steps, or their noise would add up. An additive member has no
            # outer curve to magnify them, so it takes full steps for those that a column needs.
            full = resolutions(self._layout, settings).where(may_bend == 0, USUAL_POINTS)
            orders = torch.arange(1, settings.inner_points + 1, device="cpu")
            inner = inner * (full[..., None] / orders).clamp(max=1)
        is_line = torch.arange(settings.points, device="cpu") < 2
        outer = 0.5 * math.sqrt(settings.points) * may_bend.maximum(is_line)
        return [inner, 0.1 * moves, 0.25 * moves, step, outer, 0.1 * OUTER_REACH * may_bend, 0.5]

    def _penalties(self, factors: Tensor, *bends: Tensor) -> list[Tensor | float]:
        """Returns the weight of each element's squared distance from its anchor."""
        settings = self._settings
        _, size, bend, outer, *_ = factors.T[..., None]
        smoothness = settings.smoothness / USUAL_SMOOTHNESS
        inner_bends, outer_bends = (smoothness * each / len(each) for each in bends)
        decays = [torch.full_like(each, settings.weight_decay / len(each)) for each in bends]
        for decay in decays:
            decay[0] /= 50  # A curve's level only shifts its unit.
        # A column's bends are measured at the scale of its own detail.
        scales = ((USUAL_POINTS - 1) / (resolutions(self._layout, settings) - 1))[:, None] ** 4
        # Moved points and a changed lengthscale also bend a curve.
        moves = smoothness * bend
        inner_moves = moves[:1] if settings.resolutions else moves
        return [
            (size * decays[0])[:, None] + 10 * (bend * inner_bends)[:, None] * scales,
            inner_moves[:, None],
            0.1 * inner_moves,
            settings.weight_decay * size[:, 0] / 2,
            outer * (decays[1] / 3 + outer_bends),
            moves,
            0.0,
        ]

    def _curves(self) -> tuple[list[Tensor], list[Tensor]]:
        parts, (lengthscale, *others) = self.parts, self._kernels[0]
        lengthscale = lengthscale * parts.inner_widths.exp()
        inner = [parts.inner_x, parts.inner_shapes @ self._bases[0], lengthscale, *others]
        outer = [parts.outer_x, parts.outer_shapes @ self._bases[1], *self._kernels[1]]
        if columns := self._constrained:
            grid = monotonic.training_grid(lengthscale, self._settings.inner_points, outer=False)
            tilts = torch.zeros_like(inner[1][..., 0])
            own = [t[:, columns] for t in inner]
            tilts[:, columns] = monotonic.sampled_tilts(own, self._signs[columns], grid)
            inner[1] = inner[1] + tilts[..., None] * inner[0]
            grid = monotonic.training_grid(grid, self._settings.points, outer=True)
            tilts = monotonic.sampled_tilts(outer, 1.0, grid)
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

        if self._layout.numbers:
            sums = functional.gp_linear(rows.numbers, *arguments(inner), mean=mean)
        else:
            sums = rows.numbers.new_zeros(len(rows.numbers), len(self._gains))
        if self._layout.indicators:
            sums = sums + self._layout.looked_up(rows.codes, self.parts.weights)
        if len(outer[1]) == 1:
            values = functional.gp_activation(sums, *arguments([t[0] for t in outer]), mean=mean)
            return (values @ self._sums)[..., None] + self.parts.bias
        outer[1] = outer[1] * self._gains[:, None]
        pieces = zip(*(t.split(self._sizes, 1) for t in (sums, *outer)), strict=True)
        scores = [functional.gp_linear(x, *arguments(own), mean=mean) for x, *own in pieces]
        return torch.stack(scores, 1) + self.parts.bias

    @torch.no_grad()
    def all_scores(self, rows: Rows) -> Tensor:
        """Returns `scores` on the CPU, for any number of rows on any device."""
        height = math.ceil(_SCORE_ELEMENTS / len(self._gains))
        tiles = map(Rows, *(column.split(height) for column in rows))
        return torch.cat([self.scores(tile.to(self._settings.device)).cpu() for tile in tiles])

    def draw_anchors(self, dispersion: float, generator: Generator) -> None:
        """Moves what the penalties pull towards to a draw from the prior that they stand for.

        The members then also differ where it is the penalties that decide, and not the rows.
        """
        sds = (dispersion / (self._settings.evidence * self._stiffness)).sqrt().nan_to_num()
        draws = torch.randn(len(sds), generator=generator, dtype=sds.dtype, device="cpu")
        self._anchors += draws.to(sds.device) * sds.minimum(self._prior_reach)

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

    def _precise_curves(self) -> list[Neurons]:
        # The move comes before the cast, since MPS has no float64.
        return [Neurons(*(t.cpu().double() for t in own)).expanded() for own in self._curves()]

    @torch.no_grad()
    def inner_layer(self, shares: Tensor) -> GPLinear:
        """Returns the inner curves of the members that have a share."""
        layout, kept = self._layout, (self._sums.cpu() @ shares).nonzero()[:, 0]
        layer = flat_inner(layout, len(kept), self._settings)
        set_curves(layer, layout.numbers, Neurons(*(t[kept] for t in self._precise_curves()[0])))
        weights = layout.centred(self.parts.weights.cpu()[:, kept].double())
        set_lines(layer, layout.indicators, weights.T)
        return layer

    @torch.no_grad()
    def outer_layer(self, shares: Tensor) -> GPLinear:
        """Returns the layer that takes the units of `inner_layer` to the members' weighted mean."""
        curves, gains = self._precise_curves()[1], (self._sums.cpu() @ shares).double()
        curves = curves._replace(control_y=curves.control_y * gains[:, None])
        kept = gains.nonzero()[:, 0]
        layer = flat_outer(len(kept), len(curves.control_y), self._settings)
        set_curves(layer, [*range(len(kept))], curves.of_inputs(kept))
        if layer.bias is not None:
            layer.bias.copy_(shares @ self.parts.bias.cpu())
        return layer

    def network(self, shares: Tensor) -> KSTNetwork:
        """Returns the members' weighted mean, without the units of those that have no share."""
        network = joined(self.inner_layer(shares), self.outer_layer(shares), self._settings)
        layout = self._layout
        if self._constrained:
            monotonic.enforce(
                network, {layout.numbers[i]: int(layout.signs[i]) for i in self._constrained}, 1.0
            )
        return network


def _require_room(
    units: int, members: int, layout: Layout, outputs: int, settings: Settings
) -> None:
    curves = len(layout.numbers) * settings.inner_points + outputs * settings.points
    parameters = units * (2 * curves + len(layout.indicators))
    batch = min(settings.batch_size, settings.evidence) * (units + members * outputs)
    what = f"training {units:,} units on {layout.scaling.input_count:,} inputs"
    memory.require(what, int(4 * (_FLAT_COPIES * parameters + 4 * batch)), settings.device, ADVICE)
