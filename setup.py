"""Builds kstgp_fast._native with ninja. It needs neither torch nor its headers.

KSTGP_FAST_GENERIC512=1 adds a slow build of the 512-bit lane layout that any CPU can test.
CXX, CXXFLAGS, LDFLAGS and MAX_JOBS are obeyed.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

import ninja
import pybind11
from ninja.ninja_syntax import Writer, escape
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path(__file__).resolve().parent / "csrc"
# Never -ffast-math: it breaks the compensated sums and flushes denormals for the whole process.
COMMON = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"]
KERNEL = ["-ffp-contract=fast", "-fno-math-errno", "-Wno-psabi"]
GCC_SCHEDULING = ["-fschedule-insns", "-fsched-pressure"]


@dataclass
class Unit:
    name: str
    source: str
    flags: list[str]


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX", "c++"))


def compiler_accepts(flags: list[str]) -> bool:
    """Whether an empty program compiles and links with these flags."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.cpp")
        source.write_text("#include <vector>\nint main() {}\n")
        command = [*compiler(), "-Werror", *flags, str(source), "-o", str(Path(folder, "probe"))]
        try:
            return subprocess.run(command, capture_output=True, check=False).returncode == 0
        except OSError:
            return False


def instruction_sets() -> dict[str, list[str]]:
    sets: dict[str, list[str]] = {"baseline": []}
    if platform.machine().lower() in ("x86_64", "amd64"):
        sets["avx2"] = ["-mavx2", "-mfma"]
        sets["avx512"] = ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma"]
    if os.environ.get("KSTGP_FAST_GENERIC512") == "1":
        sets["generic512"] = ["-DKSTGP_VECTOR_BYTES=64", "-O1", "-fno-schedule-insns"]
    return sets


def units(openmp: list[str]) -> list[Unit]:
    sets = instruction_sets()
    tuning = KERNEL + (GCC_SCHEDULING if compiler_accepts(GCC_SCHEDULING) else [])
    python = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
    return [
        *(
            Unit(name, "cpu/kernels.cpp", [f"-DKSTGP_TARGET={name}", *tuning, *flags])
            for name, flags in sets.items()
        ),
        Unit("driver", "cpu/driver.cpp", [*openmp, *(f"-DKSTGP_HAS_{n.upper()}" for n in sets)]),
        Unit("bindings", "bindings.cpp", [*python, "-O1"]),
    ]


def write_build_file(path: Path) -> None:
    openmp = ["-fopenmp"] if compiler_accepts(["-fopenmp"]) else []
    link = ["-shared", "-pthread", *openmp, *shlex.split(os.environ.get("LDFLAGS", ""))]
    if sys.platform == "darwin":
        link += ["-undefined", "dynamic_lookup"]
    user_flags = shlex.split(os.environ.get("CXXFLAGS", ""))
    cxx = escape(shlex.join(compiler()))
    with path.open("w") as file:
        writer = Writer(file)
        compile_command = f"{cxx} $flags -MMD -MF $out.d -c $in -o $out"
        writer.rule("compile", compile_command, "compiling $out", depfile="$out.d", deps="gcc")
        writer.rule("link", f"{cxx} $in {escape(shlex.join(link))} -o $out", "linking $out")
        objects = []
        for unit in units(openmp):
            flags = {"flags": escape(shlex.join(COMMON + unit.flags + user_flags))}
            objects.append(f"{unit.name}.o")
            writer.build(objects[-1], "compile", str(SOURCES / unit.source), variables=flags)
        writer.build("native.so", "link", objects)


class NinjaBuild(build_ext):
    def run(self) -> None:
        # A missing compiler leaves the reference backend; an error in a working one is fatal.
        if not compiler_accepts([]):
            self.warn(f"no working C++ compiler ({compiler()[0]}): building without the kernels")
            self.extensions = []
        super().run()

    def build_extension(self, ext: Extension) -> None:
        # pip's editable builds use a fresh temporary folder; this one keeps them incremental.
        folder = SOURCES.parent / "build" / f"native-{sysconfig.get_config_var('SOABI')}"
        folder.mkdir(parents=True, exist_ok=True)
        write_build_file(folder / "build.ninja")
        program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
        jobs = os.environ.get("MAX_JOBS", str(os.cpu_count() or 1))
        subprocess.run([program, "-C", str(folder), "-j", jobs], check=True)
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "native.so", target)


setup(ext_modules=[Extension("kstgp_fast._native", [])], cmdclass={"build_ext": NinjaBuild})
