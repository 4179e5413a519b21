"""Defines the series' features, and expands one kernel function in them.

Each input has a middle and a height, and t = (x - middle) / height. In t, a control point's kernel
function is Im(beta / (t - p)), whose pole p = gamma + i beta lies above the point. All curves of an
input share the three poles z = -1 + i, 1 + i and i, which are used in turn:

    B[0] = 1     B[k + 1] = B[k] (t - conj z[k]) / (t - z[k])     envelope(t) = 1 / (1 + t^2 / 4)
    N[0] = 1 / envelope(p)     e[k] = N[k] / (p - conj z[k])     N[k + 1] = e[k] (p - z[k])

    kernel function = envelope(t) (beta^2 / 4 + Im sum over k <= K of beta (e[k - 1] - e[k]) B[k])

Every B[k] has modulus 1 on the real line, so the error is at most envelope(t) |N[K]| for every t.
Each k gives a *pair* of real features. The envelope falls as the kernel does, which keeps the error
a small share of a curve even far from its points. Slopes fall faster, so their series takes the
square of the envelope, and differentiates by p.
"""

import triton
import triton.language as tl

from ..device_math import reciprocal

SPREAD = tl.constexpr(0.25)  # This is the factor of t^2 in the envelope.


@triton.jit
def pole_place(k: tl.tensor) -> tl.tensor:
    """Returns the real part of z[k]."""
    turn = k % 3
    return tl.where(turn == 0, -1.0, tl.where(turn == 1, 1.0, 0.0))


@triton.jit
def variable(x: tl.tensor, middle: tl.tensor, per_height: tl.tensor) -> tl.tensor:
    """Returns t, short of where its square overflows. It is NaN for an x that is not finite."""
    return tl.minimum(tl.maximum((x - middle) * per_height, -1e18), 1e18) + 0 * x


@triton.jit
def envelope(t: tl.tensor) -> tl.tensor:
    return reciprocal(1 + t * SPREAD * t)


@triton.jit
def turned(real: tl.tensor, imaginary: tl.tensor, t: tl.tensor, k: tl.tensor) -> tl.tuple:
    """Multiplies a complex number by B[k + 1] / B[k]."""
    d = t - pole_place(k)
    share = 2 * reciprocal(1 + d * d)
    return real - share * (real + d * imaginary), imaginary + share * (d * real - imaginary)


@triton.jit
def turn_angle(t: tl.tensor, PLACE: tl.constexpr) -> tl.tensor:
    """Returns the angle of that factor, 2 arctan(1 / (t - PLACE)), within 4e-7."""
    d = t - PLACE
    far = tl.abs(d) > 1
    a = tl.where(far, reciprocal(d), d)
    s = a * a
    ratio = 0.096016564 + s * (-0.0553816979 + s * (0.0215092542 + s * -0.00396025723))
    ratio = 0.999999249 + s * (-0.33329538 + s * (0.199430812 + s * (-0.138920412 + s * ratio)))
    half_turn = tl.where(d < 0, -3.141592653589793, 3.141592653589793)
    return tl.where(far, 2 * a * ratio, half_turn - 2 * a * ratio)


@triton.jit
def _times(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


@triton.jit
def first_remainder(gamma: tl.tensor, beta: tl.tensor, SLOPES: tl.constexpr) -> tl.tuple:
    """Returns the real and imaginary parts of N[0], and those of its derivative by p."""
    value = 1 + (gamma - beta) * SPREAD * (gamma + beta), gamma * (2 * SPREAD) * beta
    slope = gamma * (2 * SPREAD), beta * (2 * SPREAD) + tl.zeros_like(gamma)
    if SLOPES:
        slope = _times(value, (2 * slope[0], 2 * slope[1]))
        value = _times(value, value)
    return value[0], value[1], slope[0], slope[1]


@triton.jit
def next_term(remainder: tl.tuple, gamma: tl.tensor, beta: tl.tensor, k: tl.tensor) -> tl.tuple:
    """Returns e[k] and N[k + 1], given N[k]. Each has four parts, as in `first_remainder`."""
    d = gamma - pole_place(k)
    share = reciprocal(d * d + (beta + 1) * (beta + 1))
    inverse = d * share, -(beta + 1) * share
    e = _times((remainder[0], remainder[1]), inverse)
    slope = _times((remainder[2] - e[0], remainder[3] - e[1]), inverse)
    return (e[0], e[1], slope[0], slope[1]), (
        remainder[0] + 2 * e[1],
        remainder[1] - 2 * e[0],
        remainder[2] + 2 * slope[1],
        remainder[3] - 2 * slope[0],
    )


@triton.jit
def bits_gained(gamma: tl.tensor, beta: tl.tensor, PLACE: tl.constexpr) -> tl.tensor:
    """Returns log2 |N[k] / N[k + 1]| for one pole. The derivative of N gains no more than three."""
    across = (gamma - PLACE) * (gamma - PLACE)
    ratio = (across + (beta - 1) * (beta - 1)) * reciprocal(across + (beta + 1) * (beta + 1))
    return tl.minimum(-0.5 * tl.log2(ratio), 3)
