"""The cuda backend on CPU tensors: its kernels and launch code, compiled over shim/."""

import contextlib
import ctypes
import fcntl
import functools
import importlib.util
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from kstgp_fast import backends
from kstgp_fast.backends import cpu, cuda
from native_build import cuda as cuda_rules
from native_build import steps

SHIM = Path(__file__).with_name("shim")
MODULE = "_cuda_on_host"


class Controls(ctypes.Structure):
    """Controls in shim/grid.cpp."""

    _fields_ = (
        ("launches", ctypes.c_int64),
        ("device", ctypes.c_int64),
        ("stream", ctypes.c_size_t),
        ("fail_after", ctypes.c_int64),
        ("last_blocks", ctypes.c_int64),
    )


@functools.cache
def library():
    """Built on first use. CXXFLAGS and LDFLAGS are obeyed, so it can run under a sanitizer."""
    # nvcc fuses multiply-adds, so the host does where it can.
    fused = ["-ffp-contract=fast", *(["-mfma"] if "avx2" in cpu.instruction_sets() else [])]
    flags = ["-O2", *fused, "-x", "c++", "-include", str(SHIM / "cuda_shim.h")]
    sources = [*cuda_rules.kernel_sources(), *sorted(SHIM.glob("*.cpp"))]
    units = [steps.cxx_unit(source.stem, source, flags) for source in sources]
    units.append(cuda_rules.bindings(MODULE, "the host"))
    (steps.ROOT / "build").mkdir(exist_ok=True)
    with (steps.ROOT / "build" / "cuda_on_host.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return steps.build(steps.Module(units, []), "cuda_on_host")


@functools.cache
def kernels():
    spec = importlib.util.spec_from_file_location(MODULE, library())
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def controls():
    return Controls.in_dll(ctypes.CDLL(library()), "shim_controls")


class FakeCuda:
    """As much of torch.cuda as the backend uses. CPU tensors count as lying on `home`."""

    def __init__(self, home=0, streams=(0,)):
        self.home, self.streams, self.current = home, streams, 0

    @contextlib.contextmanager
    def device(self, device):
        index = device if isinstance(device, int) else device.index
        before, self.current = self.current, self.home if index is None else index
        try:
            yield
        finally:
            self.current = before

    def current_device(self):
        return self.current

    def current_stream(self, index=None):
        return SimpleNamespace(cuda_stream=self.streams[self.current if index is None else index])

    def is_available(self):
        return True

    def device_count(self):
        return len(self.streams)


class _TorchWith:
    """torch as the backend's module sees it. The rest of the process keeps the real torch.cuda."""

    def __init__(self, fake_cuda):
        self.cuda = fake_cuda

    def __getattr__(self, name):
        return getattr(importlib.import_module("torch"), name)


@contextlib.contextmanager
def activate(multiprocessors=1, fake_cuda=None):
    """Calls inside go to the real backend class, which this yields."""
    backend, why_missing = cuda.CudaBackend(kernels()), backends.why_missing
    with (
        mock.patch.object(cuda, "torch", _TorchWith(fake_cuda or FakeCuda())),
        mock.patch.object(cuda, "_multiprocessors", return_value=multiprocessors),
        mock.patch.object(cuda, "load", return_value=backend),
        mock.patch.object(
            backends, "why_missing", lambda n, d: None if n == "cuda" else why_missing(n, d)
        ),
        backends.use_backend("cuda"),
    ):
        yield backend


@contextlib.contextmanager
def without_table_warning(context):
    with warnings.catch_warnings(), context():
        warnings.filterwarnings("ignore", "the cuda backend has no table method")
        yield
