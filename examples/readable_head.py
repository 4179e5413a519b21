"""A KSTNetwork as the head of a convolutional network: is a digit even?

The trunk makes six features. The head is a few curves of them, which can be pruned and read.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

import kstgp_fast as kg


def main(epochs: int = 15) -> float:
    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    images = torch.tensor(pixels / 8 - 1, dtype=torch.float32).view(-1, 1, 8, 8)
    even = torch.tensor(digits % 2 == 0, dtype=torch.float32)[:, None]
    train, test = torch.randperm(len(images)).split(1400)

    trunk = nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.GELU(), nn.Conv2d(8, 16, 3), nn.GELU()),
        *(nn.Flatten(), nn.Linear(256, 6), nn.Tanh()),  # Tanh keeps the features in the domain.
    )
    # Few points keep the curves plain.
    head = kg.KSTNetwork(6, repetitions=1, num_points=4)
    groups = [{"params": trunk.parameters(), "lr": 0.003}, *kg.parameter_groups(head, lr=0.01)]
    optimizer = torch.optim.Adam(groups)
    for _ in range(epochs):
        for rows in train[torch.randperm(len(train))].split(64):
            optimizer.zero_grad()
            scores = head(trunk(images[rows]))
            nn.functional.binary_cross_entropy_with_logits(scores, even[rows]).backward()
            optimizer.step()

    with torch.no_grad():
        features = trunk(images)
        report = kg.prune(head, features[train], threshold=0.05)
        print(f"pruned: {report}")
        # Each feature alone, with the others at their mean.
        kept, places = features[:, report.kept_inputs], torch.linspace(-1, 1, 5)
        for column, feature in enumerate(report.kept_inputs):
            probe = kept[train].mean(0).repeat(len(places), 1)
            probe[:, column] = places
            curve = " ".join(f"{score:+6.2f}" for score in head(probe)[:, 0])
            print(f"feature {feature} (weight {report.scores[0][feature]:.2f}), -1 to 1: {curve}")
        score = ((head(kept[test]) > 0) == even[test]).float().mean().item()
    print(f"test accuracy {score:.1%}")
    return score


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=15)
    main(parser.parse_args().epochs)
