"""Describes kstgp_fast._native, which holds the CPU kernels once for each instruction set."""

import os
import platform

from .steps import SOURCES, Module, binding_flags, compiler_accepts, cxx_unit

KERNEL = ["-ffp-contract=fast", "-fno-math-errno", "-Wno-psabi"]
GCC_SCHEDULING = ["-fschedule-insns", "-fsched-pressure"]


def instruction_sets() -> dict[str, list[str]]:
    sets: dict[str, list[str]] = {"baseline": []}
    if platform.machine().lower() in ("x86_64", "amd64"):
        sets["avx2"] = ["-mavx2", "-mfma"]
        if os.environ.get("KSTGP_FAST_AVX512") != "0":
            sets["avx512"] = ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma"]
    if os.environ.get("KSTGP_FAST_GENERIC512") == "1":
        sets["generic512"] = ["-DKSTGP_VECTOR_BYTES=64", "-O1", "-fno-schedule-insns"]
    return sets


def module() -> Module:
    sets = instruction_sets()
    threaded = os.environ.get("KSTGP_FAST_OPENMP") != "0" and compiler_accepts(["-fopenmp"])
    openmp = ["-fopenmp"] if threaded else []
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
    return Module(units, openmp)
