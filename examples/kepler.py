"""From eight planets to Kepler's third law, and the length of a year with its standard error."""

import numpy as np

import kstgp_fast as kg

DISTANCES = [0.387, 0.723, 1.0, 1.524, 5.203, 9.537, 19.19, 30.07]  # in astronomical units
PERIODS = [87.97, 224.7, 365.26, 686.98, 4332.6, 10759, 30687, 60190]  # in days


def main() -> tuple[float, float]:
    result = kg.explain.find_formula(
        np.array(DISTANCES), np.array(PERIODS), feature_names=["distance"], random_state=0
    )
    print(result)
    ((year, error),) = result.constants
    ceres = result.predict([[2.77]])[0]
    print(f"Ceres, at 2.77 units, should take {ceres:.1f} ± {ceres * error / year:.1f} days.")
    return year, error


if __name__ == "__main__":
    main()
