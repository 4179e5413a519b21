"""Describes what is measured. Each Case is one block of the report."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# Each distribution has a note for the label, and fills a tensor.
DISTRIBUTIONS: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "normal": ("", lambda x: x.normal_()),
    "uniform": ("uniform on [-1, 1]", lambda x: x.uniform_(-1, 1)),
    "wide": ("normal with sd 3", lambda x: x.normal_(0, 3)),
    "pixels": ("pixels 0 to 255", lambda x: x.random_(256)),
}
KERNEL_SIZE = 3  # A convolution's kernel has this height and width, and keeps the image's size.


@dataclass(frozen=True)
class Case:
    """With `image`, the layers are convolutions: rows are images, and the widths are channels."""

    rows: int
    inputs: int
    outputs: int
    contenders: tuple[str, ...] = ()
    points: int = 6
    distribution: str = "normal"
    threads: int = 1
    trained: bool = False
    instruction_set: str | None = None
    dtype: str = "float32"
    tf32: bool = False
    image: tuple[int, ...] = ()  # the height and width
    autocast: str | None = None  # Its dtype, which the incoming gradient then has too.

    @property
    def shape(self) -> str:
        return f"{self.rows} x {self.inputs} x {self.outputs}"

    @property
    def label(self) -> str:
        notes = [
            self.image and f"{KERNEL_SIZE} x {KERNEL_SIZE} over {self.image[0]} x {self.image[1]}",
            f"n={self.points}" * (self.points != 6),
            DISTRIBUTIONS[self.distribution][0],
            f"{self.threads} threads" * (self.threads != 1),
            "trained" * self.trained,
            self.instruction_set,
            self.dtype * (self.dtype != "float32"),
            "tf32" * self.tf32,
            self.autocast and f"{self.autocast} autocast",
        ]
        return ", ".join([self.shape, *(str(note) for note in notes if note)])

    @property
    def pairs(self) -> int:
        """How many times a forward pass evaluates a curve."""
        per_row = KERNEL_SIZE**2 * self.image[0] * self.image[1] if self.image else 1
        return self.rows * self.inputs * self.outputs * per_row

    def draw_inputs(self, device: torch.device) -> Tensor:
        x = torch.empty(self.rows, self.inputs, *self.image, device=device)
        return DISTRIBUTIONS[self.distribution][1](x).to(getattr(torch, self.dtype))
