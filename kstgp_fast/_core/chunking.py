"""Runs a torch formula in chunks, in bounded memory, differentiably to any order.

A formula's gradient is another formula, so every order recomputes its chunks and none stores them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import saving, torch_private, wrappers

Tensors = tuple[Tensor, ...]

# One temporary has at most this many elements. A CPU likes them in its cache, and a GPU likes
# few launches.
_CPU_CHUNK, _GPU_CHUNK = 1 << 19, 1 << 22


class Formula(NamedTuple):
    """`inputs` and `outputs` name each tensor's dimensions with letters, or "." for uncut ones.

    An output is summed over the letters that it lacks. `width` is the size of a temporary for one
    element of all the letters together.
    """

    function: Callable[..., Tensors]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    width: int

    def __call__(self, *tensors: Tensor) -> Tensors:
        if self._dimension_to_cut(tensors) is None or _rules_out_a_function(tensors):
            return self.in_chunks(tensors)
        # These are bound methods, since torch.func would take the tuple apart.
        results: Tensors = saving.Recomputed.apply(self.in_chunks, self.gradients, *tensors)
        return results

    def gradients(
        self, tensors: Sequence[Tensor], grads: Sequence[Tensor], wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """The gradients of the wanted inputs, given those of the outputs."""
        chosen = [index for index, want in enumerate(wanted) if want]
        if not chosen:
            return [None] * len(wanted)

        def pull_back(*operands: Tensor) -> Tensors:
            return vjp(self.function, operands[: len(wanted)], operands[len(wanted) :], chosen)

        outputs = tuple(self.inputs[index] for index in chosen)
        formula = Formula(pull_back, self.inputs + self.outputs, outputs, self.width)
        return saving.with_gaps(formula(*tensors, *grads), wanted)

    def in_chunks(self, tensors: Sequence[Tensor]) -> Tensors:
        """Halves the longest dimension until a chunk fits, which also makes sums pairwise."""
        letter = self._dimension_to_cut(tensors)
        if letter is None:
            return self.function(*tensors)
        halves = [
            tensor.chunk(2, letters.index(letter)) if letter in letters else (tensor, tensor)
            for tensor, letters in zip(tensors, self.inputs, strict=True)
        ]
        first = self.in_chunks([half[0] for half in halves])
        second = self.in_chunks([half[1] for half in halves])
        return tuple(
            torch.cat([a, b], letters.index(letter)) if letter in letters else a + b
            for a, b, letters in zip(first, second, self.outputs, strict=True)
        )

    def _dimension_to_cut(self, tensors: Sequence[Tensor]) -> str | None:
        sizes = {
            letter: size
            for tensor, letters in zip(tensors, self.inputs, strict=True)
            for letter, size in zip(letters, tensor.shape, strict=True)
            if letter != "."
        }
        elements = math.prod(list(sizes.values()))  # Dynamo cannot pass a view on.
        limit = _CPU_CHUNK if tensors[0].device.type == "cpu" else _GPU_CHUNK
        samples = max([wrappers.vmap_size(tensor) for tensor in tensors])
        if elements <= 1 or elements * self.width * samples <= limit:
            return None
        return max(sizes, key=lambda letter: sizes[letter])


def _rules_out_a_function(tensors: Sequence[Tensor]) -> bool:
    """Forward mode and tracers see through torch's operations, but not through a Function.

    Under no_grad, the outer ones of nested transforms would differentiate a Function all the same.
    """
    return (
        not torch.is_grad_enabled()
        or not torch_private.is_untraced(*tensors)
        or torch_private.in_forward_mode(tensors)
        or not torch_private.functions_may_run()
        or any(map(wrappers.is_opaque, tensors))
    )


def vjp(
    function: Callable[..., Tensors], tensors: Sequence[Any], grads: Tensors, chosen: list[int]
) -> Tensors:
    """The gradients of the chosen arguments, inside any backward pass. The others may be None."""

    def of_chosen(*variables: Tensor) -> Tensors:
        replaced = dict(zip(chosen, variables, strict=True))
        return function(*(replaced.get(index, tensor) for index, tensor in enumerate(tensors)))

    variables = [tensors[index] for index in chosen]
    # torch.func forbids requires_grad_(). Autograd sees no graph on a result that holds a batch of
    # `is_grads_batched`, as one does when such a gradient is an operand of the function.
    has_batch = any(isinstance(t, Tensor) and wrappers.is_opaque(t) for t in tensors)
    if has_batch or torch_private.in_func_transform([*variables, *grads]):
        results: Tensors = torch.func.vjp(of_chosen, *variables)[1](grads)
        return results
    if torch.is_inference_mode_enabled():  # It records no graph, and no graph takes its tensors.
        with torch.inference_mode(False), torch.no_grad():
            return vjp(function, [t if t is None else t.clone() for t in tensors], grads, chosen)
    create_graph = torch.is_grad_enabled() and any(
        t is not None and t.requires_grad for t in (*tensors, *grads)
    )
    # The first turns autograd on inside an operator too, which torch runs without it.
    with torch.inference_mode(False), torch.enable_grad():
        # Aliases give partial derivatives, even where one tensor was computed from another.
        variables = [
            t.view_as(t)
            if create_graph and t.requires_grad
            else t.clone().detach().requires_grad_()
            for t in variables
        ]
        live = [
            pair for pair in zip(of_chosen(*variables), grads, strict=True) if pair[0].requires_grad
        ]
        if not live:
            return tuple(map(torch.zeros_like, variables))
        outputs, seeds = zip(*live, strict=True)
        return torch.autograd.grad(
            outputs, variables, seeds, create_graph=create_graph, materialize_grads=True
        )
