import pytest
import torch

import kstgp_fast as kg
from kstgp_fast._core import memory
from kstgp_fast.nn.form import is_form_key

from ...support.networks import VARIANTS, network


def test_kolmogorov_means_twice_the_inputs():
    for build in (kg.KSTNetwork, kg.KSTNetwork.paper):
        net = build(3, repetitions="kolmogorov")
        assert (net.repetitions, net.inner.out_features) == (6, 7)
    with pytest.raises(ValueError, match="'kolmogorov'; got 'arnold'"):
        kg.KSTNetwork(3, repetitions="arnold")


@pytest.mark.parametrize(
    ("build", "inputs", "options"),
    [
        (kg.KSTNetwork, 2, {}),
        (kg.KSTNetwork, 2048, {}),
        (kg.KSTNetwork, 2048, {"gain": 1.0}),
        (kg.KSTNetwork, 256, {"domain": (0, 255)}),
        (kg.KSTNetwork.paper, 2048, {}),
    ],
)
def test_outer_curves_cover_their_inner_sums(build, inputs, options):
    net = build(inputs, repetitions=31, **options)
    with torch.no_grad():
        sums = net.inner(torch.empty(64, inputs).uniform_(*net.inner.domain))
    reach = net.outer.control_x.max()
    assert (sums.abs() <= reach).float().mean() > 0.9
    assert sums.std() > reach / 5


@pytest.mark.parametrize("damped", [True, False])
def test_a_damped_sum_moves_as_far_as_one_control_value(damped):
    net = kg.KSTNetwork(1024, repetitions=2)
    optimizer = torch.optim.Adam([net.inner.control_y], 0.01)
    damper = net.damp_levels(optimizer)
    if not damped:
        damper.remove()
    net.grow(3, optimizer)
    x = torch.empty(64, 1024).uniform_(-1, 1)
    before = net.inner(x).mean()
    for _ in range(10):
        optimizer.zero_grad()
        net.inner(torch.empty_like(x).uniform_(-1, 1)).mean().backward()
        optimizer.step()
    # Adam moves each control value by 0.01 a step, and the sum has sqrt(1024) times that.
    fall = (before - net.inner(x).mean()).item()
    assert fall == pytest.approx(0.1 if damped else 3.2, rel=0.2)


def test_the_outer_domain_can_be_given():
    assert kg.KSTNetwork(2, outer_domain=(-3, 4)).outer.control_x.aminmax() == (-3, 4)
    assert kg.KSTNetwork.paper(7, device="meta").outer.domain == (-1, 1)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_estimate_counts_what_a_step_allocates(variant):
    estimate = network(variant, device="meta").estimate(10)
    net = network(variant)
    optimizer = torch.optim.Adam(net.parameters())
    net(torch.randn(10, 5, dtype=torch.float64)).sum().backward()
    optimizer.step()
    moments = [t for state in optimizer.state.values() for t in state.values() if t.dim()]
    assert estimate.parameters == sum(p.numel() for p in net.parameters())
    assert estimate.parameter_bytes == sum(p.nbytes for p in net.parameters())
    assert estimate.gradient_bytes == sum(p.grad.nbytes for p in net.parameters())
    assert estimate.buffer_bytes == sum(
        b.nbytes for name, b in net.named_buffers() if not is_form_key(name)
    )
    assert estimate.optimizer_bytes == sum(t.nbytes for t in moments)
    solves = 5 + 7 if variant == "tied" else 49
    assert (estimate.neurons, estimate.solves, estimate.kernel_values) == (49, solves, 40 * solves)
    third = network(variant, units=3, device="meta").estimate(10)
    assert net.estimate(10, ranks=3).training_bytes == third.training_bytes


def test_a_network_that_cannot_fit_is_refused_with_the_figure():
    planned = kg.KSTNetwork(10**6, repetitions="kolmogorov", device="meta")
    assert "parameter 96 TB" in str(planned.estimate())
    with pytest.raises(ValueError, match="training this network needs 400 TB"):
        planned.estimate().require()
    figure = r"2,000,003,000,001 neurons \(96 TB of parameters\) needs \d+ TB .* is available"
    with pytest.raises(ValueError, match=figure):
        kg.KSTNetwork(10**6, repetitions="kolmogorov")
    with pytest.raises(ValueError, match=figure):
        kg.KSTNetwork.from_config(planned.config())
    with pytest.raises(ValueError, match="neurons is beyond any memory"):
        kg.KSTNetwork(10**12, repetitions="kolmogorov")
    with torch.device("meta"):
        assert kg.KSTNetwork(10**6, repetitions=10**6).inner.control_y.is_meta


@pytest.mark.parametrize(
    "build",
    [
        lambda size, **options: kg.GPLinear(size, 10**6, **options),
        lambda size, **options: kg.GPLinear(size, 10**6, tied=True, **options),
        lambda size, **options: kg.GPConv1d(size, 10**5, 10, **options),
        lambda size, **options: kg.GPConv2d(size, 10**4, 10, **options),
        lambda size, **options: kg.GPActivation(size * 10**6, init="gelu", **options),
    ],
)
def test_a_layer_that_cannot_fit_is_refused_with_the_figure(build):
    with pytest.raises(
        ValueError, match=r"of 1,000,000,000,000 neurons needs [\d.]+ TB .* is avail"
    ):
        build(10**6)
    with pytest.raises(ValueError, match="neurons is beyond any memory"):
        build(10**30, device="meta")
    assert build(10**6, device="meta").control_y.numel() == 6 * 10**12
    with torch.device("meta"):
        assert build(10**6).control_y.is_meta


def test_a_layer_needs_room_for_its_tensors_and_their_first_draw(monkeypatch):
    """Its tensors take 18 MB, and drawing them twice as much again."""
    monkeypatch.setattr(memory, "available_bytes", lambda device: 50 * 10**6)
    with pytest.raises(ValueError, match=r"GPLinear of 300,000 neurons needs 52\.8 MB"):
        kg.GPLinear(600, 500, tied=False, kernel="fitted")
    assert kg.GPLinear(500, 500, tied=False, kernel="fitted").control_y.isfinite().all()


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/task", "job/memory.max"), ("4:memory:/a", "memory/a/memory.limit_in_bytes")],
)
def test_a_containers_limit_counts(line, file, tmp_path, monkeypatch):
    files = {
        "self/cgroup": f"{line}\n",
        "meminfo": "MemAvailable:  90000 kB\n",
        "memory.max": "max",
    }
    for name, text in {**files, file: "50000000\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    with pytest.raises(ValueError, match="50 MB is available"):
        kg.KSTNetwork(1000, repetitions=1000)
    (tmp_path / file).unlink()
    assert memory.available_bytes(torch.device("cpu")) == 90000 * 1024


@pytest.mark.parametrize(
    ("line", "folder", "names", "prefix"),
    [
        ("0::/job/task", "job", ("max", "current"), ""),
        ("4:memory:/a", "memory/a", ("limit_in_bytes", "usage_in_bytes"), "total_"),
    ],
)
@pytest.mark.parametrize(("used", "left"), [(700, 450), (1200, 0), (100, 1000)])
def test_a_containers_usage_counts_but_not_its_cache(
    line, folder, names, prefix, used, left, tmp_path, monkeypatch
):
    # Shared memory is counted under "file", but cannot be dropped.
    statistics = f"file 400\nshmem 250\n{prefix}active_file 50\n{prefix}inactive_file 100\n"
    files = {
        "self/cgroup": f"{line}\n",
        f"{folder}/memory.{names[0]}": "1000\n",
        f"{folder}/memory.{names[1]}": f"{used}\n",
        f"{folder}/memory.stat": statistics,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    assert memory.available_bytes(torch.device("cpu")) == left


@pytest.mark.parametrize("options", [{}, {"tied": True}, {"learn_kernel": True}, {"bias": False}])
def test_the_memory_count_has_every_tensor_of_a_layer(options):
    layer = kg.GPLinear(5, 3, 4, **options)
    tensors = [item for item in layer.state_dict().items() if not is_form_key(item[0])]
    found = memory.layer_elements((3, 5), 4, layer.tied, layer.kernel)
    if layer.bias is None:
        assert found.pop("bias") == 3
    assert found == {name.removeprefix("raw_"): tensor.numel() for name, tensor in tensors}
