"""A transformer block whose feed-forward part is two layers of curves. It learns to sort."""

import argparse

import torch
from torch import Tensor, nn

import kstgp_fast as kg

TOKENS, LENGTH, WIDTH = 8, 6, 32


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, 4, batch_first=True)
        # The curves are the nonlinearity. After a LayerNorm, (-2, 2) covers most values.
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            kg.GPLinear(width, width, domain=(-2, 2)),
            kg.GPLinear(width, width, domain=(-2, 2)),
        )

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        x = x + self.attention(normed, normed, normed, need_weights=False)[0]
        return x + self.feed_forward(x)


class Sorter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(TOKENS, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.block, self.head = Block(WIDTH), nn.Linear(WIDTH, TOKENS)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.block(self.tokens(tokens) + self.positions))


def main(steps: int = 600) -> float:
    torch.manual_seed(0)
    model = Sorter()
    optimizer = torch.optim.AdamW(kg.parameter_groups(model, lr=0.01))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        tokens = torch.randint(TOKENS, (64, LENGTH))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens).mT, tokens.sort().values).backward()
        optimizer.step()
        schedule.step()
    tokens = torch.randint(TOKENS, (1000, LENGTH))
    score = (kg.freeze(model)(tokens).argmax(-1) == tokens.sort().values).float().mean().item()
    print(f"{score:.1%} of the places are right")
    return score


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    main(parser.parse_args().steps)
