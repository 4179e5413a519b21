"""The figures of docs/models.md: ``python -m bench.models [PART ...]``, on the CPU.

The parts that use pretrained models download them, and need transformers.
"""

import copy
import functools
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import Tensor, nn

import kstgp_fast as kg

from .parts import compare, run_parts

_RELOAD = """
import sys, torch, transformers, kstgp_fast as kg
folder, (batch, want) = sys.argv[1], torch.load(sys.argv[1] + "/check.pt")
model = kg.from_pretrained(getattr(transformers, sys.argv[2]), folder)
print(f"  reloaded in a new process: moved by {(model(**batch).logits - want).abs().max():.1e}")
"""


def _step(model: nn.Module, batch: dict[str, Tensor]) -> Callable[[], object]:
    return lambda: torch.autograd.grad(model(**batch).loss, list(model.parameters()))


def _peak_tensor_bytes(call: Callable[[], object]) -> int:
    """The process's own peak would move by a third from run to run, with malloc's free blocks."""
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))


def _tune_and_reload(model: Any, kind: str, batch: dict[str, Tensor]) -> None:
    """Trains the curves alone on one batch."""
    values = [p for name, p in model.named_parameters() if name.endswith("control_y")]
    optimizer, losses = torch.optim.Adam(values, 1e-3), []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(loss := model(**batch).loss)
        loss.backward(inputs=values)
        optimizer.step()
    print("  loss in fine-tuning:", ", ".join(f"{loss.item():.3f}" for loss in losses))
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        model.save_pretrained(folder)
        torch.save((batch, model(**batch).logits), Path(folder, "check.pt"))
        subprocess.run([sys.executable, "-c", _RELOAD, folder, kind], check=True)


def _pretrained(
    kind: str, name: str, batch: dict[str, Tensor], activations: Any, linears: Any, **options: Any
) -> None:
    import transformers

    original = getattr(transformers, kind).from_pretrained(name)
    with torch.no_grad():
        want = original(**batch).logits

    def swapped(what: str, which: Any, **own: Any) -> nn.Module:
        model = copy.deepcopy(original)
        count = len(kg.swap(model, which, **own))
        with torch.no_grad():
            move = model(**batch).logits - want
        print(
            f"{name}, {count} {what} swapped: logits moved by {move.norm() / want.norm():.1e} of "
            f"their norm, and at most by {move.abs().max():.1e}"
        )
        return model

    model = swapped("activations", activations, example=batch, **options)
    calls = {"original": _step(original, batch), "with curves": _step(model, batch)}
    compare("  forward + backward", calls)
    peaks = [f"{_peak_tensor_bytes(call) / 1e6:.0f} MB" for call in calls.values()]
    print(f"  a step's memory: {peaks[0]} for the original, and {peaks[1]} with curves")
    _tune_and_reload(model, kind, batch)
    _tune_and_reload(swapped("linear layers", linears), kind, batch)


def _images() -> dict[str, Tensor]:
    return {"pixel_values": torch.randn(2, 3, 224, 224), "labels": torch.tensor([1, 2])}


def distilgpt2() -> None:
    tokens = torch.randint(5000, (2, 128))
    batch = {"input_ids": tokens, "labels": tokens}
    linears = ["*.c_attn", "*.c_proj", "*.c_fc"]
    _pretrained("AutoModelForCausalLM", "distilbert/distilgpt2", batch, "*.mlp.act", linears)


def vit() -> None:
    from transformers.activations import GELUActivation

    name = "google/vit-base-patch16-224"
    _pretrained("AutoModelForImageClassification", name, _images(), GELUActivation, nn.Linear)


def resnet() -> None:
    name = "microsoft/resnet-50"
    _pretrained("AutoModelForImageClassification", name, _images(), nn.ReLU, nn.Linear, dim=1)


def _stack(**options: Any) -> nn.Module:
    return nn.Sequential(kg.GPLinear(64, 64, **options), kg.GPLinear(64, 10, **options))


def serving() -> None:
    """A [64, 64, 10] model, frozen and in onnxruntime."""
    x, settings = torch.randn(256, 64), onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    mlp = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    one_row = {"MLP": functools.partial(mlp, x[:1])}
    for kernel in ("cauchy", "fitted"):
        for tied in (False, True):
            model, name = _stack(kernel=kernel, tied=tied), kernel + ", tied" * tied
            with tempfile.TemporaryDirectory() as folder:
                kg.export_onnx(model, x, path := Path(folder, "model.onnx"))
                session = onnxruntime.InferenceSession(path, settings)
            frozen = kg.freeze(model)
            exported = functools.partial(session.run, None, {"x": x.numpy()})
            with torch.no_grad():
                compare(
                    f"{name}, 256 rows", {"frozen": functools.partial(frozen, x), "ONNX": exported}
                )
            one_row[name] = functools.partial(frozen, x[:1])
    with torch.no_grad():
        compare("frozen, one row", one_row, 31)


PARTS = {part.__name__: part for part in (distilgpt2, vit, resnet, serving)}

if __name__ == "__main__":
    run_parts(PARTS, __doc__)
