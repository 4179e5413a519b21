"""The CPU backend over its NEON build, which runs in another process under qemu-user."""

import collections
import contextlib
import ctypes
import functools
import math
import mmap
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

from kstgp_fast import backends
from kstgp_fast._core.curves import field_count
from kstgp_fast.backends import compiled, cpu, cpu_tied
from kstgp_fast.backends.base import Backend
from kstgp_fast.backends.extension import native
from native_build import cpu as cpu_rules
from native_build import steps

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
Region = collections.namedtuple("Region", "address size")
Report = collections.namedtuple(
    "Report", "tabled_pairs tabled_inputs grid_nodes outliers sharp_neurons exact_cost table_cost"
)


def element_bytes(dtype):
    return 4 if dtype == native.Dtype.float32 else 8


class RemoteKernels:
    """Stands in for the extension. A call's arguments are a flat list of numbers and Regions."""

    def __init__(self):
        self.folder = tempfile.TemporaryDirectory()
        program, arena = Path(self.folder.name, "runner"), Path(self.folder.name, "arena")
        sources = [
            *steps.SOURCES.glob("cpu/tied/*.cpp"),
            steps.SOURCES / "cpu/kernels.cpp",
            steps.SOURCES / "cpu/driver.cpp",
        ]
        flags = [
            *steps.COMMON,
            *cpu_rules.KERNEL,
            *cpu_rules.GCC_SCHEDULING,
            "-DKSTGP_TARGET=baseline",
        ]
        runner = Path(__file__).with_name("runner.cpp")
        subprocess.run([COMPILER, *flags, "-static", *sources, runner, "-o", program], check=True)
        with arena.open("w+b") as file:
            file.truncate(1 << 28)
            self.arena = mmap.mmap(file.fileno(), 0)
        self.process = subprocess.Popen(
            [EMULATOR, program, arena], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def __getattr__(self, name):
        if name.removeprefix("cpu_") in ("solve_backward", "evaluate", "evaluate_backward"):
            return functools.partial(self.call, name.removeprefix("cpu_"))
        return getattr(native, name)

    def cpu_solve(self, *arguments):
        return bool(self.call("solve", *arguments)[0])

    def cpu_report_table(self, fields, target):
        return Report(*self.call("report_table", fields, target, 1))

    def SolveArgs(
        self, dtype, outputs, inputs, points, linear, gain, parameters, bias, curves, grads
    ):
        size, fields = (
            element_bytes(dtype),
            [int(dtype), outputs, inputs, points, int(linear), gain],
        )
        for address, *strides in parameters:
            last = sum((n - 1) * s for n, s in zip((outputs, inputs, points), strides, strict=True))
            fields += [Region(address, (last + 1) * size if outputs * inputs else 0), *strides]
        fields.append(Region(bias, outputs * size))
        fields.append(Region(curves, outputs * inputs * field_count(points) * size))
        neurons = inputs * (outputs if parameters[1][0] else 1)  # A basis has summed gradients.
        arrays = zip(grads, (points, points, 1, 1, 1), strict=True)
        return fields + [Region(address, neurons * n * size) for address, n in arrays]

    def EvaluateArgs(self, dtype, layout, method, rows, inputs, outputs, inner, points, *rest):
        x = rows * (outputs if layout == native.Layout.channels else inputs)
        y = rows * outputs * (inputs if layout == native.Layout.features else 1)
        curves = inputs * field_count(points) * outputs
        arrays = zip(rest[:5], (x, curves, y, x, curves), strict=True)
        regions = [Region(address, count * element_bytes(dtype)) for address, count in arrays]
        sizes, factors = (rows, inputs, outputs, inner, points), Region(rest[8], regions[0].size)
        return [
            int(dtype),
            int(layout),
            int(method),
            *sizes,
            *regions,
            *map(int, rest[5:8]),
            factors,
            int(rest[9]),
        ]

    def TiedShape(self, dtype, cauchy, features, images, outputs, points, channels, *rest):
        """The shape's fields, and the bytes of each of TiedTensors and of y."""
        (*axes, order), cardinal = rest, features.name != "terms"
        pixels, taps = (axes[0][k] * axes[1][k] for k in range(2))
        positions = math.prod((n - (size - 1) * gap - 1) // step + 1 for n, size, step, gap in axes)
        counts = (
            images * channels * pixels,
            channels * taps * field_count(points) * points,
            outputs * channels * taps * (points if cardinal else points + 2),
            outputs,
            images * channels * pixels,
            images * outputs * positions,
        )
        fields = [int(dtype), int(cauchy), int(features), images, outputs, points, channels]
        return [*fields, *axes[0], *axes[1], order], [
            count * element_bytes(dtype) for count in counts
        ]

    def cpu_tied(self, shape, tensors, source, y, *team):
        fields, sizes = shape
        assert not source[0]
        self.call("tied", [*fields, *map(Region, (*tensors, y), sizes)], *team)
        return True

    def cpu_tied_backward(self, shape, tensors, source, grad_y, grads, kernel_grads, *team):
        fields, sizes = shape
        assert not source[0]
        regions = [*map(Region, (*tensors, grad_y), sizes), *map(Region, grads, sizes)]
        self.call("tied_backward", [*fields, *regions, int(kernel_grads)], *team)

    def call(self, name, fields, _, threads):
        base = ctypes.addressof(ctypes.c_char.from_buffer(self.arena))
        words, copies, used = [name, threads], [], 64
        for field in fields:
            if isinstance(field, Region) and field.address:
                assert used + field.size <= len(self.arena)
                ctypes.memmove(base + used, *field)
                copies.append((field.address, base + used, field.size))
                words.append(used)
                used += field.size // 64 * 64 + 64
            else:
                words.append(0 if isinstance(field, Region) else field)
        print(*words, file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        assert answer, "the NEON build crashed"
        for copy in copies:
            ctypes.memmove(*copy)
        return [float(word) for word in answer.split()]


remote_kernels = functools.cache(RemoteKernels)


@contextlib.contextmanager
def activate():
    backend = cpu.CpuBackend("baseline")
    with (
        mock.patch.object(cpu, "native", remote_kernels()),
        mock.patch.object(compiled, "native", remote_kernels()),
        mock.patch.object(cpu_tied, "native", remote_kernels()),
        # The cached calls hold the extension's own shapes.
        mock.patch.object(cpu_tied, "tied_call", cpu_tied.tied_call.__wrapped__),
        mock.patch.object(cpu, "load", return_value=backend),
        # The runner knows the separate steps alone.
        mock.patch.object(cpu.CpuBackend, "whole_pass", Backend.whole_pass),
        mock.patch.object(cpu.CpuBackend, "fuses_samples", Backend.fuses_samples),
        mock.patch.multiple(
            cpu.CpuBackend,
            members=Backend.members,
            members_backward=Backend.members_backward,
            fuses_jets=False,
        ),
        backends.use_backend("cpu"),
    ):
        yield
