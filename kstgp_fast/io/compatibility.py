"""Opens the pickles and exported programs of earlier releases.

A pickle names the module of each class in it, and a program names its operators. Every name here
stands in a fixture of tests/support/released.
"""

import functools
import importlib
import pkgutil
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._core import chunking
from .._core.neurons import Neurons
from .._ops import dispatch
from .._ops.layer import LAYER, LayerOperands, LayerOptions
from .._ops.registration import LIBRARY, TRANSFORMS_KEY
from .._ops.solve import SOLVE, SolveOptions
from .._ops.solved_layer import SOLVED_LAYER, SolvedOperands, SolvedOptions
from ..nn import activation, base, states

# For each module that is gone: the classes that pickles name in it, and the module that has them.
MOVED = {
    "explain.analysis.curves": (
        "Curves LayerCurves StackCurves",
        "explain.analysis.sampled_curves",
    ),
    "explain.analysis.encoding": ("Encoding", "data.encoding"),
    "explain.analysis.scaling": ("Indicator Scaling Squeeze", "data.scaling"),
    "explain.curves": ("Curves LayerCurves", "explain.analysis.sampled_curves"),
    "explain.importance": ("Importance", "explain.analysis.importance"),
    "explain.reverse": ("Counterfactuals", "explain.analysis.counterfactuals"),
    "explain.scaling": ("Scaling", "data.scaling"),
    "explain.subject": ("Subject", "explain.analysis.model"),
    "explain.symbolic": ("Formula", "explain.analysis.symbolic"),
    "explain.trace": ("Trace", "explain.analysis.trace"),
    "fitting.report": ("FitReport StageReport", "edit.fitting.report"),
    "io.freeze": ("FrozenActivation FrozenConv FrozenLinear", "nn.frozen"),
    "nn.editing": ("EditReport", "edit.editing"),
    "nn.footprint": ("Estimate", "nn.network.footprint"),
    "nn.points": ("Coverage MoveReport", "edit.refine"),
    "nn.pruning": ("PruneReport", "edit.prune"),
    "tabular.estimators": ("KSTGPClassifier KSTGPRegressor", "sklearn.estimators"),
}
_GONE_PACKAGES = ("fitting", "tabular")


def _built_by(build: Callable[..., object]) -> type:
    """Stands in for a tuple's class, which pickle calls with the tuple's fields."""
    return type("Released", (), {"__new__": lambda _, *fields: build(*fields)})


def _activation_start(
    control_x: list[float], control_y: list[float], kernel: list[float], error: float
) -> tuple[Neurons, float]:
    fields = control_x, control_y, *kernel
    return Neurons._make(
        torch.tensor([[f]], dtype=torch.float64, device="cpu") for f in fields
    ), error


def _set_explainer_state(explainer: object, state: dict[str, object]) -> None:
    """The first release's Explainer kept its model as `_subject`."""
    for name, value in state.items():
        vars(explainer)["_model" if name == "_subject" else name] = value


def _present_class(name: str, module: ModuleType) -> Any:
    if name == "Curves":  # It was a pair, and a StackCurves had any other number of layers.
        return _built_by(lambda *layers: module.Curves(layers))
    if name == "Subject":  # Pickle asks for this class before it sets the Explainer's state.
        pkgutil.resolve_name("kstgp_fast.explain:Explainer").__setstate__ = _set_explainer_state
    return getattr(module, {"StackCurves": "Curves", "Subject": "ExplainedModel"}.get(name, name))


class _GoneModules(MetaPathFinder, Loader):
    """Makes a module that is gone when a pickle asks for it, since some import heavy packages."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package != "kstgp_fast" or name not in (*MOVED, *_GONE_PACKAGES):
            return None
        return ModuleSpec(fullname, self, is_package=name in _GONE_PACKAGES)

    def exec_module(self, module: ModuleType) -> None:
        if moved := MOVED.get(module.__name__.partition(".")[2]):
            present = importlib.import_module(f"kstgp_fast.{moved[1]}")
            vars(module).update({name: _present_class(name, present) for name in moved[0].split()})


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
    """The operators of release e04bfbc, each as a composite of today's.

    A program that takes gradients inside, as a physics-informed one does, holds the backward ones.
    """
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
    sys.meta_path.append(_GoneModules())
    vars(activation)["_Start"] = _built_by(_activation_start)
    vars(base)["_check_format"] = states.check_format  # The first release's layers had this hook.
    _define_operators()
