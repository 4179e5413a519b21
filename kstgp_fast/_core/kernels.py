"""The kinds of kernel that a layer can have. Whatever depends on the kind asks its Kernel."""

from typing import NamedTuple

from torch import Tensor

SETTINGS = ("lengthscale", "alpha", "noise")
# Those of a fitted or learned kernel, with the lengthscale in spacings. Float32 errors grow as
# 1 / noise, hence its floor.
BOUNDS = ((0.5, 4.0), (0.1, 100.0), (1e-3, 0.1))


class Kernel(NamedTuple):
    """A family of rational quadratic kernels. Users, files and operators know it by its name."""

    name: str
    # Whether alpha is always 1. The kernel is then a quotient, and alpha is stored nowhere.
    is_rational: bool
    # The settings that new curves start from, in BOUNDS' units, and the medians of their priors.
    start: tuple[float, float, float]
    fits_start: bool  # whether those are then fitted to each new curve's control points

    @property
    def stored(self) -> tuple[str, ...]:
        """The names of the settings that a layer holds."""
        return ("lengthscale", "noise") if self.is_rational else SETTINGS

    @property
    def bounds(self) -> tuple[tuple[float, float], ...]:
        return (BOUNDS[0], (1.0, 1.0), BOUNDS[2]) if self.is_rational else BOUNDS

    def allows(self, alpha: Tensor) -> bool:
        """Whether curves of this kind can have these alphas. It reads them, if they have values."""
        return not self.is_rational or alpha.is_meta or bool((alpha == 1).all())

    def require(self, name: str, alpha: Tensor) -> None:
        if not self.allows(alpha):
            raise ValueError(
                f"{name} must be 1 in a layer with kernel={self.name!r}; got values from "
                f"{alpha.min():.9g} to {alpha.max():.9g}. Other values need a layer with "
                f"kernel={FITTED.name!r}."
            )


FITTED = Kernel("fitted", is_rational=False, start=(1.5, 1.0, 1e-2), fits_start=True)
CAUCHY = Kernel("cauchy", is_rational=True, start=(1.25, 1.0, 1e-2), fits_start=False)
KERNELS = {kernel.name: kernel for kernel in (FITTED, CAUCHY)}


def kernel_of(alpha: object) -> Kernel:
    """The kernel of an operator's call, which leaves out an alpha that is always 1."""
    return CAUCHY if alpha is None else FITTED


def with_free_alpha(name: str | None) -> str:
    """The name itself if its kernel stores alpha, and otherwise the fitted kernel's."""
    return FITTED.name if name is None or KERNELS[name].is_rational else name
