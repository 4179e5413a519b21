"""Runs the real launchers against a GPU that is not there, so Triton compiles what they ask for.

It needs a process without the interpreter, prints JSON, and fails if a launch would exceed its
GPU's limits:

    python -m tests.support.triton.ahead_of_time compile FOLDER [TARGET...]
    python -m tests.support.triton.ahead_of_time compile-all FOLDER [TARGET...]
    python -m tests.support.triton.ahead_of_time compile-products FOLDER [TARGET...]
    python -m tests.support.triton.ahead_of_time dry-run
"""

import contextlib
import itertools
import json
import random
import re
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget

from kstgp_fast._core.bases import BASES
from kstgp_fast._core.curves import Patches, Spec, WantedGradients
from kstgp_fast._core.kernels import KERNELS
from kstgp_fast._core.neurons import Neurons
from kstgp_fast.backends.gpu import backend as gpu_backend
from kstgp_fast.backends.triton import launch, load

from .. import sass
from .launch_limits import FEATURES, ON_TENSOR_CORES, ONLY_PRODUCTS_ON, Resources, excesses

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "sm_120": GPUTarget("cuda", 120, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
LAYOUTS = ("exact", "table", "tied", "channels")


class Case(NamedTuple):
    """A forward and a backward. For channels, the shape is (outer, channels, inner)."""

    layout: str
    shape: tuple[int, int, int] = (8192, 512, 512)
    points: int = 6
    dtype: str = "float32"
    kernel_grads: bool = False
    tf32: bool = False
    kernel: str = "fitted"
    autocast: str = "off"
    order: int = 0
    base: str = "none"

    def run(self):
        _, inputs, outputs = self.shape
        storage = getattr(torch, self.dtype)
        dtype = torch.promote_types(storage, torch.float32)
        x = torch.empty(self.shape[: 3 if self.layout == "channels" else 2], dtype=storage)
        batch = (inputs, 1) if self.layout == "channels" else (outputs, inputs)
        patches = Patches(1, 1, 2, 2, 1, 1, 1) if self.layout == "convolution" else None
        if patches:
            self, x = self._replace(layout="tied"), x.new_empty(*x.shape, 9, 7)
        own = (1, inputs) if self.layout == "tied" else batch
        shapes = (*own, self.points), (*batch, self.points), own, own, own
        neurons = Neurons(*(torch.empty(shape, dtype=dtype) for shape in shapes))
        bias = None if self.layout == "channels" else torch.empty(outputs, dtype=dtype)
        summed = self.layout in ("exact", "table")
        spec = Spec(
            "summed", "linear", self.layout, 0.5, patches, KERNELS[self.kernel], full_shapes=True
        )
        spec = spec._replace(autocast=self.autocast, order=self.order, base=self.base)
        spec = spec if summed else spec._replace(layout=self.layout, method="exact")
        torch.backends.cuda.matmul.fp32_precision = "tf32" if self.tf32 else "ieee"
        if self.order and self.layout == "tied":
            basis, asked = load().solve(neurons, spec), WantedGradients(True, True, False, True)
            y = load().tied_derivative(x, basis, neurons.control_y, spec, x)
            load().tied_derivative_backward(y, x, basis, neurons.control_y, spec, asked, x)
            return
        if self.order:
            curves, factors = load().solve(neurons, spec), x if summed else None
            y = load().evaluate(x, curves, spec, factors)
            asked = WantedGradients(True, True, False, False)
            load().evaluate_backward(y, x, curves, spec, asked, factors)
            return
        wanted = [True] * 3 + [self.kernel_grads] * 3 + [bias is not None]
        if self.kernel == "cauchy":
            neurons, wanted[4] = neurons._replace(alpha=None), False
        y, kept = load().forward(x, neurons, bias, spec)
        load().backward(torch.empty_like(y), x, neurons, kept, spec, wanted)


# Every kernel, as a wide layer with the default options runs it.
DEFAULT = [Case("tied", kernel="cauchy", autocast=name) for name in ("bfloat16", "off")]
FITTED = [*map(Case, LAYOUTS[:2]), Case("channels", (25216, 3072, 1))]
CAUCHY = [
    Case("table", kernel="cauchy"),
    Case("exact", (64, 512, 512), dtype="bfloat16", kernel="cauchy"),
    Case("channels", (25216, 3072, 1), dtype="bfloat16", kernel="cauchy"),
]
USUAL = DEFAULT + FITTED + CAUCHY
# The other branches of the kernels' source.
UNUSUAL = [
    Case("exact", (3, 197, 5), 13, "bfloat16", kernel_grads=True),
    Case("tied", (100, 5, 3), 5, "float64", kernel_grads=True),
    Case("convolution", (4, 3, 5), 2, "bfloat16", kernel="cauchy"),
    Case("channels", (300, 3, 1), 2, "bfloat16", kernel="cauchy", base="gelu"),
]
# Each of these has crashed Triton's compiler, in the one kernel that is named.
FRAGILE = {"summed_forward_kernel": Case("exact", (300, 2, 1))}
# Each precision gives the products another loop, and so does a tile for few rows or outputs.
PRECISIONS = [
    wide._replace(**change)
    for wide in (Case("table"), Case("table", kernel="cauchy"))
    for change in (
        {},
        {"tf32": True},
        {"dtype": "bfloat16", "autocast": "bfloat16"},
        {"shape": (300, 197, 40), "tf32": True},
    )
]


def every_case():
    narrow, few, odd = (960, 5, 2), (2, 784, 64), (300, 197, 197)
    for layout in LAYOUTS:
        wide = (25216, 3072, 1) if layout == "channels" else (8192, 512, 512)
        for dtype in ("float32", "float64", "bfloat16", "float16"):
            yield Case(layout, wide, 6, dtype, kernel_grads=dtype != "bfloat16")
        for points, shape in zip((1, 8, 13, 32, 64), (few, narrow, odd, wide, wide), strict=True):
            yield Case(layout, shape, points, kernel_grads=True)
        yield Case(layout, odd, 64, "float64", kernel_grads=True)
        yield Case(layout, (4096, 7, 1))
        yield Case(layout, wide, tf32=True)
        cauchy = Case(layout, wide, kernel="cauchy")
        yield from (cauchy, cauchy._replace(shape=few), cauchy._replace(shape=odd, points=32))
        yield cauchy._replace(dtype="bfloat16", autocast="bfloat16")
        yield cauchy._replace(shape=narrow, autocast="float16", kernel_grads=True)
    yield from (Case("tied", order=2), Case("convolution", (32, 32, 32), kernel="cauchy"))
    yield from (Case("exact", order=2), Case("channels", (2, 5, 5000), order=1))
    yield Case("channels", (2, 5, 5000))
    for base in BASES[1:]:
        yield from (CAUCHY[2]._replace(base=base), Case("channels", odd, 9, "float64", base=base))
    # Tiles with a side of one are where the compiler has crashed.
    pick = random.Random(0).choice
    for _ in range(100):
        shape = pick([1, 3, 20, 300, 70000]), pick([1, 2, 5, 17, 130]), pick([1, 2, 5, 17, 130])
        dtype = pick(["float32", "float32", "float64", "bfloat16", "float16"])
        flags = pick([False, True]), pick([False, False, True])
        case = Case(pick(LAYOUTS), shape, pick([1, 2, 3, 6, 8, 9, 13, 32, 64]), dtype, *flags)
        yield from (case, case._replace(kernel="cauchy"))


@contextlib.contextmanager
def absent_gpu(name, on_launch=lambda kernel, grid, compiled, constants: None):
    """Launches stop just before they would reach the driver. Tensors have no memory."""
    target = TARGETS[name]
    driver = SimpleNamespace(
        get_current_device=lambda: name,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **constants):
        compiled = run(kernel, *args, grid=grid, warmup=True, **constants)
        on_launch(kernel.__name__, grid, compiled, constants)

    # ROCm's torch reports gfx942 as 9.4.
    major, minor = divmod(94 if target.backend == "hip" else target.arch, 10)
    gpu = SimpleNamespace(multi_processor_count=132, major=major, minor=minor)
    for cached in (launch._gpu, gpu_backend._features, gpu_backend._product):
        cached.cache_clear()
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(torch.cuda, "get_device_properties", return_value=gpu),
        mock.patch.object(torch.version, "hip", "7" if target.backend == "hip" else None),
        torch.device("meta"),
    ):
        yield


def resources(compiled, binary, grid):
    metadata = compiled.metadata
    threads = metadata.num_warps * metadata.target.warp_size
    if metadata.target.backend == "hip":
        registers = int(re.search(r"\.vgpr_count:\s+(\d+)", compiled.asm["amdgcn"])[1])
        columns = 0
    else:
        registers, columns = sass.registers(binary), metadata.tmem_size or 0
    return Resources(metadata.shared, columns, threads, registers * threads, *(*grid, 1, 1)[:3])


def compile_case(target, case, folder):
    records = {}

    def record(kernel, grid, compiled, constants):
        if compiled is None:
            return
        binary = Path(folder) / f"{kernel}-{compiled.hash[:16]}"
        binary.write_bytes(compiled.kernel)
        for stage in {"ttir", "ptx"} & set(compiled.asm):
            binary.with_suffix(f".{stage}").write_text(compiled.asm[stage])
        records[binary] = {
            "target": target,
            "case": case._asdict(),
            "usual": case in USUAL,
            "kernel": kernel,
            "constants": constants,
            "grid": grid,
            "binary": str(binary),
            "resources": resources(compiled, binary, grid)._asdict(),
            "matrix_cores": "v_mfma" in compiled.asm.get("amdgcn", ""),
        }

    with absent_gpu(target, record):
        case.run()
    return list(records.values())


def compile_each_kernel(target, folder):
    """One variant of each kernel of a default or a fitted layer. All would take far longer.

    The rational series' products join them where they could exceed the tensor memory.
    """
    seen = set()
    cases = [DEFAULT[0], *FITTED, *[CAUCHY[0]] * (target == "sm_100")]

    def skip_repeats(fn, compile, **_):
        if target in ONLY_PRODUCTS_ON and fn.name not in ON_TENSOR_CORES | FEATURES:
            return True
        backward = fn.name == "solve_kernel" and compile["signature"]["grad_control_x"][0] == "*"
        repeat = (fn.name, backward) in seen
        seen.add((fn.name, backward))
        return repeat

    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = skip_repeats
        return [record for case in cases for record in compile_case(target, case, folder)]


def compile_products(target, folder):
    """The series' products in every precision, and the default layer's kernels."""
    chosen, cases = ON_TENSOR_CORES | FEATURES, PRECISIONS * (target == "sm_90") + DEFAULT
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = lambda fn, **_: fn.name not in chosen
        return [record for case in cases for record in compile_case(target, case, folder)]


def compile_fragile(target, folder):
    records = []
    with triton.knobs.runtime.scope():
        for name, case in FRAGILE.items():
            triton.knobs.runtime.jit_cache_hook = lambda fn, name=name, **_: fn.name != name
            records += compile_case(target, case, folder)
    return records


class TorchWork(TorchDispatchMode):
    """Records the peak memory, and the operators that would launch a kernel of torch's own."""

    def __init__(self):
        super().__init__()
        self.live, self.peak, self.launches = weakref.WeakKeyDictionary(), 0, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.live[result.untyped_storage()] = result.untyped_storage().nbytes()
            self.peak = max(self.peak, sum(self.live.values()))
        if not (operator.is_view or re.search("empty|squeeze_|promote_types", operator.name())):
            self.launches.append(operator.name())
        return result


def dry_run(cases, *, memory=False):
    """Each kernel's number of compilations and its last grid, with nothing compiled."""
    keys, grids, tracker = {}, {}, TorchWork()

    def note(key, fn, **_):
        keys.setdefault(fn.name, set()).add(key)
        return True  # Triton then compiles nothing.

    def on_launch(kernel, grid, *_):
        grids[kernel] = grid
        tracker.launches.append(kernel)

    with (
        absent_gpu("sm_90", on_launch),
        triton.knobs.runtime.scope(),
        tracker if memory else contextlib.nullcontext(),
    ):
        triton.knobs.runtime.jit_cache_hook = note
        for case in cases:
            case.run()
    compilations = {kernel: len(found) for kernel, found in keys.items()}
    found = {"compilations": compilations, "grids": grids}
    return {**found, "peak_bytes": tracker.peak, "launches": tracker.launches} if memory else found


def dry_runs(layout, kernel):
    def case(rows, inputs, outputs, points=6):
        shape = (rows, inputs, 1 if layout == "channels" else outputs)
        return Case(layout, shape, points, kernel=kernel)

    counts = [*range(1, 161), *range(200, 9000, 256), 25216, 10**5]
    counts += [] if layout == "tied" else [10**7, 2**31 + 1]  # It would take many launches.
    return {
        "row counts": dry_run(case(rows, 48, 40) for rows in counts),
        "few rows": dry_run([case(2, 4096, 1024)]),
        "few neurons": dry_run([case(10**7, 5, 2)]),
        "wide": dry_run([case(8192, 512, 512)], memory=True),
        "wider": dry_run([case(256, 1024, 1024)], memory=True),
        "16-bit": dry_run([case(512, 64, 64)._replace(dtype="bfloat16")], memory=True),
        "many points": dry_run([case(16384, 128, 128, 64)], memory=True),
    }


def main(command, folder=None, *targets):
    if command == "dry-run":
        kinds = [*itertools.product(LAYOUTS, ["fitted"]), *[(k, "cauchy") for k in LAYOUTS[:3]]]
        return {" ".join(kind): dry_runs(*kind) for kind in kinds}
    records = []
    for target in targets or TARGETS:
        if command == "compile-products":
            records += compile_products(target, folder)
        elif command == "compile" and target != "sm_90":
            records += compile_each_kernel(target, folder)
        else:
            for case in {"compile": USUAL + UNUSUAL, "compile-all": every_case()}[command]:
                records += compile_case(target, case, folder)
            records += compile_fragile(target, folder)
    if lines := excesses(records):
        sys.exit("\n".join(lines))
    return records


if __name__ == "__main__":
    json.dump(main(*sys.argv[1:]), sys.stdout)
