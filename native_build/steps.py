"""Compiler commands, and running them."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCES = ROOT / "csrc"
# Never -ffast-math: it breaks the compensated sums and flushes denormals for the whole process.
COMMON = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"]


@dataclass
class Unit:
    """One object file. The command lacks only its input and output."""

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
    """Why a command does not compile a program, or None if it does."""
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
    """Whether an empty program compiles and links with these flags."""
    program = "#include <vector>\nint main() {}\n"
    return probe([*compiler(), "-Werror", *flags], "probe.cpp", program) is None


def binding_flags() -> list[str]:
    """For a file that includes pybind11. Where that is not installed, torch has a copy."""
    spec = importlib.util.find_spec("pybind11") or importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise RuntimeError("building the kernels needs pybind11: pip install pybind11")
    headers = Path(spec.origin).with_name("include")
    return ["-isystem", str(headers), "-isystem", sysconfig.get_path("include"), "-O1"]


def build(module: Module, name: str) -> Path:
    """Returns the shared library. With ninja, only what changed is compiled again."""
    # pip's editable builds use a fresh temporary folder; this one keeps them incremental.
    folder = ROOT / "build" / f"{name}-{sysconfig.get_config_var('SOABI')}"
    folder.mkdir(parents=True, exist_ok=True)
    objects = {f"{unit.name}.o": unit for unit in module.units}
    commands = {
        file: [*unit.command, "-MMD", "-MF", f"{file}.d", "-c", str(unit.source), "-o", file]
        for file, unit in objects.items()
    }
    library = f"{name}.so"
    link = [*compiler(), *objects, "-shared", "-pthread", *module.link_flags]
    link += ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    link += [*environment_words("LDFLAGS"), "-o", library]
    jobs = int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)
    if ninja := _ninja():
        (folder / "build.ninja").write_text(_ninja_file(commands, library, link))
        subprocess.run([ninja, "-C", str(folder), "-j", str(jobs)], check=True)
    else:
        with ThreadPoolExecutor(jobs) as pool:
            list(pool.map(lambda c: subprocess.run(c, cwd=folder, check=True), commands.values()))
        subprocess.run(link, cwd=folder, check=True)
    return folder / library


def _ninja() -> str | None:
    packaged = importlib.util.find_spec("ninja") and importlib.import_module("ninja").BIN_DIR
    return (packaged and shutil.which("ninja", path=packaged)) or shutil.which("ninja")


def _ninja_file(commands: dict[str, list[str]], library: str, link: list[str]) -> str:
    def line(command: list[str]) -> str:
        return f"  line = {shlex.join(command).replace('$', '$$')}"

    # The compilers' dependency files name each object's source as well as its headers.
    lines = ["rule compile", "  command = $line", "  description = compiling $out"]
    lines += ["  depfile = $out.d", "  deps = gcc"]
    lines += ["rule link", "  command = $line", "  description = linking $out"]
    for file, command in commands.items():
        lines += [f"build {file}: compile", line(command)]
    lines += [f"build {library}: link {' '.join(commands)}", line(link)]
    return "\n".join(lines) + "\n"
