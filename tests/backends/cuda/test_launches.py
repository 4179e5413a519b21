"""The launch code and the backend class, watched through the host shim."""

import copy
import ctypes
import functools
import itertools
import math
import warnings

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kstgp_fast import functional as F
from kstgp_fast._core.curves import Spec, WantedGradients
from kstgp_fast._core.neurons import Neurons
from kstgp_fast.backends import cuda

from ...support import oracle, own_points
from ...support.contract import inputs, neurons, results
from ...support.cuda import host
from ...support.layers import ByFormula, roughened, step
from ...support.whole_models import assert_step

H100_MULTIPROCESSORS = 132
each_layout = pytest.mark.parametrize("layout", ["summed", "tied", "channels"])


@pytest.fixture
def controls():
    found = host.controls()
    yield found
    found.fail_after, found.last_blocks = -1, 0


def both_passes(backend, layout):
    """Large enough that every sum is shared out among blocks."""
    rows, channels = 600, layout == "channels"
    x = inputs(rows, 64, 1) if channels else inputs(rows, 9)
    parameters = Neurons(*neurons((64, 1 if channels else 9), tied=layout == "tied"))
    spec = Spec(layout, "linear", "auto", 1.0)
    y, kept = backend.forward(x, parameters, None, spec)
    backend.backward(y, x, parameters, kept, spec, [True] * 6 + [False])


def test_launches_go_to_the_tensors_device_and_its_current_stream(controls):
    fake = host.FakeCuda(home=1, streams=(0xA0, 0x7F00_0000_00B0))
    with host.activate(fake_cuda=fake):
        results(F.gp_linear, [inputs(9, 2), *neurons((3, 2))], torch.float32)
    assert (controls.device, controls.stream) == (1, fake.streams[1])
    assert fake.current_device() == 0


@each_layout
def test_every_launch_is_checked(controls, layout):
    with host.activate() as backend:
        before = controls.launches
        both_passes(backend, layout)
        launches = controls.launches - before
        assert launches >= 5
        controls.last_blocks = 1
        for controls.fail_after in range(launches):
            with pytest.raises(RuntimeError, match=r"CUDA error in \w+: an injected failure"):
                both_passes(backend, layout)


@pytest.mark.parametrize(
    ("rows", "width", "outputs", "launches"), [(9, 3, 5, 2), (32, 9, 64, 4), (600, 9, 64, 7)]
)
def test_a_cauchy_step_takes_few_launches(controls, rows, width, outputs, launches):
    """Few rows need no solve kernel. Each split sum adds a launch, and the bias a copy by torch."""
    layer, x = roughened(own_points.GPLinear(width, outputs, kernel="cauchy")), inputs(rows, width)
    torch.nn.init.normal_(layer.bias)
    want = step(ByFormula(copy.deepcopy(layer).double()), x.double())
    with host.activate(H100_MULTIPROCESSORS):
        before = controls.launches
        assert_step(layer, x, want)
    assert controls.launches - before == launches


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.add(operator)
        return operator(*args, **(kwargs or {}))


@each_layout
def test_no_value_comes_back_to_the_host(controls, layout):
    """The shim has no call that waits, so only torch's operators could."""
    controls.last_blocks = 1
    with host.activate() as backend, Recorder() as recorder:
        both_passes(backend, layout)
    waiting = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert recorder.operators
    assert not [operator for operator in recorder.operators if waiting & set(operator.tags)]


def test_an_invalid_kernel_is_nan_in_its_own_output():
    tensors = [inputs(9, 2), *neurons((3, 2))]
    tensors[3][1, 0] = -1
    with host.activate():
        assert F.gp_linear(*tensors).isnan().all(0).tolist() == [False, True, False]


def test_the_table_method_warns_once_and_says_what_ran():
    tensors = [inputs(300, 2), *neurons((3, 2))]
    with host.activate(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        exact = F.gp_linear(*tensors, method="auto")
        assert not caught
        assert all(torch.equal(F.gp_linear(*tensors, method="table"), exact) for _ in range(2))
        choice = F.choose_method(*tensors, method="table")
    assert ["has no table method" in str(warning.message) for warning in caught] == [True]
    assert str(choice) == "exact: the cuda backend has only the exact method"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["f32", "f64"])
@pytest.mark.parametrize("points", [6, 64])
def test_the_workspace_stays_within_its_limit_at_any_size(controls, points, dtype):
    """A call allocates everything before its first launch, which is made to fail."""
    sizes = [1, 5, 197, 4096, 65536]
    limit, largest = cuda.CudaBackend.workspace_limit, 0
    with host.activate() as backend:
        native, kernels = cuda.native, host.kernels()
        code, anywhere = backend._dtypes[dtype], 4096
        for rows, width, outputs in itertools.product([1, 8192, 10**7], sizes, sizes):
            strided = [(anywhere, 0, 0, 0)] * 5
            solve = (code, outputs, width, points, True, 1, strided, 0, anywhere, [anywhere] * 5)
            calls = [(kernels.solve, native.SolveArgs(*solve), True)]
            for layout, shape in [
                (native.Layout.summed, (rows, width, outputs, 1)),
                (native.Layout.channels, (rows * width, 1, outputs, width)),
            ]:
                head = (code, layout, native.Method.exact, *shape, points)
                for grad in (0, anywhere):
                    args = native.EvaluateArgs(
                        *head, *[anywhere] * 3, grad, grad, False, False, 0, 0, native.Base.none
                    )
                    calls.append((kernels.evaluate, args, 0, bool(grad)))
            for entry, *args in calls:
                asked, controls.fail_after = [], 0
                context = (0, 0, H100_MULTIPROCESSORS, limit, lambda n, a=asked: a.append(n) or 1)
                with pytest.raises(RuntimeError, match=r"injected|more blocks than one grid"):
                    entry(*args, context)
                largest = max(largest, sum(asked))
    assert limit / 2 < largest <= limit <= 256e6


@pytest.mark.parametrize("row", [(2,), (2, 1), (1, 33)], ids=["summed", "channels", "inner"])
def test_offsets_beyond_32_bits(controls, row):
    """Only the grid's last block runs, so almost none of these tensors' pages is ever touched."""
    width, summed = row[0], len(row) == 1
    rows = 2**31 // math.prod(row) + 4096
    x, grad = (torch.empty(rows, *row, dtype=torch.bfloat16) for _ in range(2))
    x[-4:], grad[-4:] = inputs(4, *row), inputs(4, *row, seed=2)
    parameters = neurons((width, width if summed else 1))
    spec = Spec("summed" if summed else "channels", "zero", "exact", 1.0)
    with host.activate(multiprocessors=1 << 15) as backend:
        curves = backend.solve(Neurons(*parameters), spec)
        controls.last_blocks = 1
        y = backend.evaluate(x, curves, spec)
        grad_x, _ = backend.evaluate_backward(
            grad, x, curves, spec, WantedGradients(True, *[False] * 3)
        )
    formula = oracle.gp_linear if summed else functools.partial(oracle.gp_activation, dim=1)
    tensors = parameters if summed else [tensor.squeeze(1) for tensor in parameters]
    want = results(formula, [x[-4:], *tensors], torch.float64, wanted=("x",), grad=grad[-4:])
    assert oracle.error(y[-4:], want["y"]) < 2**-8
    assert oracle.error(grad_x[-4:], want["x"]) < 2**-8


def test_the_peak_loop_counts_its_instructions():
    with host.activate(multiprocessors=2) as backend:
        count = backend.special_function_loop(3, torch.device("cpu"))
    blocks, threads, chains = 2 * 32, 128, 8
    assert count == blocks * threads * chains * 3 * 2


def test_the_shim_has_the_documented_hardware_errors():
    """No more than NVIDIA's bounds, and not much less: the suite has to feel them."""
    function = ctypes.CDLL(host.library()).shim_special_functions
    found, worst = (ctypes.c_float * 3)(), np.zeros(3)
    for x in np.linspace(1.001, 1.3, 2000, dtype=np.float32).tolist():
        function(ctypes.c_float(x), found)
        errors = np.abs(np.array(found[:]) - [math.log2(x), 2**x, 1 / x])
        worst = np.maximum(worst, errors / [2**-22, 2 * 2**-22, 2**-24])
    assert ((worst > 0.9) & (worst <= 1)).all(), worst
