"""A layer's *form* is the options that decide what function its tensors stand for.

A state dict records the form in two buffers. The name of one spells it out, so that no cast, file
format or sum of states can change it. Loaders that fill tensors in place skip a name that they do
not know, so the other has a fixed name and a shape that differs between forms, which they refuse.
"""

import math
import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn

from .._core.bases import FUNCTIONS
from .._core.curves import MEANS
from .._core.kernels import KERNELS
from .states import check_format

Value = TypeVar("Value")
Form = dict[str, Any]

# Higher parts of the package list here what must be set up before any layer can be saved.
ON_NEW_FORM: list[Callable[[], None]] = []

_RECORD = "form__"
_CHECKSUM = "checksum_of_kernel_tied_mean_gain_and_base"
FORM_KEYS = re.compile(rf"(^|\.)({_RECORD}\w+|{_CHECKSUM})$")
_CHOICES: dict[str, tuple[Any, ...]] = {
    "kernel": tuple(KERNELS),
    "tied": (False, True),
    "mean": MEANS,
    "base": (None, *FUNCTIONS),
    "float64": (False, True),
    "line": (False, True),
}


@dataclass(frozen=True, repr=False)
class Default(Generic[Value]):
    """The value of an option that the user did not name. It gives way to a loaded state's."""

    value: Value

    def __repr__(self) -> str:
        return repr(self.value)


def value_of(option: Any) -> Any:
    return option.value if isinstance(option, Default) else option


def named_among(**options: Any) -> frozenset[str]:
    return frozenset(name for name, option in options.items() if not isinstance(option, Default))


def is_form_key(key: str) -> bool:
    return FORM_KEYS.search(key) is not None


def _record_name(form: Form) -> str:
    """Such as ``form__kernel_cauchy__tied_True__mean_linear__gain_0p125``, a Python identifier."""
    words = (f"{o}_{float(value) if o == 'gain' else value}" for o, value in form.items())
    return _RECORD + "__".join(words).translate(str.maketrans(".-", "pm", "+"))


def _parsed(key: str) -> Form:
    form: Form = {}
    try:
        for word in key.rpartition(".")[2].removeprefix(_RECORD).split("__"):
            option, _, text = word.partition("_")
            if option == "gain":
                form[option] = float(text.translate(str.maketrans("pm", ".-")))
            else:
                form[option] = {str(choice): choice for choice in _CHOICES[option]}[text]
    except (KeyError, ValueError):
        raise ValueError(f"the state's {key} is a form that needs a later kstgp_fast") from None
    return form


def _checksum_shape(key: str) -> tuple[int, int]:
    # A size of 1 would broadcast against any other.
    return 0, 2 + zlib.crc32(key.rpartition(".")[2].encode()) % 65521


class FormedModule(nn.Module):
    """Records its form, and takes on that of a loaded state, except in options that were named."""

    # Each option of the form, with the attribute that holds it.
    _FORM: ClassVar[dict[str, str]]
    # A state that has this tensor is whole, and the record takes its dtype and device.
    _ANCHOR: ClassVar[str]
    _named: frozenset[str] = frozenset()
    # Where the call that built this layer gave another form in releases that kept no record.
    _form_without_record: Mapping[str, Any] = {}

    # The anchor and the record, as this module last saw them.
    _placed: tuple[Any, Any] = (None, None)

    _has_buffers = True  # Otherwise the tensors that are never trained are frozen parameters.

    @property
    def _constants(self) -> dict[str, Any]:
        return self._buffers if self._has_buffers else self._parameters

    def _set_constant(self, name: str, tensor: Tensor) -> None:
        self._constants[name] = tensor if self._has_buffers else nn.Parameter(tensor, False)

    def freeze_buffers(self) -> None:
        """Makes every buffer a parameter that requires no gradient. The state's keys stay."""
        self._notice_unrecorded_load()
        buffers, self._has_buffers = dict(self._buffers), False
        self._buffers.clear()
        for name, tensor in buffers.items():
            self._parameters[name] = None if tensor is None else nn.Parameter(tensor, False)
        self._note_placed()

    def form(self) -> Form:
        return {option: getattr(self, attribute) for option, attribute in self._FORM.items()}

    def record_form(self, record: Tensor | None = None) -> None:
        """Gives the two buffers the present form's name and shape."""
        anchor: Any = self._constants[self._ANCHOR]
        if record is None:
            record = torch.zeros(1, dtype=anchor.dtype, device=anchor.device)
        for name in [*filter(is_form_key, self._constants)]:
            del self._constants[name]
        self._set_constant(name := _record_name(self.form()), record)
        self._set_constant(_CHECKSUM, record.new_empty(_checksum_shape(name)))
        # The anchor comes last, so a shard of a state that has all other tensors has the record.
        # Only absent buffers follow it, since torch.export miscounts those that come after one.
        absent = [name for name, tensor in self._constants.items() if tensor is None]
        for name in (self._ANCHOR, *absent):
            self._constants[name] = self._constants.pop(name)
        self._note_placed()
        for set_up in ON_NEW_FORM:
            set_up()

    @property
    def _record(self) -> Tensor | None:
        return next((t for name, t in self._constants.items() if name.startswith(_RECORD)), None)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in self._FORM.values() and (record := self._record) is not None:
            self.record_form(record)
        elif name == self._ANCHOR:
            self._note_placed()

    def _note_placed(self) -> None:
        vars(self)["_placed"] = self._constants[self._ANCHOR], self._record

    def _lacks_record(self) -> bool:
        """Whether a loader put the other tensors in place without a record, as accelerate does."""
        return (
            self._constants[self._ANCHOR] is not self._placed[0] and self._record is self._placed[1]
        )

    def _notice_unrecorded_load(self) -> None:
        """Such a load was of a state from an earlier release, which `follow` did not see."""
        if self._lacks_record():
            self._follow_unrecorded_load()
            self.record_form()

    def _follow_unrecorded_load(self) -> None:
        raise NotImplementedError

    def _save_to_state_dict(self, *arguments: Any, **options: Any) -> None:
        self._notice_unrecorded_load()
        super()._save_to_state_dict(*arguments, **options)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._notice_unrecorded_load()
        super()._apply(fn, recurse)
        self._note_placed()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.record_form(self._record)  # A released pickle has no record yet.

    def follow(self, state: Mapping[str, Any], prefix: str) -> bool:
        """Takes on the form of a state, whose tensors may be on the meta device.

        Returns whether the state now has the layer's form. If not, torch refuses its checksum.
        """
        records = [key for key in state if key.startswith(prefix + _RECORD)]
        if (checksum := state.get(prefix + _CHECKSUM)) is not None:
            # A state that was laid over another has both records, but one checksum.
            records = [key for key in records if _checksum_shape(key) == checksum.shape]
            if not records:
                return False
        if not self._has_shape_of(state, prefix):
            return False
        recorded = _parsed(records[-1]) if records else None
        self._take_form(self._stated_form(state, prefix, recorded), state, prefix)
        return True

    def _take_form(self, form: Form, state: Mapping[str, Any], prefix: str) -> None:
        own = self.form()
        changes = {o: value for o, value in form.items() if o in own and _differ(value, own[o])}
        for option in sorted(changes.keys() & self._named):
            raise ValueError(
                f"the state of {prefix[:-1] or 'the layer'} has {option}={changes[option]!r}, but "
                f"the layer was built with {option}={own[option]!r}. Leave that option out, and "
                "the layer takes the state's."
            )
        for option, value in changes.items():
            self._change(option, value, state, prefix)

    def _has_shape_of(self, state: Mapping[str, Any], prefix: str) -> bool:
        """Whether the state can be of a layer of this size. A failed load must change no form."""
        raise NotImplementedError

    def _stated_form(self, state: Mapping[str, Any], prefix: str, recorded: Form | None) -> Form:
        """What the record tells of the state's form, or without one its keys and shapes."""
        raise NotImplementedError

    def _change(self, option: str, value: Any, state: Mapping[str, Any], prefix: str) -> None:
        setattr(self, self._FORM[option], value)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        check_format(self, state_dict, prefix)
        if self.follow(state_dict, prefix):
            keys = [k for k in state_dict if k.startswith((prefix + _RECORD, prefix + _CHECKSUM))]
            given = [state_dict.pop(key) for key in keys] + [state_dict.get(prefix + self._ANCHOR)]
            if like := [tensor for tensor in given if isinstance(tensor, Tensor)]:
                name, placement = _record_name(self.form()), like[0]
                record = torch.zeros(1, dtype=placement.dtype, device=placement.device)
                state_dict[prefix + name] = record
                state_dict[prefix + _CHECKSUM] = record.new_empty(_checksum_shape(name))
        self._load_tensors(state_dict, prefix, *others)

    def _load_tensors(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        super()._load_from_state_dict(state, prefix, *others)


def _differ(first: Any, second: Any) -> bool:
    # Two ways to compute one gain may round differently.
    return (
        not math.isclose(first, second, rel_tol=1e-15) if type(first) is float else first != second
    )
