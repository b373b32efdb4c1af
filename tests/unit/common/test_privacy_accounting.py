import pytest
from dp_accounting import GaussianDpEvent
from dp_accounting.pld import PLDAccountant

from wardround_common.privacy_accounting import DELTA, compute_cost, compute_epsilon


@pytest.mark.parametrize(("epsilon", "noise_std"), [(1, 3.7306), (8, 0.6002)])
def test_compute_cost_known_epsilon_matches_analytic_gaussian(epsilon, noise_std):
    assert compute_cost(epsilon) ** -0.5 == pytest.approx(noise_std, abs=1e-4)


@pytest.mark.parametrize("epsilon", [0.1, 8, 100])
def test_compute_epsilon_of_computed_cost_returns_epsilon(epsilon):
    assert compute_epsilon(compute_cost(epsilon)) == epsilon


def test_compute_epsilon_zero_cost_returns_zero():
    assert compute_epsilon(0) == 0


def test_compute_epsilon_summed_costs_matches_numerical_composition():
    costs = [0.05, 0.3, 1.2]
    accountant = PLDAccountant(value_discretization_interval=1e-3)
    for cost in costs:
        accountant.compose(GaussianDpEvent(cost**-0.5))
    assert compute_epsilon(sum(costs)) == pytest.approx(accountant.get_epsilon(DELTA), abs=1e-2)
