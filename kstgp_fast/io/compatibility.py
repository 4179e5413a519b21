"""Keeps the names of earlier releases loadable.

A pickle names the module of each class in it, and an exported program names its operators.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torch import Tensor

from .._core import chunking
from .._core.curves import Neurons
from .._ops import dispatch
from .._ops.layer import LAYER, LayerOperands, LayerOptions
from .._ops.registration import LIBRARY, TRANSFORMS_KEY
from .._ops.solve import SOLVE, SolveOptions
from .._ops.solved_layer import SOLVED_LAYER, SolvedOperands, SolvedOptions

# Where each module of an earlier release lies now, below kstgp_fast.
MOVED_MODULES = {
    "checks": "_core.checks",
    "curves": "_core.curves",
    "explain.analysis.columns": "data.columns",
    "explain.analysis.encoding": "data.encoding",
    "explain.analysis.scaling": "data.scaling",
    "explain.charts": "explain.plots.charts",
    "explain.columns": "data.columns",
    "explain.curves": "explain.analysis.curves",
    "explain.diagram": "explain.plots.diagram",
    "explain.drawing": "explain.plots.style",
    "explain.extras": "_core.extras",
    "explain.importance": "explain.analysis.importance",
    "explain.neurons": "explain.analysis.neurons",
    "explain.reverse": "explain.analysis.counterfactuals",
    "explain.scaling": "data.scaling",
    "explain.search": "explain.analysis.search",
    "explain.subject": "explain.analysis.model",
    "explain.symbolic": "explain.analysis.symbolic",
    "explain.text": "explain.analysis.text",
    "explain.trace": "explain.analysis.trace",
    "files": "io.files",
    "formulas": "_core.formulas",
    "statistics": "_core.statistics",
    "nn.blocks": "nn.network.blocks",
    "nn.config": "nn.network.config",
    "nn.editing": "edit.editing",
    "nn.export": "io.onnx",
    "nn.footprint": "nn.network.footprint",
    "nn.frozen": "io.freeze",
    "nn.growth": "nn.network.growth",
    "nn.levels": "nn.network.levels",
    "nn.memory": "_core.memory",
    "nn.points": "edit.refine",
    "nn.pruning": "edit.prune",
    "nn.storage": "io.storage",
    "nn.swapping": "edit.swap",
    "nn.units": "nn.network.units",
    "sklearn.base": "tabular.base",
    "sklearn.estimators": "tabular.estimators",
    "sklearn.training": "tabular.training",
}


def _accept_released_explainers(module: ModuleType) -> None:
    """A released Explainer keeps its ExplainedModel as `_subject`, of the class `Subject`.

    Unpickling imports that class's module before it sets the Explainer's state.
    """

    def set_state(explainer: object, state: dict[str, object]) -> None:
        for name, value in state.items():
            vars(explainer)["_model" if name == "_subject" else name] = value

    vars(module)["Subject"] = module.ExplainedModel
    importlib.import_module("kstgp_fast.explain").Explainer.__setstate__ = set_state


class _MovedModules(MetaPathFinder, Loader):
    """Imports a moved module under its old name. It waits to be asked, since some are heavy."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package != "kstgp_fast" or name not in MOVED_MODULES:
            return None
        return ModuleSpec(fullname, self)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__.partition(".")[2]
        present = importlib.import_module(f"kstgp_fast.{MOVED_MODULES[name]}")
        if name == "explain.subject":
            _accept_released_explainers(present)
        sys.modules[module.__name__] = present


def _layer(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    *neurons, bias, layout, mean, method, gain = arguments
    if layout == "channels":
        neurons = [tensor.squeeze(1) for tensor in neurons]
    options = LayerOptions(mean, method, gain, 1 if layout == "channels" else None)
    # The second result held the curves for the backward operator, which now solves again.
    return dispatch.call(LAYER, LayerOperands._make([x, *neurons, bias]), options), x.new_empty(0)


def _solve(*arguments: Any) -> Tensor:
    return dispatch.call(SOLVE, Neurons(*arguments[:5]), SolveOptions(*arguments[5:]))


def _evaluate(x: Tensor, curves: Tensor, mix: Tensor | None, *arguments: Any) -> Tensor:
    layout, method, window, _ = arguments
    options = SolvedOptions(method, 1 if layout == "channels" else None, window and tuple(window))
    return dispatch.call(SOLVED_LAYER, SolvedOperands(x, curves, mix, None), options)


def _gradients(
    forward: Callable[..., Tensor], grad: Tensor, wanted: list[bool], *arguments: Any
) -> list[Tensor]:
    chosen = [index for index, want in enumerate(wanted) if want]
    return [*chunking.vjp(lambda *operands: (forward(*operands),), arguments, (grad,), chosen)]


def _layer_gradients(grad: Tensor, curves: Tensor, *arguments: Any) -> list[Tensor]:
    return _gradients(lambda *operands: _layer(*operands)[0], grad, *arguments)


def _define_operators() -> None:
    """The operators of release e04bfbc, each as a composite of today's."""
    neurons = ", ".join(f"Tensor {name}" for name in Neurons._fields)
    layer = f"Tensor x, {neurons}, Tensor? bias, str layout, str mean, str method, float gain"
    solve = f"{neurons}, str layout, str mean, float gain"
    evaluate = (
        "Tensor x, Tensor curves, Tensor? mix, str layout, str method, int[]? window, "
        "bool kernel_grads"
    )
    composites: dict[str, Callable[..., Any]] = {
        f"layer({layer}) -> (Tensor, Tensor)": _layer,
        f"layer_backward(Tensor grad, Tensor curves, bool[] wanted, {layer}) -> Tensor[]": (
            _layer_gradients
        ),
    }
    for name, arguments, forward in (("solve", solve, _solve), ("evaluate", evaluate, _evaluate)):
        composites[f"{name}({arguments}) -> Tensor"] = forward
        backward = f"{name}_backward(Tensor grad, bool[] wanted, {arguments}) -> Tensor[]"
        composites[backward] = functools.partial(_gradients, forward)
    for schema, function in composites.items():
        name = LIBRARY.define(schema)
        for key in ("CompositeImplicitAutograd", TRANSFORMS_KEY):
            LIBRARY.impl(name, function, key)


def install() -> None:
    """Registers the old names. Importing kstgp_fast calls this."""
    sys.meta_path.append(_MovedModules())
    _define_operators()
