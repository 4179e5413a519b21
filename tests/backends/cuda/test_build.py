"""The CUDA build's rules, and the extension that they gave."""

import ctypes
import importlib.util
import os
import re
import subprocess
import sys

import pytest
import torch

from kstgp_fast._core.curves import Spec
from kstgp_fast.backends import cuda
from native_build import cuda as rules
from native_build import steps

needs_extension = pytest.mark.skipif(cuda.failure is not None, reason=str(cuda.failure))


@pytest.mark.parametrize(
    ("listed", "gencodes"),
    [
        ("", ["75,code=[sm_75]", "80,code=[sm_80,compute_80,sm_90]"]),
        ("7.5;Volta;8.6", ["70,code=[sm_75,sm_70,compute_70]", "86,code=[sm_86]"]),
        ("8.6", ["86,code=[sm_86]"]),
        ("9.0+PTX 8.0;8.0", ["80,code=[sm_90,sm_80]", "90,code=[compute_90]"]),
        ("9.0a;12.0", ["90a,code=[sm_90a]", "120,code=[sm_120]"]),
        ("Hopper", ["90,code=[sm_90,compute_90]"]),
    ],
)
def test_torch_cuda_arch_list_is_obeyed(monkeypatch, listed, gencodes):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    command = rules.nvcc_command("nvcc", rules.architectures())
    found = [word for word in command if word.startswith("-gencode")]
    assert found == [f"-gencode=arch=compute_{gencode}" for gencode in gencodes]


@pytest.mark.skipif(not rules.find_nvcc(), reason="it needs nvcc")
def test_an_architecture_that_cannot_be_served_is_skipped_with_a_warning(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "Maxwell+Tegra;7.5;8.0a;99.0+PTX")
    with pytest.warns(UserWarning, match="without") as caught:
        *units, bindings = rules.module().units
    skipped = [re.search(r"without (\w+): (\S+)", str(w.message)).groups() for w in caught]
    refused = [(code, rules.find_nvcc()) for code in ("sm_80a", "sm_990", "compute_990")]
    assert skipped == [("sm_53", "the"), *refused]
    assert [w for w in units[0].command if "gencode" in w] == [
        "-gencode=arch=compute_75,code=[sm_75]"
    ]
    assert '-DKSTGP_ARCHITECTURES="sm_75"' in bindings.command

    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "6.1")
    with pytest.warns(UserWarning, match="sm_70 or later"):
        assert rules.why_not_buildable() == "none of the architectures sm_61 can be served"


def test_a_bad_architecture_is_named(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;sm_90")
    with pytest.raises(ValueError, match=r"TORCH_CUDA_ARCH_LIST must .* got 'sm_90'"):
        rules.architectures()


def test_a_required_build_fails_where_nvcc_does_not_work(tmp_path):
    environment = {**os.environ, "KSTGP_FAST_CUDA": "1", "CUDACXX": str(tmp_path / "no-nvcc")}
    command = [sys.executable, "setup.py", "build_ext", "--build-lib", tmp_path]
    done = subprocess.run(command, cwd=steps.ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode != 0
    assert "no-nvcc does not work" in done.stderr


def test_a_build_needs_no_pybind11_package(monkeypatch, tmp_path):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n: find_spec(n) if n == "torch" else None
    )
    monkeypatch.setattr(steps, "ROOT", tmp_path)
    source = tmp_path / "answer.cpp"
    source.write_text(
        "#if __has_include(<pybind11/pybind11.h>)\n"
        'extern "C" __attribute__((visibility("default"))) int answer() { return 42; }\n#endif\n'
    )
    unit = steps.cxx_unit("answer", source, steps.binding_flags())
    assert ctypes.CDLL(steps.build(steps.Module([unit], []), "answer")).answer() == 42


def test_only_what_changed_is_built_again(monkeypatch, tmp_path, capsys):
    folder = tmp_path / "it's a folder"
    folder.mkdir()
    monkeypatch.setattr(steps, "ROOT", folder)
    header = folder / "value.h"
    header.write_text("#define VALUE 1\n")
    (folder / "a.cpp").write_text('#include "value.h"\nint a() { return VALUE; }\n')
    (folder / "b.cpp").write_text("int b() { return 2; }\n")

    def built(*b_flags):
        flags = {"a": [], "b": list(b_flags)}
        units = [steps.cxx_unit(name, folder / f"{name}.cpp", flags[name]) for name in flags]
        steps.build(steps.Module(units, []), "both")
        return sorted(capsys.readouterr().out.replace("building", " ").split())

    assert built() == ["a.o", "b.o", "both.so"]
    assert built() == []
    assert built("-DOTHER") == ["b.o", "both.so"]
    header.write_text("#error planted\n")
    for _ in range(2):  # A failed step must not count as done.
        with pytest.raises(subprocess.CalledProcessError):
            built("-DOTHER")
    capsys.readouterr()
    header.write_text("#define VALUE 3\n")
    assert built("-DOTHER") == ["a.o", "both.so"]


@needs_extension
def test_the_extension_keeps_its_cuda_runtime_to_itself():
    with pytest.raises(AttributeError, match="cudaLaunchKernel"):
        ctypes.CDLL(cuda.kernels.__file__).cudaLaunchKernel  # noqa: B018


@needs_extension
def test_without_a_gpu_a_real_launch_raises():
    if not cuda.kernels.why_unusable(0):
        pytest.skip("there is a GPU")
    x, curves = torch.zeros(4, 2), torch.zeros(2, 16, 3)
    args = cuda.load()._evaluate_args(
        Spec("summed", "linear", "exact", 1.0), x, curves, torch.zeros(4, 3)
    )
    with pytest.raises(RuntimeError, match="CUDA error in"):
        cuda.kernels.evaluate(args, 0, False, (0, 0, 1, 1 << 20, lambda size: 0))
