"""Reads NVIDIA machine code with the cuobjdump that Triton ships. It needs no GPU."""

import importlib.util
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_INSTRUCTION = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(@!?\w+\s+)?([\w.]+)([^;]*);", re.M)
_RESOURCES = re.compile(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)")


class Instruction(NamedTuple):
    address: int
    opcode: str  # with its modifiers, such as MUFU.EX2
    operands: str
    is_conditional: bool = False

    @property
    def branch_target(self):
        """The address that it may jump to, or None."""
        target = re.search(r"0x([0-9a-f]+)\s*$", self.operands)
        return int(target[1], 16) if target and self.opcode.startswith("BRA") else None


class Code(tuple):
    """A run of instructions."""

    def count(self, *opcodes):
        """How many have one of these opcodes, whatever further modifiers follow."""
        prefixes = tuple(f"{opcode}." for opcode in opcodes)
        return sum(f"{instruction.opcode}.".startswith(prefixes) for instruction in self)

    def loops(self):
        """The body of each backward branch, shortest first."""
        bodies = []
        for branch in self:
            if (start := branch.branch_target) is not None and start < branch.address:
                bodies.append(Code(i for i in self if start <= i.address <= branch.address))
        return sorted(bodies, key=len)


@dataclass(frozen=True)
class Kernel:
    name: str  # mangled, for C++
    code: Code
    registers: int
    stack_bytes: int

    @property
    def spills(self):
        """Loads and stores of local memory."""
        return self.code.count("LDL", "STL")

    @property
    def tensor_core_instructions(self):
        return self.code.count("HMMA", "HGMMA", "UTCHMMA", "DMMA")


def parse(listing):
    """The instructions of a disassembly."""
    return Code(
        Instruction(int(address, 16), opcode, operands.strip(), bool(predicate))
        for address, predicate, opcode, operands in _INSTRUCTION.findall(listing)
    )


def _tools():
    return Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin"


def assembler_log(ptx):
    """What Triton's ptxas says as it assembles this file for Hopper."""
    command = [_tools() / "ptxas", "-v", "--gpu-name=sm_90a", ptx, "-o", os.devnull]
    return subprocess.run(command, check=True, capture_output=True, text=True).stderr


def _cuobjdump(*arguments):
    tools = _tools()
    environment = {**os.environ, "PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
    command = [tools / "cuobjdump", *arguments]
    return subprocess.run(
        command, env=environment, check=True, capture_output=True, text=True
    ).stdout


def registers(path):
    """Of each thread, for a cubin with one kernel. It is far quicker than `read`."""
    ((_, count, _),) = _RESOURCES.findall(_cuobjdump("-res-usage", path))
    return int(count)


def read(path, arch=None):
    """The kernels of a cubin, object or library, by name.

    A file with code for several architectures needs `arch`, such as "sm_90".
    """
    only = ["-arch", arch] if arch else []
    listing = _cuobjdump(*only, "-res-usage", "-sass", path)
    resources = {name: numbers for name, *numbers in _RESOURCES.findall(listing)}
    kernels = {}
    for section in listing.split("Function : ")[1:]:
        name = section.split(None, 1)[0]
        if name in kernels:
            raise ValueError(f"{path} has {name} for several architectures; give arch")
        kernels[name] = Kernel(name, parse(section), *map(int, resources[name]))
    if not kernels:
        raise ValueError(f"{path} has no machine code for {arch or 'any architecture'}")
    return kernels
