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
    environment_words,
)

KERNEL = ["-ffp-contract=fast", "-fno-math-errno", "-Wno-psabi"]
GCC_SCHEDULING = ["-fschedule-insns", "-fsched-pressure"]
INSTRUCTION_SETS = {
    "baseline": [],
    "avx2": ["-mavx2", "-mfma"],
    "avx512": ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma"],
    # A slow build of the 512-bit lane layout, which any CPU can test.
    "generic512": ["-DKSTGP_VECTOR_BYTES=64", "-O1", "-fno-schedule-insns"],
}


def instruction_sets() -> dict[str, list[str]]:
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    names = environment_words("KSTGP_FAST_BUILD_SETS", "baseline" + " avx2 avx512" * is_x86)
    if not names or not set(names) <= INSTRUCTION_SETS.keys():
        raise ValueError(f"KSTGP_FAST_BUILD_SETS takes some of {[*INSTRUCTION_SETS]}; got {names}")
    return {name: INSTRUCTION_SETS[name] for name in names}


def openmp_flags() -> tuple[list[str], list[str]]:
    """Returns the flags that compile and that link threaded code, or none where that fails."""
    if os.environ.get("KSTGP_FAST_OPENMP") == "0":
        return [], []
    # On Linux, torch has already loaded a library of this name. On macOS a second runtime would
    # abort the process, so none is linked, and the extension finds torch's when it is loaded.
    linking = [] if sys.platform == "darwin" else ["-l:libgomp.so.1"]
    if compiler_accepts(linking):
        return ["-DKSTGP_HAS_OPENMP"], linking
    warnings.warn(
        f"{compiler()[0]} finds no libgomp, so the CPU kernels will use one thread", stacklevel=2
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
