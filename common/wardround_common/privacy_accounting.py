"""Conversion between epsilon and the additive cost of Gaussian mechanisms.

The cost of a Gaussian mechanism is (L2 sensitivity / noise standard deviation)². Mechanisms that
run in sequence are together exactly as private as one whose cost is the sum of theirs.
"""

import math
from functools import lru_cache

DELTA = 1e-5


@lru_cache(maxsize=16)
def compute_cost(epsilon: float) -> float:
    """Compute the largest total cost that is (`epsilon`, DELTA)-differentially private."""
    # The import takes a second, which runs without epsilon should not pay.
    from dp_accounting import gaussian_mechanism

    return float(gaussian_mechanism.get_sigma_gaussian(epsilon, DELTA) ** -2)


def compute_epsilon(cost: float) -> float:
    """Compute the epsilon at DELTA of a total `cost`, rounded to 6 decimal places."""
    if not cost:
        return 0.0
    from dp_accounting import gaussian_mechanism

    return round(float(gaussian_mechanism.get_epsilon_gaussian(1 / math.sqrt(cost), DELTA)), 6)
