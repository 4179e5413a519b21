"""Fine-tunes only the activations of distilgpt2, and plots what they became.

It needs transformers and matplotlib, and downloads the model. The text is Python's own reference
manual, which comes with Python.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from matplotlib.figure import Figure
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import kstgp_fast as kg

MODEL, TOKENS, BATCH = "distilbert/distilgpt2", 64, 4


def plot(activations: list[kg.GPActivation], path: Path) -> None:
    """For each block, the channels whose curves moved most, beside the original function."""
    x = torch.linspace(-4, 4, 201)
    original = nn.functional.gelu(x, approximate="tanh")
    figure = Figure((2.2 * len(activations), 2.6), layout="constrained")
    axes = figure.subplots(1, len(activations), sharey=True)
    for block, (axis, layer) in enumerate(zip(axes, activations, strict=True)):
        with torch.no_grad():
            curves = layer(x[:, None].expand(-1, layer.num_features))
        moved = (curves - original[:, None]).abs().amax(0).topk(12).indices
        axis.plot(x, curves[:, moved], color="tab:blue", linewidth=0.7, alpha=0.6)
        axis.plot(x, original, "k--", linewidth=1, label="GELU")
        axis.set(title=f"block {block}", xlabel="input")
    axes[0].legend(frameon=False)
    figure.savefig(path, dpi=120)


def main(folder: Path = Path(), steps: int = 60) -> tuple[float, float]:
    """Returns the held-out loss before and after."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False)
    text = " ".join(" ".join(topics.values()).split())[:200_000]
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False)["input_ids"])
    rows = tokens[: len(tokens) // TOKENS * TOKENS].view(-1, TOKENS)
    held_out, training = rows[-2 * BATCH :], rows[: -2 * BATCH]

    def held_out_loss() -> float:
        with torch.no_grad():
            return model(held_out, labels=held_out).loss.item()

    example = {"input_ids": held_out[:1]}
    names = kg.swap(model, "*.mlp.act", example=example)
    before = held_out_loss()
    optimizer = torch.optim.Adam(kg.parameter_groups(model, lr=3e-3))
    for _ in range(steps):
        batch = training[torch.randint(len(training), (BATCH,))]
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    after = held_out_loss()
    print(f"held-out loss {before:.3f} before and {after:.3f} after {steps} steps")
    plot([model.get_submodule(name) for name in names], folder / "activations.png")
    return before, after


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    main(steps=parser.parse_args().steps)
