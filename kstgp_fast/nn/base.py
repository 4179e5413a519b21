"""What every layer of curves has: control points, a kernel per neuron, and their initialisation."""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._core import checks, memory, torch_private
from .._core.curves import MAX_POINTS, MEANS
from .._core.kernels import CAUCHY, FITTED, KERNELS, SETTINGS, Kernel, with_free_alpha
from .._core.neurons import Neurons, Parameters
from .._core.unstored import Unstored
from . import kernel_fit, uninitialised
from .form import Default, Form, FormedModule, is_form_key, named_among, value_of
from .initial import Blueprint, CurveInit, Initializer, Picks, initializer_bytes, point_spacing
from .states import drop_alpha

Device = torch.device | str | int | None
# The narrowest domain and its farthest end. The kernels square distances, in float32 for 16 bits.
_DOMAIN_LIMITS = {
    torch.float16: (1e-2, 1e4),
    torch.bfloat16: (1e-12, 1e15),
    torch.float32: (1e-12, 1e15),
    torch.float64: (1e-60, 1e60),
}
_MOST_NEURONS = 1 << 53  # Beyond this, torch cannot even count a tensor's bytes.
_UPGRADE_STEP = (
    "Build the model with the options that it was saved with: before version 0.2 the defaults were "
    "kernel='fitted' and tied=False."
)


def _checked_domain(domain: Any) -> tuple[float, float]:
    try:
        low, high = domain
    except (TypeError, ValueError):
        raise TypeError(f"domain must be a pair (low, high); got {domain!r}") from None
    low, high = checks.real("domain[0]", low), checks.real("domain[1]", high)
    if low >= high:
        raise ValueError(f"domain must have low < high; got {domain!r}")
    return low, high


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch module; got {type(model).__name__}")


def check_whole(action: str, model: nn.Module) -> None:
    """Raises unless every layer of curves has all of its values here."""
    for layer in model.modules():
        if isinstance(layer, CurveModule):
            for tensor in layer.parameters():
                if tensor.is_meta:
                    raise ValueError(
                        f"cannot {action} a model on the meta device: it has no values"
                    )
                if type(tensor.data) is not Tensor:
                    raise TypeError(
                        f"cannot {action} a model of {type(tensor.data).__name__} parameters; "
                        "gather a sharded model first"
                    )


def held_like(old: Tensor, value: Tensor) -> Tensor:
    """Makes the value a parameter if `old` is one. A buffer's stays a plain tensor."""
    return nn.Parameter(value, old.requires_grad) if isinstance(old, nn.Parameter) else value


def _require_no_reducer(parameter: Tensor) -> None:
    """DistributedDataParallel keeps a parameter's autograd node, and would lose a resized one."""
    if not parameter.requires_grad or torch.is_inference_mode_enabled():
        return
    edge, mark = torch.autograd.graph.get_gradient_edge, object()
    edge(parameter).node.metadata[mark] = True  # type: ignore[index]
    if edge(parameter).node.metadata.pop(mark, False):  # type: ignore[attr-defined]
        raise RuntimeError(
            "a layer in DistributedDataParallel cannot change its option 'tied' to a state's. "
            f"Load the state before you wrap the model, or name the option. {_UPGRADE_STEP}"
        )


class CurveModule(FormedModule):
    """Holds a batch of curves. With `tied`, its first dimension shares all but control_y.

    Attributes:
        control_x, control_y: the trained control points.
        lengthscale, alpha, noise: each neuron's kernel. They are buffers; with `learn_kernel` they
            are computed from the parameters ``raw_lengthscale``, ``raw_alpha`` and ``raw_noise``,
            which keeps them inside their bounds, and have at least 32 bits. A Cauchy layer stores
            no alpha, and gives ones.
        spacing: the unit of the lengthscale's prior and bounds, along the last batch dimension.
    """

    _FORM: ClassVar = {"kernel": "_kernel", "tied": "tied", "mean": "mean"}
    _ANCHOR = "spacing"
    spacing: Tensor
    # Released pickles have no such attributes of their own.
    _kernel, _was_on_meta = FITTED.name, False
    _held: frozenset[str] = frozenset()  # the parameters that parameter_groups holds still

    def __init__(
        self,
        batch: tuple[int, ...],
        num_points: int,
        *,
        domain: tuple[float, float],
        mean: str | Default[str],
        tied: bool | Default[bool],
        kernel: str | Default[str],
        learn_kernel: bool,
        init: CurveInit | None,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        self._named = named_among(mean=mean, tied=tied, kernel=kernel)
        if learn_kernel and isinstance(kernel, Default):  # Its shape is asked for too.
            kernel = FITTED.name
        mean, tied, kernel = value_of(mean), value_of(tied), value_of(kernel)
        checks.option("mean", mean, MEANS)
        checks.option("kernel", kernel, KERNELS)
        dtype = torch.get_default_dtype() if dtype is None else dtype
        checks.float_dtype("dtype", dtype)
        if init is not None and not isinstance(init, CurveInit):
            raise TypeError(f"init must be a CurveInit; got {type(init).__name__}")
        self.num_points = checks.integer("num_points", num_points, 1, MAX_POINTS)
        self.domain = _checked_domain(domain)
        self.mean, self.tied, self.learn_kernel = mean, bool(tied), bool(learn_kernel)
        self._kernel, self.init = kernel, init or CurveInit()
        own = (1, *batch[1:]) if tied else batch
        self._require_room(batch, checks.usable_device(device), dtype)

        def empty(*shape: int) -> Tensor:
            return torch.empty(shape, device=device, dtype=dtype)

        self.control_x = nn.Parameter(empty(*own, self.num_points))
        self.control_y = nn.Parameter(empty(*batch, self.num_points))
        for name in self.kind.stored:
            if learn_kernel:
                self.register_parameter(f"raw_{name}", nn.Parameter(empty(*own)))
            else:
                self._buffers[name] = empty(*own)  # register_buffer refuses a property's name.
        self.register_buffer("spacing", empty(batch[-1]))
        self.record_form()

    def _require_room(
        self, batch: tuple[int, ...], device: torch.device, dtype: torch.dtype
    ) -> None:
        """Raises unless the dtype can hold the domain and the device can hold the layer."""
        (low, high), (narrowest, farthest) = self.domain, _DOMAIN_LIMITS[dtype]
        if device.type != "meta" and (high - low < narrowest or max(-low, high) > farthest):
            raise ValueError(
                f"domain must be within +-{farthest:g} and at least {narrowest:g} wide for "
                f"{dtype}; got {self.domain}. Scale the inputs instead."
            )
        neurons, points = math.prod(batch), self.num_points
        if neurons > _MOST_NEURONS:
            raise ValueError(f"a layer of {neurons:,} neurons is beyond any memory")
        held = sum(memory.layer_elements(batch, points, self.tied, self.kernel).values())
        drawn = initializer_bytes(batch, points, self.tied, dtype)
        what = f"building a {type(self).__name__} of {neurons:,} neurons"
        memory.require_to_build(what, held * dtype.itemsize, drawn, device)

    @property
    def kernel(self) -> str:
        """``"fitted"`` or ``"cauchy"``. It cannot be assigned, since it decides what is stored."""
        return self._kernel

    @property
    def kind(self) -> Kernel:
        return KERNELS[self._kernel]

    @property
    def lengthscale(self) -> Tensor:
        setting = self._kernel_setting(0)
        return setting * self.spacing if self.learn_kernel else setting

    @property
    def alpha(self) -> Tensor:
        alpha = self._alpha()
        is_unstored = self.kind.is_rational and not self.learn_kernel
        if is_unstored and torch_private.is_readable([alpha]):
            return Unstored.of(alpha, self._take_alpha)
        return alpha

    @alpha.setter
    def alpha(self, value: Tensor | float) -> None:
        # nn.Module assigns a buffer itself, so only layers that have none get here.
        if not self.kind.is_rational:
            raise AttributeError("a learned alpha cannot be assigned; use set_kernel")
        if (given := checks.alpha_tensor(value)) is not None:
            self._take_alpha(given)

    def _alpha(self) -> Tensor:
        return torch.ones_like(self.noise) if self.kind.is_rational else self._kernel_setting(1)

    def _take_alpha(self, alpha: Tensor) -> None:
        if not (self.kind.is_rational and self.kind.allows(alpha)):
            self.set_kernel(self.lengthscale, alpha, self.noise)

    @property
    def noise(self) -> Tensor:
        return self._kernel_setting(2)

    def _kernel_setting(self, index: int) -> Tensor:
        name = SETTINGS[index]
        if self.learn_kernel:
            return kernel_fit.from_unbounded(self._parameter(f"raw_{name}"), index)
        setting: Tensor = self._constants[name]
        return setting

    def _parameter(self, name: str) -> Any:
        """Reads a parameter without nn.Module's attribute fallback, which a small layer feels.

        Parametrizations and FSDP take a parameter out of the dictionary and leave an attribute.
        """
        parameters = self._parameters
        return parameters[name] if name in parameters else getattr(self, name)

    def curve_parameters(self) -> Neurons:
        """Returns control_x, control_y, lengthscale, alpha and noise, for the functions."""
        control_x, control_y, lengthscale, alpha, noise = self.call_parameters()
        alpha = self._alpha() if alpha is None else alpha
        return Neurons(control_x, control_y, lengthscale, alpha, noise)

    def call_parameters(self) -> Parameters:
        """`curve_parameters` as the operators take them: a Cauchy layer's alpha is None."""
        buffers: dict[str, Any] = self._buffers or self._parameters  # as in _constants
        if self._was_on_meta:
            self._require_values()
        elif not torch.compiler.is_compiling() and buffers["spacing"] is not self._placed[0]:
            self._notice_unrecorded_load()
        control_x, control_y = self._parameter("control_x"), self._parameter("control_y")
        if not self.learn_kernel:
            return (
                control_x,
                control_y,
                buffers["lengthscale"],
                buffers.get("alpha"),
                buffers["noise"],
            )
        lengthscale = self.lengthscale  # A strict export lists parameters as they are first read.
        alpha = None if self.kind.is_rational else self._kernel_setting(1)
        return control_x, control_y, lengthscale, alpha, self.noise

    def _require_values(self) -> None:
        """Raises if a tensor was never filled. A compiled layer cannot look, and computes NaN."""
        if torch.compiler.is_compiling():
            return
        if missing := self.missing_tensors():
            raise RuntimeError(
                f"this {type(self).__name__} is uninitialised: it was built on the meta device, as "
                f"by from_pretrained, and nothing was loaded into its {', '.join(missing)}. Call "
                "kstgp_fast.initialize_missing(model), or the layer's reset_parameters()."
            )
        self._was_on_meta = missing is None

    def missing_tensors(self) -> list[str] | None:
        """Names the tensors that got memory but no values. With None, that cannot be told now."""
        self._notice_unrecorded_load()
        missing = uninitialised.missing_tensors(self)
        return None if missing is None else [name for name in missing if not is_form_key(name)]

    def _lacks_record(self) -> bool:
        record = self._record if self._was_on_meta else None
        if record is None or not torch_private.is_readable([self.spacing]):
            return super()._lacks_record()
        return bool((record.is_meta or record.isnan().all()) and not self.spacing.isnan().all())

    def _follow_unrecorded_load(self) -> None:
        is_known = "kernel" in self._named or "kernel" in self._form_without_record
        if self.kind.is_rational and not is_known:
            raise RuntimeError(
                f"a loader filled this {type(self).__name__} in place from a state older than "
                f"version 0.2, and dropped any alpha in it. {_UPGRADE_STEP}"
            )
        self._take_form({**self._form_without_record}, {}, "")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "CurveModule":
        super()._apply(fn, recurse)
        self._was_on_meta |= uninitialised.mark(self)
        return self

    def curve_inputs(self, x: Tensor) -> Tensor:
        """What the curves see of the layer's input x, as ``(samples, columns)``.

        Each column feeds an equal run of curves along the last batch dimension.
        """
        return x.reshape(-1, self.control_y.shape[-2])

    @torch.no_grad()
    def set_kernel(self, lengthscale: Tensor, alpha: Tensor | float, noise: Tensor) -> None:
        """Stores new kernel settings. With `learn_kernel` they are moved inside the bounds.

        Args:
            lengthscale, alpha, noise: each broadcasts to control_x's shape without its points.
                An alpha other than 1 makes a Cauchy layer a fitted one, or raises if its kernel
                was named.

        Example:
            >>> layer = kg.GPLinear(5, 3)
            >>> layer.set_kernel(2 * layer.lengthscale, layer.alpha, torch.tensor(0.05))
        """
        if (given := checks.alpha_tensor(alpha)) is None:
            given = torch.ones((), device="cpu")
        settings = (lengthscale, given, noise)
        for name, value in zip(SETTINGS, settings, strict=True):
            checks.float_tensor(name, value)
            checks.broadcasts(name, value, self.control_x.shape[:-1])
        checks.kernel_values(*settings)
        if "kernel" in self._named:
            self.kind.require("alpha", given)
        elif not self.kind.allows(given):
            self.change_kernel(FITTED, self.learn_kernel)
        for name in self.kind.stored:
            value = settings[index := SETTINGS.index(name)]
            if self.learn_kernel:
                wide = value.to(checks.compute_dtype(value.dtype))
                # The move comes before the cast, since some devices have no float64.
                relative = wide / self.spacing.to(wide.device) if index == 0 else wide
                getattr(self, f"raw_{name}").copy_(kernel_fit.to_unbounded(relative, index))
            else:
                getattr(self, name).copy_(value)

    @torch.no_grad()
    def set_curves(self, curves: Neurons, spacing: Tensor) -> None:
        """Gives the layer other curves, of any number of points. The kernel is as in `set_kernel`.

        Every tensor is a new object, so that an edit which fails can put the old ones back.
        """
        new = {"control_x": curves.control_x, "control_y": curves.control_y, "spacing": spacing}
        new |= {name: getattr(self, name) for name in self._setting_names()}
        for name, value in new.items():
            self.replace_tensor(name, value)
        self.num_points = curves.control_y.shape[-1]
        self.set_kernel(*curves[2:])

    def replace_tensor(self, name: str, value: Tensor) -> None:
        """Gives the layer a new parameter or buffer, in the old one's dtype and of any shape."""
        old = getattr(self, name)
        # The cast comes before the move, since MPS has no float64.
        value = value.to(old.dtype).to(old.device).clone(memory_format=torch.contiguous_format)
        setattr(self, name, held_like(old, value))

    def _setting_names(self) -> list[str]:
        return ["raw_" * self.learn_kernel + name for name in self.kind.stored]

    @torch.no_grad()
    def change_kernel(self, kernel: Kernel, learned: bool) -> None:
        """Stores the settings of this kind of kernel. A learned one stays the same Parameter."""
        self._require_plain_tensors("kernel")
        settings = zip(SETTINGS, (self.lengthscale, self._alpha(), self.noise), strict=True)
        values = {name: value.to(self.control_y.dtype) for name, value in settings}
        raw = {name: self._parameters.pop(f"raw_{name}", None) for name in SETTINGS}
        for name in SETTINGS:
            self._constants.pop(name, None)
        for name in kernel.stored:
            if not learned:
                self._set_constant(name, values[name])
            elif (parameter := raw[name]) is None:
                start = kernel_fit.to_unbounded(values[name], SETTINGS.index(name))
                self._parameters[f"raw_{name}"] = nn.Parameter(start, self.control_x.requires_grad)
            else:
                self._parameters[f"raw_{name}"] = parameter
        if "bias" in self._parameters:  # An optimizer's state relies on the usual order.
            self._parameters["bias"] = self._parameters.pop("bias")
        self._kernel, self.learn_kernel = kernel.name, learned

    @torch.no_grad()
    def _change_ties(self, tied: bool) -> None:
        """Keeps the first output's points and kernel, or gives each output a copy of those."""
        self._require_plain_tensors("tied")
        rows = 1 if tied else len(self.control_y)
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            _require_no_reducer(self.control_x)
        for name in ("control_x", *self._setting_names()):
            tensor = getattr(self, name)
            values = tensor[:1].repeat_interleave(rows, 0)
            # A graph that is still alive remembers a leaf's shape until its dtype changes.
            tensor.grad, tensor.data = None, values.new_empty(0, dtype=torch.complex64)
            tensor.data = values
        self.tied = tied

    def _require_plain_tensors(self, option: str) -> None:
        if "control_x" not in self._parameters or type(self.control_x.data) is not Tensor:
            raise TypeError(
                f"a layer that is sharded or has a parametrization cannot change its option "
                f"{option!r} to a state's. {_UPGRADE_STEP}"
            )

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws new control points. Unless it is a Cauchy layer, its kernels are fitted to them."""
        self.record_form()
        if not self.control_y.is_meta:
            self.draw_curves(Initializer(self.blueprint()))
            return
        self._was_on_meta = uninitialised.mark(self)
        for buffer in self.buffers():  # accelerate leaves the buffers of an empty model in memory.
            buffer.fill_(math.nan)

    def blueprint(self) -> Blueprint:
        groups = self.control_x.numel() // self.num_points
        curves = len(self.control_y) if self.tied else 1
        return Blueprint(
            groups, curves, self.num_points, self.domain, self.mean, self.kind, self.init
        )

    @torch.no_grad()
    def draw_curves(self, initializer: Initializer, picks: Picks | None = None) -> None:
        drawn = initializer.draw(
            self.blueprint(), checks.compute_dtype(self.control_y.dtype), picks
        )
        self.spacing.fill_(point_spacing(self.domain, self.num_points))
        self.control_x.copy_(drawn.control_x.view_as(self.control_x))
        self.control_y.copy_(drawn.control_y.reshape_as(self.control_y))
        self.set_kernel(*(setting.view(self.control_x.shape[:-1]) for setting in drawn[2:]))

    @torch.no_grad()
    def fit_kernel(self) -> None:
        """Fits each neuron's kernel to its present control points. This changes the curves."""
        check_whole("fit the kernels of", self)
        own, points = self.control_x.shape[:-1], self.num_points
        kernels = kernel_fit.fit_kernel(
            self.control_x.reshape(-1, points),
            self.control_y.reshape(-1, math.prod(own), points).transpose(0, 1),
            self.spacing.expand(own).flatten(),
            self.mean,
            self.kind,
        )
        self.set_kernel(*kernels.view(*own, 3).unbind(-1))

    def _has_shape_of(self, state: Mapping[str, Any], prefix: str) -> bool:
        values, held = state.get(f"{prefix}control_y"), self._parameters.get("control_y")
        return held is None or getattr(values, "shape", held.shape) == held.shape

    def _stated_form(self, state: Mapping[str, Any], prefix: str, recorded: Form | None) -> Form:
        def given(name: str) -> Any:
            return state.get(prefix + name, state.get(f"{prefix}raw_{name}"))

        form = recorded or {}
        names = ("control_x", "control_y", "lengthscale", "noise", "spacing")
        if recorded is None and all(isinstance(given(name), Tensor) for name in names):
            rational = self.kind if self.kind.is_rational and "kernel" in self._named else CAUCHY
            form = {"kernel": rational.name, **self._form_without_record}
            if given("control_y").dim() == 3 and len(given("control_y")) > 1:
                form["tied"] = len(given("control_x")) == 1
        if (alpha := given("alpha")) is not None:
            # A layer that must stay Cauchy takes an alpha of ones, which drop_alpha checks.
            stays = "kernel" in self._named and not getattr(alpha, "is_meta", False)
            form["kernel"] = self.kernel if stays else with_free_alpha(form.get("kernel"))
        return form

    def _change(self, option: str, value: Any, state: Mapping[str, Any], prefix: str) -> None:
        if option == "kernel":
            self.change_kernel(KERNELS[value], self.learn_kernel)
        elif option == "tied":
            self._change_ties(value)
        else:
            super()._change(option, value, state, prefix)
        self._was_on_meta |= uninitialised.mark(self)

    def _load_tensors(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        if self.kind.is_rational:
            drop_alpha(state, prefix, self.kind)
        super()._load_tensors(state, prefix, *others)

    def extra_repr(self) -> str:
        # torch.vmap asks a module for its repr in every call, so this is kept quick.
        flags = f", kernel={self._kernel!r}" + ", learn_kernel=True" * self.learn_kernel
        return f"num_points={self.num_points}, domain={self.domain}, mean={self.mean!r}{flags}"
