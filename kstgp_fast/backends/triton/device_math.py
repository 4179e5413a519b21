"""Holds the functions that differ between NVIDIA, AMD and the interpreter, and index helpers."""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from . import launch

INTERPRETED = tl.constexpr(launch.INTERPRETED)


@triton.jit
def _special_function(value: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(PTX, "=f,f", [value], tl.float32, is_pure=True, pack=1)


@triton.jit
def reciprocal(value: tl.tensor) -> tl.tensor:
    """Returns 1 / value within an ulp. A division would spend more instructions on denormals."""
    if not INTERPRETED and value.dtype == tl.float32 and is_cuda():
        return _special_function(value, "rcp.approx.ftz.f32 $0, $1;")
    else:
        return 1 / value


@triton.jit
def log2_1p(z: tl.tensor) -> tl.tensor:
    """Returns log2(1 + z) for z >= 0, with the small relative error that a large alpha needs."""
    base = 1 + z
    if z.dtype == tl.float64:
        rounded_off = (z - (base - 1)) * 1.4426950408889634
        return tl.log2(base) + tl.where(base < 2, rounded_off / base, 0)
    else:
        if not INTERPRETED and is_cuda():
            log = _special_function(base, "lg2.approx.ftz.f32 $0, $1;")
        else:
            log = tl.log2(base)
        # The hardware's error is an absolute 2^-22 near 1. This minimax polynomial's is a relative
        # 3e-8, and it runs in issue slots that the special-function unit leaves free.
        ratio = 0.266184032 + z * (-0.164030060 + z * 0.0557941608)
        ratio = 1.44269502 + z * (-0.721339047 + z * (0.480616659 + z * (-0.357095629 + z * ratio)))
        return tl.where(z < 0.5, z * ratio, log)


@triton.jit
def careful_exp2(power: tl.tensor) -> tl.tensor:
    """Returns 2^power for power <= 0, within one ulp where the hardware's is within two."""
    if power.dtype == tl.float64:
        return tl.exp2(power)
    else:
        power = tl.maximum(power, -127, tl.PropagateNan.ALL)
        whole = tl.floor(power + 0.5)
        f = power - whole
        series = 9.61812911e-3 + f * (1.33335581e-3 + f * (1.54035304e-4 + f * 1.52527338e-5))
        series = 1 + f * (0.693147181 + f * (0.240226507 + f * (5.55041087e-2 + f * series)))
        return series * ((whole.to(tl.int32) + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def cos_of_turns(turns: tl.tensor) -> tl.tensor:
    """Returns cos(2 pi turns) for |turns| <= 1/2, within 2e-7."""
    t = (0.25 - tl.abs(turns)) * 6.283185307179586
    s = t * t
    series = -1 / 5040 + s * (1 / 362880 + s * (-1 / 39916800 + s * (1 / 6227020800)))
    return t + t * s * (-1 / 6 + s * (1 / 120 + s * series))


@triton.jit
def rough_cos(angle: tl.tensor) -> tl.tensor:
    """Returns cos(angle), within 5e-7 plus a few of the angle's ulps."""
    if not INTERPRETED and is_cuda():
        return _special_function(angle, "cos.approx.ftz.f32 $0, $1;")
    else:
        return tl.cos(angle)


@triton.jit
def arccos(u: tl.tensor) -> tl.tensor:
    """Returns arccos(u) within 5e-7. Rounding may have left u just outside [-1, 1]."""
    a = tl.minimum(tl.abs(u), 1)
    ratio = 0.0308918810 + a * (-0.0170881256 + a * (0.0066700901 + a * -0.0012624911))
    ratio = 1.5707963050 + a * (
        -0.2145988016 + a * (0.0889789874 + a * (-0.0501743046 + a * ratio))
    )
    angle = tl.sqrt(1 - a) * ratio
    return tl.where(u < 0, 3.141592653589793 - angle, angle)


@triton.jit
def in_product_layout(tile: tl.tensor) -> tl.tensor:
    """Spreads a tile over the threads as a product's result, so it is an operand at no cost."""
    if INTERPRETED:
        return tile
    else:
        nothing = tl.zeros((tile.shape[0], 16), tl.bfloat16)
        return tl.dot(nothing, tl.zeros((16, tile.shape[1]), tl.bfloat16), tile)


@triton.jit
def rounded_bits(value: tl.tensor, DROPPED: tl.constexpr) -> tl.tensor:
    """Returns the nearest float32 whose last DROPPED bits are zero. A NaN may become zero."""
    bits = value.to(tl.int32, bitcast=True) + (1 << (DROPPED - 1))
    return (bits & -(1 << DROPPED)).to(tl.float32, bitcast=True)


@triton.jit
def _split_for_tf32(value: tl.tensor) -> tl.tuple:
    high = rounded_bits(value, 13)
    return high, value - high


@triton.jit
def add_product(a: tl.tensor, b: tl.tensor, sums: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Returns sums + a @ b, computed on the tensor cores."""
    if PRECISION == "tf32x3":
        # Triton's own mode of this name spends two more instructions per result on infinities.
        a_high, a_low = _split_for_tf32(a)
        b_high, b_low = _split_for_tf32(b)
        product = tl.dot(a_low, b_high, input_precision="tf32")
        product = tl.dot(a_high, b_low, product, "tf32")
        # Tensor cores round towards zero, which would bias a long sum; so it is kept outside them.
        return sums + tl.dot(a_high, b_high, product, "tf32")
    else:
        return tl.dot(a, b, sums, PRECISION, out_dtype=sums.dtype)


@triton.jit
def finished(sums: tl.tensor) -> tl.tensor:
    """Returns the sums, once the products that add to them have finished.

    On Hopper a product runs in the background, and reads its first operand from registers. Triton
    lets it run on into a loop's next turn, which overwrites those registers. It cannot see through
    this copy, and so has to wait. Every loop that builds an operand in registers ends with it.
    """
    if not INTERPRETED and sums.dtype == tl.float32 and is_cuda():
        copy: tl.constexpr = "mov.b32 $0, $1;"
        return tl.inline_asm_elementwise(copy, "=r,r", [sums], tl.float32, is_pure=True, pack=1)
    else:
        return sums


@triton.jit
def load_widened(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Loads values, with zeros outside the mask, in the dtype that they are computed in."""
    value = tl.load(pointer, mask, other=0)
    if value.dtype.primitive_bitwidth == 16:
        value = value.to(tl.float32)
    return value


@triton.jit
def bfloat16_bits(value: tl.tensor) -> tl.tensor:
    """Rounds to the nearest bfloat16 as a GPU does. The interpreter would truncate."""
    bits = value.to(tl.uint32, bitcast=True)
    return tl.where(value == value, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)


@triton.jit
def store_rounded(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    if INTERPRETED and pointer.dtype.element_ty == tl.bfloat16:
        value = bfloat16_bits(value).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    tl.store(pointer, value, mask)


@triton.jit
def lanes(SIZE: tl.constexpr) -> tl.tensor:
    """Returns 0 to SIZE - 1. Indices are 64-bit from the start, so no offset can overflow."""
    return tl.arange(0, SIZE).to(tl.int64)


@triton.jit
def program(AXIS: tl.constexpr) -> tl.tensor:
    return tl.program_id(AXIS).to(tl.int64)


@triton.jit
def threads_last(offsets: tl.tensor, LAST: tl.constexpr) -> tl.tensor:
    """Marks offsets that are LAST wide, so that threads spread over their last dimensions first.

    Triton orders the dimensions by contiguity, and 3.6 and 3.7 break ties in opposite ways. The
    mark is safe only for addressing a pointer of unknown alignment, which is never vectorised.
    """
    # The mark needs an operation of its own, and only LLVM can see that this one adds zero.
    offsets += tl.minimum(lanes(LAST) + program(0), 0)
    if offsets.numel == 1:
        return offsets  # It becomes a scalar, and the mark would crash the compiler.
    elif len(offsets.shape) == 3:
        return tl.max_contiguous(offsets, [1, 2, 4])
    else:
        return tl.max_contiguous(offsets, [1, 2, 4, 8])


@triton.jit
def program_pair(extent: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Reads two block indices from grid axis 0, the only long one. The second covers `extent`."""
    blocks = tl.cdiv(extent, BLOCK).to(tl.int32)
    return (tl.program_id(0) // blocks).to(tl.int64), (tl.program_id(0) % blocks).to(tl.int64)


@triton.jit
def split_range(extent: tl.tensor, BLOCK: tl.constexpr, AXIS: tl.constexpr) -> tl.tuple:
    """Returns this program's range of `extent`, in whole blocks, where AXIS splits a sum."""
    size = tl.cdiv(tl.cdiv(extent, BLOCK), tl.num_programs(AXIS)).to(tl.int64) * BLOCK
    start = tl.program_id(AXIS) * size
    return start, tl.minimum(start + size, extent)


@triton.jit
def any_of(mask: tl.tensor) -> tl.tensor:
    return tl.max(mask.to(tl.int32)) > 0
