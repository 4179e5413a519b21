"""Describes kstgp_fast._native, which holds the CPU kernels once for each instruction set."""

import os
import platform
import sys
import warnings

from .steps import (
    SOURCES,
    Module,
    binding_flags,
    compiler,
    compiler_accepts,
    cxx_unit,
    library_flags,
    probe,
)

KERNEL = ["-ffp-contract=fast", "-fno-math-errno", "-Wno-psabi"]
GCC_SCHEDULING = ["-fschedule-insns", "-fsched-pressure"]
_THREADED_PROGRAM = """
#ifndef _OPENMP
#error no OpenMP
#endif
void count(int* threads) {
#pragma omp parallel
#pragma omp atomic
  ++*threads;
}
"""


def instruction_sets() -> dict[str, list[str]]:
    sets: dict[str, list[str]] = {"baseline": []}
    if platform.machine().lower() in ("x86_64", "amd64"):
        sets["avx2"] = ["-mavx2", "-mfma"]
        if os.environ.get("KSTGP_FAST_AVX512") != "0":
            sets["avx512"] = ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma"]
    if os.environ.get("KSTGP_FAST_GENERIC512") == "1":
        sets["generic512"] = ["-DKSTGP_VECTOR_BYTES=64", "-O1", "-fno-schedule-insns"]
    return sets


def openmp_flags() -> tuple[list[str], list[str]]:
    """Returns the flags that compile and that link threaded code, or none where that fails."""
    if os.environ.get("KSTGP_FAST_OPENMP") == "0":
        return [], []
    compiling, linking = ["-fopenmp"], ["-fopenmp"]
    if sys.platform == "darwin":
        # Apple's Clang takes the flag only this way. No runtime is linked, since a second one
        # beside torch's aborts the process; the library finds torch's when it is loaded.
        compiling, linking = ["-Xpreprocessor", "-fopenmp"], []
    command = [*compiler(), "-fPIC", *compiling, *library_flags()]
    if probe(command, "probe.cpp", _THREADED_PROGRAM) is None:
        return compiling, linking
    warnings.warn(
        f"{compiler()[0]} has no working OpenMP, so the CPU kernels will use one thread",
        stacklevel=2,
    )
    return [], []


def module() -> Module:
    sets, (openmp, link_flags) = instruction_sets(), openmp_flags()
    tuning = KERNEL + (GCC_SCHEDULING if compiler_accepts(GCC_SCHEDULING) else [])
    built = [f"-DKSTGP_HAS_{name.upper()}" for name in sets]
    units = [
        cxx_unit(prefix + name, SOURCES / source, [f"-DKSTGP_TARGET={name}", *tuning, *flags])
        for prefix, source in (("", "cpu/kernels.cpp"), ("tied_", "cpu/tied/kernels.cpp"))
        for name, flags in sets.items()
    ]
    units.append(cxx_unit("driver", SOURCES / "cpu/driver.cpp", [*openmp, *built]))
    units.append(cxx_unit("layer", SOURCES / "cpu/layer.cpp", openmp))
    units.append(cxx_unit("tied_driver", SOURCES / "cpu/tied/driver.cpp", openmp))
    units.append(cxx_unit("bindings", SOURCES / "bindings.cpp", binding_flags()))
    return Module(units, link_flags)
