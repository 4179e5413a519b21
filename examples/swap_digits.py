"""Swaps the nn.Linear layers of a [64, 32, 10] MLP for curves, and trains it on 8 x 8 digits."""

import argparse

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import kstgp_fast as kg


def accuracy(model: nn.Module, optimizer: torch.optim.Optimizer, epochs: int, decay: bool) -> float:
    """Trains on 75% of the digits, and scores the rest."""
    pixels, labels = load_digits(return_X_y=True)
    parts = train_test_split(pixels / 16, labels, stratify=labels, random_state=0)
    x, x_test = (torch.tensor(part, dtype=torch.float32) for part in parts[:2])
    y, y_test = map(torch.tensor, parts[2:])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        if decay:
            schedule.step()
    return (model(x_test).argmax(1) == y_test).float().mean().item()


def main(epochs: int = 30, seed: int = 0) -> float:
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    print("swapped layers", kg.swap(model, nn.Linear))
    optimizer = torch.optim.AdamW(kg.parameter_groups(model, lr=0.03, weight_decay=0.1))
    score = accuracy(model, optimizer, epochs, decay=True)
    print(f"test accuracy {score:.1%}")
    return score


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    main(parser.parse_args().epochs)
