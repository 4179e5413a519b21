"""A table with every kind of column, and a known target."""

import numpy as np
import pandas as pd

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
