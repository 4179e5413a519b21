"""Faults planted in tiny kernels, which the interpreter's route must catch by itself."""

import pytest
import torch

from ...support.routes import USABLE_ROUTES

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

INTERPRETERS = [route for route in USABLE_ROUTES if route.name == "triton-interpreter"]


@pytest.fixture(autouse=True, params=INTERPRETERS, ids=lambda route: route.name)
def _interpreter(request):
    with request.param.activate():
        yield


def touch(target, other, first, count, step, ACCESS: tl.constexpr):
    """Each program touches `count` elements of `target`, `step` further on than the one before."""
    lane = tl.arange(0, 8)[None, :]
    pointers = target + first + (tl.program_id(0) + tl.program_id(2)) * step + lane
    if ACCESS == "load":
        tl.load(pointers, lane < count)
    elif ACCESS == "store":
        tl.store(pointers, 1, lane < count)
    else:
        tl.atomic_add(pointers, 1, lane < count)


def run(access, target, first, count, *, other=None, grid=(1,), step=0):
    triton.jit(touch)[grid](target, other, first, count, step, access)


def caught(message):
    return pytest.raises(triton.runtime.errors.InterpreterError, match=message)


each_access = pytest.mark.parametrize("access", ["load", "store", "atomic"])


@each_access
@pytest.mark.parametrize(("first", "count", "stray"), [(0, 5, 4), (-1, 2, -1)])
def test_one_element_into_a_neighbouring_argument(access, first, count, stray):
    memory = torch.zeros(12, dtype=torch.int32)
    run(access, memory[4:8], 0, 4, other=memory)
    with caught(f"{access} outside `target` of touch: offset {stray},"):
        run(access, memory[4:8], first, count, other=memory)
    assert memory.tolist() == [0] * 4 + [int(access != "load")] * 4 + [0] * 4


@each_access
def test_the_gap_between_the_rows_of_a_view(access):
    view = torch.zeros(3, 6, dtype=torch.int32)[:, 4:]
    run(access, view, 0, 2, grid=(3,), step=6)
    with caught(f"{access} outside `target` of touch: offset 2,"):
        run(access, view, 0, 3, grid=(2,), step=6)


def test_an_empty_tensor_has_no_element():
    with caught("load outside `target`"):
        run("load", torch.zeros(4)[:0], 0, 1)


@pytest.mark.parametrize("grid", [(2,), (1, 1, 2)])
def test_two_programs_may_share_an_address_only_to_read_or_through_atomics(grid):
    memory = torch.zeros(8, dtype=torch.int32)
    run("store", memory, 0, 4, grid=grid, step=4)
    run("load", memory, 0, 4, grid=grid, step=3)
    run("atomic", memory, 0, 4, grid=grid, step=3)
    assert memory.tolist() == [2, 2, 2, 3, 2, 2, 2, 1]
    with caught("two programs write `target` of touch at offset 3"):
        run("store", memory, 0, 4, grid=grid, step=3)


def test_two_programs_collide_through_different_views():
    @triton.jit
    def write_both(left, right):
        tl.store(left + 1, 1, tl.program_id(0) == 0)
        tl.store(right, 1, tl.program_id(0) == 1)

    memory = torch.zeros(4)
    write_both[(2,)](memory, memory[2:])
    with caught("two programs write `right`"):
        write_both[(2,)](memory, memory[1:])


def test_a_pointer_of_unknown_origin_is_refused():
    @triton.jit
    def through_an_integer(target):
        tl.load(target.to(tl.int64, bitcast=True).to(target.dtype, bitcast=True))

    with caught("tensor is unknown"):
        through_an_integer[(1,)](torch.zeros(1))
