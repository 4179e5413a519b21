"""A table with every kind of column and a known target, and importance by its definition."""

import numpy as np
import pandas as pd
import torch

HUES = {"blue": -2.0, "green": 2.0, "red": 0.0}
GAP = 3.0


def mixed(rows=300):
    generator = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "hue": generator.choice(list(HUES), rows),
            "dose": np.where(generator.random(rows) < 0.2, np.nan, generator.uniform(0, 50, rows)),
            "smoker": generator.random(rows) < 0.3,
            "income": np.exp(generator.normal(10, 1, rows)),
        }
    )
    dose = np.sin(table["dose"] / 10).fillna(GAP)
    return table, table["hue"].map(HUES) + dose + table["smoker"] + np.log(table["income"]) / 2


@torch.no_grad()
def contributions(network, rows):
    """Each score less its mean over eight quantiles of a feature, ``(features, rows, outputs)``."""
    found = []
    for feature, column in enumerate(rows.T):
        tried = np.tile(rows, (8, 1, 1))
        values = np.quantile(column, (np.arange(8) + 0.5) / 8, method="inverted_cdf")
        tried[..., feature] = values[:, None]
        change = network(torch.tensor(rows)) - network(torch.tensor(tried)).mean(0)
        found.append(change - change.mean(0))
    return np.array(found)
