"""Describes kstgp_fast._cuda, which holds the CUDA kernels and a private copy of the runtime."""

import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

from .steps import SOURCES, Module, Unit, binding_flags, compiler, cxx_unit, probe

DEFAULT_ARCHITECTURES = "7.5;8.0+PTX;9.0"
# The kernels' barriers assume Volta's threads, which are scheduled one by one.
OLDEST = 70
FIRST_WITH_BFLOAT16 = 80
# The names that TORCH_CUDA_ARCH_LIST may hold in place of numbers.
FAMILIES = {
    "Kepler+Tesla": "3.7",
    "Kepler": "3.5+PTX",
    "Maxwell+Tegra": "5.3",
    "Maxwell": "5.0;5.2+PTX",
    "Pascal": "6.0;6.1+PTX",
    "Volta+Tegra": "7.2",
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere+Tegra": "8.7",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell+Tegra": "11.0",
    "Blackwell": "10.0;12.0+PTX",
}


def find_nvcc() -> str | None:
    if chosen := os.environ.get("CUDACXX"):
        return chosen
    home = os.environ.get("CUDA_HOME")
    places = [str(Path(home, "bin"))] if home else []
    places += [os.environ.get("PATH", ""), "/usr/local/cuda/bin"]
    return shutil.which("nvcc", path=os.pathsep.join(places))


def architectures() -> list[str]:
    """Translates TORCH_CUDA_ARCH_LIST for nvcc, where sm_* is machine code and compute_* PTX."""
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip(" ;") or DEFAULT_ARCHITECTURES
    for family, members in FAMILIES.items():
        listed = listed.replace(family, members)
    codes = []
    for entry in listed.replace(";", " ").split():
        match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
        if match is None:
            raise ValueError(
                "TORCH_CUDA_ARCH_LIST must hold entries such as 8.0, 9.0+PTX or Hopper; "
                f"got {entry!r}"
            )
        number = match[1] + match[2]
        codes += [f"sm_{number}", f"compute_{number}"] if match[3] else [f"sm_{number}"]
    return list(dict.fromkeys(codes))


@functools.cache
def _why_unserved(nvcc: str, number: str) -> str | None:
    if int(number.rstrip("af")) < OLDEST:
        return f"the kernels need sm_{OLDEST} or later"
    failure = probe([nvcc, "--dryrun", "-c", f"-arch=sm_{number}"], "probe.cu", "")
    return failure and f"{nvcc} refuses it ({failure.splitlines()[-1]})"


def served_architectures(nvcc: str) -> list[str]:
    """Leaves out, with a warning, those that nvcc or the kernels cannot serve.

    The list is often set for torch's own build, so one entry should not cost all the kernels.
    """
    served = []
    for code in architectures():
        if cause := _why_unserved(nvcc, code.partition("_")[2]):
            warnings.warn(f"building the CUDA kernels without {code}: {cause}", stacklevel=1)
        else:
            served.append(code)
    return served


def nvcc_command(nvcc: str, codes: list[str]) -> list[str]:
    # Of what architectures add, the kernels use only the conversion to bfloat16. So on each side of
    # that, the oldest one's PTX gives the machine code of all, which saves a third of the build.
    # Suffixed ones, such as sm_90a, need their own.
    numbers = {code: code.partition("_")[2] for code in codes}
    plain = sorted(int(number) for number in numbers.values() if number.isdigit())
    oldest = {number < FIRST_WITH_BFLOAT16: number for number in reversed(plain)}
    by_source: dict[str, list[str]] = {}
    for code, number in numbers.items():
        portable = code.startswith("sm_") and number.isdigit()
        source = oldest[int(number) < FIRST_WITH_BFLOAT16] if portable else number
        by_source.setdefault(f"compute_{source}", []).append(code)
    command = [nvcc, "-std=c++17", "-O3", "--expt-relaxed-constexpr"]
    command += [f"-gencode=arch={arch},code=[{','.join(to)}]" for arch, to in by_source.items()]
    command += ["-Xcompiler=-fPIC,-fvisibility=hidden,-Wall,-Wextra"]
    if os.environ.get("CXX") and len(compiler()) == 1:  # nvcc takes no launcher such as ccache.
        command += ["-ccbin", compiler()[0]]
    return command


def why_not_buildable() -> str | None:
    if sys.platform != "linux":
        return "they build on Linux only"
    nvcc = find_nvcc()
    if nvcc is None:
        return "nvcc was not found"
    # An nvcc that is too old for the host compiler fails here.
    program = "__global__ void nothing() {}\n"
    if failure := probe([*nvcc_command(nvcc, []), "-c"], "probe.cu", program):
        return f"{nvcc} does not work: {failure}"
    if not served_architectures(nvcc):
        return f"none of the architectures {', '.join(architectures())} can be served"
    return None


def kernel_sources() -> list[Path]:
    return sorted((SOURCES / "cuda").glob("*.cu"))


def bindings(module_name: str, described: str) -> Unit:
    defines = [f"-DKSTGP_MODULE={module_name}", f'-DKSTGP_ARCHITECTURES="{described}"']
    return cxx_unit("bindings", SOURCES / "cuda/bindings.cpp", [*binding_flags(), *defines])


def module() -> Module:
    nvcc = find_nvcc() or "nvcc"
    codes = served_architectures(nvcc)
    units = [Unit(source.stem, source, nvcc_command(nvcc, codes)) for source in kernel_sources()]
    units.append(bindings("_cuda", " ".join(codes)))
    # torch has a CUDA runtime of its own, perhaps another version: ours exports nothing.
    runtime = ["-lcudart_static", "-ldl", "-lrt", "-Wl,--exclude-libs,ALL"]
    return Module(units, [*_library_folders(nvcc), *runtime])


def _library_folders(nvcc: str) -> list[str]:
    """nvcc may be a wrapper script, so its own path says nothing about the toolkit's."""
    command = [*nvcc_command(nvcc, []), "--dryrun", "probe.cu"]
    plan = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    settings = re.findall(r"^#\$ LIBRARIES=(.*)$", plan, re.MULTILINE)
    return [word for line in settings for word in shlex.split(line) if word.startswith("-L")]
