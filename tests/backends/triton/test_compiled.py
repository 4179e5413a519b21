"""What the compiler makes of the kernels, and what the launchers ask of it. No GPU is needed."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ...support import sass
from ...support.triton.hazards import overwritten_operands
from ...support.triton.launch_limits import (
    FEATURES,
    LIMITS,
    ON_TENSOR_CORES,
    ONLY_PRODUCTS_ON,
    PRODUCTS,
    RATIONAL_PRODUCTS,
    TRANSFORMS,
    Resources,
    excesses,
)

pytest.importorskip("triton")

ROOT = Path(__file__).parents[3]
SOURCE = "".join(path.read_text() for path in ROOT.glob("kstgp_fast/backends/triton/**/*.py"))
KERNELS = set(re.findall(r"^@kernel\(.*\)\ndef (\w+)", SOURCE, re.M))
# To save time, the suite compiles most of these for sm_90 alone. `compile-all` takes any target.
CAUCHY_KERNELS = {name for name in KERNELS if name.startswith(("rational", "few_rows", "rounded"))}
EXACT_FORWARDS = {f"{name}_forward_kernel" for name in ("summed", "few_rows", "channels")}


def ahead_of_time(*arguments, module="ahead_of_time"):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    command = [sys.executable, "-m", f"tests.support.triton.{module}", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout)


def assert_offsets_are_64_bit(record):
    """32 bits are left only for positions within a tile and for counting programs."""
    code = Path(record["binary"]).with_suffix(".ttir").read_text()
    assert "arith.muli" in code
    # The solve's workspace is one tile for each program, whose sides are constants.
    constant = r"%c\d+_i32" + "|%cst" * (record["kernel"] == "solve_kernel")
    assert not re.findall(rf"arith\.muli (?!.*(?:{constant})).* : (?:i32|tensor<\S*xi32>)", code)


def values_of_a_thread(record):
    constants = record["constants"]
    sizes = [constants.get(name, 1) for name in ("ROWS", "INPUTS", "OUTPUTS", "POINTS")]
    sizes += [constants.get(name, 1) for name in ("DEPTH", "OUTER", "CHANNELS", "INNER")]
    return math.prod(sizes) // (32 * constants["num_warps"])


def assert_one_reciprocal_for_two_values(record, code):
    values = values_of_a_thread(record)
    assert code.count("MUFU") == code.count("MUFU.RCP") == values // 2
    assert len(code) / values < 9


def assert_no_spills(name, kernel):
    """The series' wide tiles may spill between their runs of products, but not inside one."""
    if not name.startswith(("series", "rational")) or name not in PRODUCTS | RATIONAL_PRODUCTS:
        assert (kernel.spills, kernel.stack_bytes) == (0, 0), name
        return
    with_products = [loop for loop in kernel.code.loops() if loop.count("HMMA", "HGMMA")]
    for loop in with_products[:2]:  # The split terms have one, and the other terms another.
        assert loop.count("LDL", "STL") == 0, name


def assert_two_special_functions_per_value(record, code):
    values = values_of_a_thread(record)
    assert code.count("MUFU.LG2") == code.count("MUFU.EX2") == values
    assert code.count("MUFU") <= 2 * values + 2  # A curve's scale, and the program's position.
    # The special-function unit takes 16 issue slots a value, so more than 26 would hold it to 60%.
    assert len(code) / values < 26


@pytest.mark.slow
@pytest.mark.parametrize("target", LIMITS)
def test_every_kernel_compiles_to_the_intended_code(target, tmp_path):
    """One test for each target, because parallel test processes could not share a fixture.

    The command fails where a launch would exceed the target's limits.
    """
    records = ahead_of_time("compile", tmp_path, target)
    expected = KERNELS if target == "sm_90" else KERNELS - CAUCHY_KERNELS
    expected = PRODUCTS | TRANSFORMS | FEATURES if target in ONLY_PRODUCTS_ON else expected
    expected = ON_TENSOR_CORES | FEATURES if target == "sm_100" else expected
    assert {record["kernel"] for record in records} == expected > PRODUCTS
    for record in records:
        name = record["kernel"]
        assert_offsets_are_64_bit(record)
        if not record["usual"]:
            continue
        if target == "gfx942":
            assert record["matrix_cores"] == (name in PRODUCTS | TRANSFORMS), name
            continue
        kernel = sass.read(record["binary"])[name]
        assert record["resources"]["registers"] == kernel.registers * record["resources"]["threads"]
        if target in ("sm_80", "sm_90"):  # The tiles were sized for their registers.
            assert_no_spills(name, kernel)
        assert (kernel.tensor_core_instructions > 0) == (name in ON_TENSOR_CORES), name
        if name not in ("interval_kernel", "order_kernel"):  # Their atomics are on integers.
            assert not kernel.code.count("ATOM", "ATOMG", "RED", "REDG"), name
        if name in EXACT_FORWARDS and record["case"]["layout"] != "table":
            cauchy = record["case"]["kernel"] == "cauchy"
            check = (
                assert_one_reciprocal_for_two_values
                if cauchy
                else assert_two_special_functions_per_value
            )
            check(record, max(kernel.code.loops(), key=lambda loop: loop.count("MUFU")))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100"])
def test_what_depends_on_the_compilers_version(target, tmp_path):
    """CI runs this under each supported Triton.

    The default layer's kernels must not spill, nor the loops of the rational coefficients.
    On Hopper, no product may have its operand overwritten, and ptxas must not serialise any,
    which it reports as C7515 or its neighbours.
    """
    records = ahead_of_time("compile-products", tmp_path, target)
    expected = FEATURES | ON_TENSOR_CORES if target == "sm_90" else FEATURES
    assert {record["kernel"] for record in records} == expected
    faults, products = [], 0
    for record in records:
        name, kernel = record["kernel"], sass.read(record["binary"])[record["kernel"]]
        products += kernel.code.count("HGMMA")
        found = overwritten_operands(kernel.code)[:1]
        if kernel.code.count("HGMMA"):
            log = sass.assembler_log(Path(record["binary"]).with_suffix(".ptx"))
            found += re.findall(r"\(C75\d\d\).{,160}", log)[:1]
        in_loops = any(loop.count("LDL", "STL") for loop in kernel.code.loops())
        if kernel.stack_bytes if name in FEATURES else in_loops and "rational_coef" in name:
            found.append(f"spills {kernel.stack_bytes} bytes")
        faults += [(name, record["case"], fault) for fault in found]
    assert faults == []
    assert (products > len(records)) == (target == "sm_90")


@pytest.mark.parametrize(
    ("write", "wait", "is_fault"),
    [
        ("FADD R9, R1, R2", "WARPGROUP.DEPBAR.LE gsb0, 0x0", False),
        ("FADD R9, R1, R2", "WARPGROUP.DEPBAR.LE gsb0, 0x1", True),
        ("FADD R12, R8, R9", "NOP", False),
        ("LDS.128 R8, [R1]", "NOP", True),
        ("SHFL.BFLY PT, R11, R1, 0x1, 0x1f", "@P1 WARPGROUP.DEPBAR.LE gsb0, 0x0", True),
    ],
)
def test_the_scan_follows_a_product_round_its_loop(write, wait, is_fault):
    product = "HGMMA.64x8x16.F32 R24, R8, gdesc[UR4], R24, gsb0"
    lines = (write, product, wait, "@P0 BRA 0x0", "EXIT")
    code = sass.parse("\n".join(f"  /*{16 * k:04x}*/ {line} ;" for k, line in enumerate(lines)))
    assert bool(overwritten_operands(code)) == is_fault


@pytest.mark.parametrize("resource", Resources._fields)
def test_one_more_than_a_limit_is_an_excess(resource):
    most = LIMITS["sm_100"]._asdict()
    record = {"kernel": "any_kernel", "target": "sm_100", "case": {}, "resources": most}
    assert excesses([record]) == []
    most[resource] += 1
    (line,) = excesses([record])
    assert f"{resource} = {most[resource]}" in line


@pytest.mark.slow
def test_a_remembered_kernel_gets_the_launch_that_triton_would_make():
    first, second = ahead_of_time("arguments", module="stubbed_launches")
    assert len(first["launches"]) == first["searches"] == 4
    assert second == first


@pytest.mark.slow
def test_compilations_grids_and_workspace():
    """The tensors have no memory, so this also fails if a launcher waits for a value."""
    for kind, runs in ahead_of_time("dry-run").items():
        layout, covariance = kind.split()
        if covariance == "cauchy" or layout == "tied":
            for name in ("wide", "wider", "16-bit"):
                # Without autocast, a 16-bit tied layer casts its output and the gradient of that.
                most = 9 if (layout, name) == ("tied", "16-bit") else 8
                assert 5 <= len(runs[name]["launches"]) <= most, (layout, name)

        # Two tiles for few and many rows, each with or without a split sum.
        assert max(runs["row counts"]["compilations"].values()) <= 4, layout

        for kernel, grid in runs["few neurons"]["grids"].items():
            is_solve = kernel in (
                "solve_kernel",
                "features_prepare_kernel",
                "features_finish_kernel",
            )
            if kernel in PRODUCTS or (layout != "table" and not is_solve):
                assert math.prod(grid) >= 132, (layout, kernel)
        for kernel, grid in runs["few rows"]["grids"].items():
            assert math.prod(grid) >= (32 if layout in ("channels", "tied") else 132), (
                layout,
                kernel,
            )
        for run in runs.values():
            most = LIMITS["sm_90"]
            for kernel, (first, *others) in run["grids"].items():
                assert first <= most.grid_x, (layout, kernel)
                assert max(others, default=1) <= most.grid_y, (layout, kernel)

        # x, y, the parameters and the curves, and a gradient for each.
        for name, (rows, width, points) in {
            "wide": (8192, 512, 6),
            "wider": (256, 1024, 6),
            "many points": (16384, 128, 64),
        }.items():
            operands = 2 * 4 * (2 * rows * width + width**2 * (4 * points + 7))
            assert 4 * rows * width < runs[name]["peak_bytes"] < operands + 256e6, (layout, name)
