"""The machine code of the built extension, at n = 6 in float32."""

import functools
import importlib.util

import pytest

from kstgp_fast.backends import cuda

from ...support import sass

POINTS, ROWS = 6, 8  # A thread takes 8 rows at once.
# As they are mangled.
FITTED, CAUCHY = (f"IfLi6ELNS0_4FormE{form}E" for form in "01")
SUMMED_FORWARD = f"summed_forward_kernel{FITTED}"
CAUCHY_FORWARD = [f"summed_forward_kernel{CAUCHY}Lb0E", f"channels_forward_kernel{CAUCHY}"]
CAUCHY_BACKWARD = [f"{kind}_backward_kernel{CAUCHY}Lb0E" for kind in ("summed", "channels")]
FORWARD = [SUMMED_FORWARD, f"channels_forward_kernel{FITTED}"]
BACKWARD = [
    f"{kind}_backward_kernel{FITTED}Lb{k}E" for kind in ("summed", "channels") for k in "01"
]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(cuda.failure is not None, reason=str(cuda.failure)),
    pytest.mark.skipif(
        not importlib.util.find_spec("triton"), reason="cuobjdump comes with Triton"
    ),
    pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90"]),
]


@functools.cache
def kernels(arch):
    if arch not in cuda.kernels.architectures.split():
        pytest.skip(f"TORCH_CUDA_ARCH_LIST left out {arch}")
    return sass.read(cuda.kernels.__file__, arch)


def kernel(arch, name):
    (found,) = [kernel for mangled, kernel in kernels(arch).items() if name in mangled]
    return found


def row_loop(arch, name):
    loops = kernel(arch, name).code.loops()
    return next(loop for loop in loops if loop.count("MUFU") > 2 * POINTS + 4)


def special_functions(arch, name):
    """The curves' own. An activation also has four branches, for the bases that need any."""
    code, of_bases = row_loop(arch, name), 4 * ROWS * name.startswith("channels")
    others = {"MUFU": 2 * of_bases, "MUFU.LG2": 0, "MUFU.EX2": of_bases, "MUFU.RCP": of_bases}
    return [code.count(opcode) - count for opcode, count in others.items()]


@pytest.mark.slow
def test_machine_code(arch):
    """One test for each architecture, because disassembling takes seconds in each worker."""
    values = POINTS * ROWS
    six_points = {name: found for name, found in kernels(arch).items() if "IfLi6E" in name}
    assert len(six_points) == 31
    features = [found for name, found in kernels(arch).items() if "feature" in name]
    assert (len(features), max(found.stack_bytes for found in features)) == (31, 0)
    assert [name for name, found in six_points.items() if found.spills or found.stack_bytes] == []
    for name in FORWARD:
        assert special_functions(arch, name) == [2 * values, values, values, 0], name
    for name in BACKWARD:
        assert special_functions(arch, name) == [3 * values, values, values, values], name
    for names, count in ((CAUCHY_FORWARD, values // 2), (CAUCHY_BACKWARD, values)):
        for name in names:
            assert special_functions(arch, name) == [count, 0, 0, count], name
    assert len(row_loop(arch, CAUCHY_FORWARD[0])) < 7 * values

    # A special function holds its unit for 8 cycles, and a scheduler issues once a cycle.
    inner = row_loop(arch, SUMMED_FORWARD)
    (software_path,) = inner.loops()[:-1]
    assert len(inner) - len(software_path) <= 8 * inner.count("MUFU")
    assert inner.count("LDG") == 0
    assert all(not found.code.count("ATOM", "ATOMG", "RED") for found in kernels(arch).values())
    # The driver reserves a kernel's stack for every thread the GPU can hold; 1 KB is its default.
    assert max(found.stack_bytes for found in kernels(arch).values()) <= 1024
    peak = kernel(arch, "special_function_kernel").code.loops()[-1]
    assert peak.count("MUFU.LG2") == peak.count("MUFU.EX2") > 0.4 * len(peak)
