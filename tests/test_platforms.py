"""Platforms that the tests do not run on, as far as Linux can stand in for them."""

import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode

from kstgp_fast._core import torch_private, torch_support
from kstgp_fast._ops import calls
from kstgp_fast.backends import cpu as cpu_backend
from native_build import cpu, steps

from .support.processes import run_python


def compiler_script(folder, monkeypatch, lines):
    """A compiler that first runs these lines of Python on its `arguments`."""
    script = folder / "c++"
    script.write_text(
        f"#!{sys.executable}\nimport os, sys\narguments = sys.argv[1:]\n{lines}\n"
        f"os.execv({shutil.which('c++')!r}, ['c++', *arguments])\n"
    )
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    monkeypatch.delenv("KSTGP_FAST_OPENMP", raising=False)


def test_macos_gets_threads_without_a_second_runtime(monkeypatch):
    monkeypatch.delenv("KSTGP_FAST_OPENMP", raising=False)
    monkeypatch.setattr(sys, "platform", "darwin")
    assert cpu.openmp_flags() == (["-DKSTGP_HAS_OPENMP"], [])


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_process_holds_one_openmp_runtime():
    code = """
import re, pathlib, torch, kstgp_fast as kg
torch.set_num_threads(2)
kg.GPLinear(64, 64)(torch.rand(4096, 64))
maps = pathlib.Path("/proc/self/maps").read_text()
runtimes = set(re.findall(r"/\\S*/lib[gi]?omp[^/\\s]*", maps))
assert len(runtimes) == 1, runtimes
"""
    run_python(code)


def test_a_build_for_another_cpu_is_named(monkeypatch):
    monkeypatch.setattr(cpu_backend, "instruction_sets", list)
    assert "another CPU's instructions" in cpu_backend.why_missing(torch.device("cpu"))
    monkeypatch.setenv("KSTGP_FAST_BUILD_SETS", "avx")
    with pytest.raises(ValueError, match="KSTGP_FAST_BUILD_SETS takes some of"):
        cpu.instruction_sets()


def test_a_compiler_without_libgomp_gets_one_warning(tmp_path, monkeypatch):
    compiler_script(tmp_path, monkeypatch, "if '-l:libgomp.so.1' in arguments: sys.exit(1)")
    with pytest.warns(UserWarning, match="will use one thread") as caught:
        assert cpu.module().link_flags == []
    assert len(caught) == 1


def test_the_cause_of_a_build_without_kernels_is_named(tmp_path, monkeypatch):
    assert steps.why_not_buildable() is None
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path))
    assert "Python.h is missing" in steps.why_not_buildable()
    monkeypatch.setattr(sys, "platform", "win32")
    assert "WSL" in steps.why_not_buildable()


def test_a_build_without_pythons_headers_succeeds_with_one_warning(tmp_path):
    code = f"""
import runpy, sys, sysconfig
path_of = sysconfig.get_path
sysconfig.get_path = lambda n, *a, **k: {str(tmp_path)!r} if n == "include" else path_of(n, *a, **k)
sys.argv = ["setup.py", "build_ext", "--build-lib", {str(tmp_path)!r}]
runpy.run_path("setup.py", run_name="__main__")
"""
    command = ["env", "KSTGP_FAST_CUDA=", sys.executable, "-c", code]
    done = subprocess.run(command, cwd=steps.ROOT, capture_output=True, text=True, check=True)
    assert (done.stdout + done.stderr).count("Python.h is missing") == 1


def test_autocast_is_followed_on_mps():
    with FakeTensorMode():
        x = torch.empty(2, 3, device="mps")
    assert calls.autocast_dtype(x) is None
    with torch.autocast("mps", torch.float16):
        assert calls.autocast_dtype(x) == torch.float16


def test_every_private_name_is_looked_for():
    assert torch_support.MISSING == []
    source = Path(torch_private.__file__).read_text()
    used = re.findall(r"(?:_C|_autograd|\b_functorch|Key|forward_ad|compiler)\.(_?\w+)", source)
    listed = set(re.findall(r"\w+", str(torch_support._NAMES) + torch_support._ARGUMENTS))
    assert set(used) - listed == {"is_compiling", "is_exporting", "unpack_dual"}


@pytest.mark.slow
def test_a_torch_that_lacks_a_private_call_still_gives_every_derivative():
    output = run_python("""
        import warnings, torch, torch._dynamo  # It names the call that goes.
        warnings.showwarning = lambda message, *_: print(message)
        del torch._C._is_any_autocast_enabled
        import kstgp_fast as kg
        from kstgp_fast.backends import backend_for
        from tests.support.layers import ByFormula, assert_all_close, roughened, step, steps_of

        layer = roughened(kg.GPLinear(3, 2, dtype=torch.float64))
        x = torch.randn(4, 3, dtype=torch.float64)

        def derivatives(model):
            def slope(x):
                return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0] + model(x).sum()

            with torch.autograd.forward_ad.dual_level():
                dual = model(torch.autograd.forward_ad.make_dual(x, x))
                tangent = torch.autograd.forward_ad.unpack_dual(dual).tangent
            hessian = torch.func.hessian(lambda x: model(x).sum())
            return [*step(model, x, slope), tangent, torch.vmap(hessian)(x)]

        with steps_of(backend_for(x.device)) as ran:
            assert_all_close(step(layer, x), step(ByFormula(layer), x), 1e-9)
        assert ran == {"forward", "backward"}
        assert_all_close(derivatives(layer), derivatives(ByFormula(layer)), 1e-9)
    """)
    assert output.count("lacks torch._C._is_any_autocast_enabled") == 1
