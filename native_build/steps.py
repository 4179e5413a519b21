"""Writes compiler commands, and runs those whose results are out of date."""

import importlib.util
import os
import re
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from setuptools.modified import newer_group

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ROOT / "csrc"
# Never -ffast-math: it breaks the compensated sums and flushes denormals for the whole process.
COMMON = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"]


@dataclass
class Unit:
    """A unit makes one object file. Its command lacks only its input and output."""

    name: str
    source: Path
    command: list[str]


@dataclass
class Module:
    units: list[Unit]
    link_flags: list[str]


def environment_words(name: str, default: str = "") -> list[str]:
    return shlex.split(os.environ.get(name) or default)


def compiler() -> list[str]:
    return environment_words("CXX", "c++")


def cxx_unit(name: str, source: Path, flags: list[str]) -> Unit:
    return Unit(name, source, [*compiler(), *COMMON, *flags, *environment_words("CXXFLAGS")])


def probe(command: list[str], file_name: str, program: str) -> str | None:
    """Returns why a command does not compile a program, or None if it does."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, file_name)
        source.write_text(program)
        try:
            arguments = [*command, str(source), "-o", str(Path(folder, "probe"))]
            done = subprocess.run(arguments, capture_output=True, text=True, check=False)
        except OSError as error:
            return str(error)
    return (done.stderr.strip() or "it failed without a message") if done.returncode else None


def compiler_accepts(flags: list[str]) -> bool:
    """Tells whether an empty program compiles and links with these flags."""
    program = "#include <vector>\nint main() {}\n"
    return probe([*compiler(), "-Werror", *flags], "probe.cpp", program) is None


def why_not_buildable() -> str | None:
    """Returns why no extension can be built here, and what would help, or None if one can."""
    if sys.platform == "win32":
        return "the kernels need GCC or Clang on Linux or macOS; on Windows, install under WSL"
    if not compiler_accepts([]):
        return f"no working C++17 compiler ({compiler()[0]})"
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        return "Python.h is missing; install Python's headers, such as the package python3-dev"
    return None


def library_flags() -> list[str]:
    """On macOS a library must be told to find Python's and OpenMP's symbols when it is loaded."""
    return ["-shared", *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else [])]


def binding_flags() -> list[str]:
    """Returns the flags that find pybind11. Where that is not installed, torch has a copy."""
    spec = importlib.util.find_spec("pybind11") or importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise RuntimeError("building the kernels needs pybind11: pip install pybind11")
    headers = Path(spec.origin).with_name("include")
    return ["-isystem", str(headers), "-isystem", sysconfig.get_path("include"), "-O1"]


def build(module: Module, name: str) -> Path:
    """Builds a shared library and returns its path. Only what changed is compiled again."""
    # pip's editable builds use a fresh temporary folder, so this one keeps them incremental.
    folder = ROOT / "build" / f"{name}-{sysconfig.get_config_var('SOABI')}"
    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)) as pool:
        objects = list(pool.map(lambda unit: _compile(unit, folder), module.units))
    link = [*compiler(), *objects, *library_flags(), "-pthread", *module.link_flags]
    return _update(folder / f"{name}.so", [*link, *environment_words("LDFLAGS")], objects)


def _compile(unit: Unit, folder: Path) -> str:
    rule = folder / f"{unit.name}.d"  # The compiler lists the source and its headers here.
    listed = rule.read_text().partition(": ")[2].replace("\\\n", " ") if rule.exists() else ""
    inputs = [word.replace("\\ ", " ") for word in re.findall(r"(?:\\ |\S)+", listed)]
    command = [*unit.command, "-MMD", "-MF", str(rule), "-c", str(unit.source)]
    return str(_update(folder / f"{unit.name}.o", command, inputs))


def _update(target: Path, command: list[str], inputs: list[str]) -> Path:
    """Runs a command, unless it has already made the target from the same inputs."""
    line, record = shlex.join(command), target.with_suffix(".command")
    known = inputs and target.exists() and record.exists() and record.read_text() == line
    if not known or newer_group(inputs, record, missing="newer"):
        print(f"building {target.name}", flush=True)
        record.unlink(missing_ok=True)
        # The record is dated before the command, so an edit during the build counts as newer.
        started = target.with_suffix(".started")
        started.write_text(line)
        subprocess.run([*command, "-o", str(target)], cwd=target.parent, check=True)
        started.replace(record)
    return target
