import pytest

from ...support.routes import USABLE_ROUTES


@pytest.fixture(params=[r for r in USABLE_ROUTES if "triton" in r.name], ids=lambda r: r.name)
def triton_route(request, _poisoned_buffers):
    with request.param.activate():
        yield request.param


@pytest.fixture
def launches(triton_route, monkeypatch):
    """The grids that each kernel was launched with, by the kernel's name."""
    from triton.compiler import CompiledKernel
    from triton.runtime.jit import KernelInterface

    grids, with_grid = {}, KernelInterface.__getitem__

    def spy(kernel, grid):
        grids.setdefault(kernel.fn.__name__.removesuffix("_kernel"), []).append(grid)
        return with_grid(kernel, grid)

    def spy_on_compiled(kernel, grid):
        def start(*arguments):
            grids.setdefault(kernel.name.removesuffix("_kernel"), []).append(grid[:1])
            compiled_with_grid(kernel, grid)(*arguments)

        return start

    compiled_with_grid = CompiledKernel.__getitem__
    monkeypatch.setattr(KernelInterface, "__getitem__", spy)
    monkeypatch.setattr(CompiledKernel, "__getitem__", spy_on_compiled)
    return grids


@pytest.fixture
def gpu_tiles(triton_route, monkeypatch):
    """The interpreter takes a GPU's tiles, and splits sums as for this many processors."""
    from kstgp_fast.backends.triton import launch

    def use(processors):
        monkeypatch.setattr(launch, "INTERPRETER", launch.Machine(processors, large_tiles=False))

    return use
