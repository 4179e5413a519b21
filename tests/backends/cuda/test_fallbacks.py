"""Which backend serves a device when some are missing, and the reasons that are given."""

import warnings
from unittest import mock

import pytest
import torch

import kstgp_fast as kg
from kstgp_fast import backends
from kstgp_fast.backends import cpu, cuda, extension

from ...support import own_points
from ...support.cuda import host

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture
def gpu_backends(monkeypatch):
    """Sets why each GPU backend is missing; None makes it usable."""

    def forget():
        backends.why_missing.cache_clear()
        backends._best.cache_clear()

    def pretend(**causes):
        for name, cause in causes.items():
            monkeypatch.setattr(
                f"kstgp_fast.backends.{name}.why_missing",
                lambda device, cause=cause: cause if device.type == "cuda" else "not a GPU",
            )
        forget()

    yield pretend
    forget()


@pytest.mark.usefixtures("_visible_passes")
def test_cpu_tensors_go_to_the_cpu_kernels_beside_a_gpu(gpu_backends):
    gpu_backends(cuda=None, triton=None)
    assert kg.available_backends(GPU) == ["triton", "cuda", "reference"]
    backend = cpu.load()
    with (
        mock.patch.object(backend, "forward", wraps=backend.forward) as forward,
        mock.patch.object(backend, "backward", wraps=backend.backward) as backward,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("error")
        for layer in (
            own_points.GPLinear(3, 2),
            own_points.GPLinear(3, 2, tied=True),
            own_points.GPActivation(3),
        ):
            layer(torch.rand(2, 4, 3, requires_grad=True)).sum().backward()
    assert forward.call_count == backward.call_count == 3


def test_a_gpu_without_the_cuda_extension_gets_triton(gpu_backends):
    gpu_backends(cuda="not built", triton=None)
    assert kg.available_backends(GPU) == ["triton", "reference"]


def test_a_gpu_without_triton_gets_the_cuda_kernels(gpu_backends):
    gpu_backends(cuda=None, triton="not installed")
    assert backends.backend_for(GPU).name == "cuda"


def test_a_gpu_with_neither_backend_gets_the_reference_and_one_warning(gpu_backends):
    gpu_backends(cuda="not built", triton="not installed")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [backends.backend_for(GPU).name for _ in range(3)] == ["reference"] * 3
    assert len(caught) == 1
    assert "(triton: not installed; cuda: not built)" in str(caught[0].message)
    with pytest.raises(RuntimeError, match="the cuda backend is not available: not built"):
        kg.use_backend("cuda")


def test_the_cuda_backend_by_name_refuses_cpu_tensors(gpu_backends):
    gpu_backends(cuda=None)
    layer = own_points.GPLinear(3, 2)
    with kg.use_backend("cuda"), pytest.raises(RuntimeError, match="cannot serve tensors on cpu"):
        layer(torch.rand(4, 3))


def test_each_cause_is_named(monkeypatch):
    assert cuda.why_missing(CPU) == "it runs on CUDA tensors only"
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(cuda, "kernels", host.kernels())
    monkeypatch.setattr(cuda, "failure", None)
    fake = host.FakeCuda()
    with host.activate(fake_cuda=fake):
        assert cuda.why_missing(GPU) is None
        assert cuda.why_missing(torch.device("cuda", 3)) == "torch finds no cuda:3"
        host.controls().fail_after = 0
        assert "built for the host, do not load (an injected failure)" in cuda.why_missing(GPU)
        fake.is_available = lambda: False
        assert cuda.why_missing(GPU) == "torch finds no CUDA device"
    monkeypatch.setattr(cuda, "failure", extension.load("_absent", "it", "nvcc")[1])
    assert cuda.why_missing(GPU) == "it was not built; reinstall with nvcc on the PATH"
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert "built for ROCm" in cuda.why_missing(GPU)
