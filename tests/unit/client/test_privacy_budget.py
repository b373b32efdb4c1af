import secrets

import pytest

from wardround_client.differential_privacy.budget import PrivacyBudget
from wardround_common.privacy_accounting import compute_cost, compute_epsilon


@pytest.fixture
def path(tmp_path):
    return tmp_path / "budget.sqlite"


def make_release(path, key, split="train", epsilon=8, share=1):
    """Open the budget anew, as a restarted site does."""
    return PrivacyBudget(path).get_or_release(
        key, split, epsilon, share, lambda _: secrets.token_bytes()
    )


def test_get_spent_epsilon_no_release_returns_zero_without_a_file(path):
    assert PrivacyBudget(path).get_spent_epsilon() == 0
    assert not path.exists()


def test_get_or_release_repeated_key_returns_same_bytes_without_charge(path):
    assert make_release(path, "a", share=0.5) == make_release(path, "a", share=0.5)
    assert PrivacyBudget(path).get_spent_epsilon() == compute_epsilon(compute_cost(8) / 2)


def test_get_or_release_equal_shares_spend_exactly_epsilon(path):
    costs = []
    for remaining_count in (3, 2, 1):
        PrivacyBudget(path).get_or_release(
            str(remaining_count), "train", 8, 1 / remaining_count, lambda c: costs.append(c) or b""
        )
    assert costs == pytest.approx([compute_cost(8) / 3] * 3)
    assert PrivacyBudget(path).get_spent_epsilon() == 8


def test_get_or_release_exhausted_budget_returns_only_stored_releases(path):
    stored = make_release(path, "a")
    assert make_release(path, "b") is None
    assert make_release(path, "b", epsilon=4) is None
    assert make_release(path, "a") == stored


def test_get_or_release_raised_epsilon_spends_the_difference(path):
    make_release(path, "a", epsilon=4)
    assert make_release(path, "b", epsilon=8)
    assert PrivacyBudget(path).get_spent_epsilon() == 8


def test_get_spent_epsilon_several_splits_returns_the_maximum(path):
    make_release(path, "a", "train", epsilon=4)
    make_release(path, "b", "test", epsilon=2)
    assert PrivacyBudget(path).get_spent_epsilon() == 4


def test_get_or_release_failing_mechanism_charges_nothing(path):
    with pytest.raises(ZeroDivisionError):
        PrivacyBudget(path).get_or_release("a", "train", 8, 1, lambda cost: cost / 0)
    assert PrivacyBudget(path).get_spent_epsilon() == 0


def test_get_or_release_concurrent_spending_never_exceeds_epsilon(path):
    def release_concurrently(_):
        return make_release(path, "other")

    assert PrivacyBudget(path).get_or_release("a", "train", 8, 1, release_concurrently) is None
    assert PrivacyBudget(path).get_spent_epsilon() == 8


def test_claim_patients_second_split_excludes_pinned_patient(path):
    assert PrivacyBudget(path).claim_patients(["alice", "bob"], "train") == {"alice", "bob"}
    assert PrivacyBudget(path).claim_patients(["bob", "carol"], "test") == {"carol"}
    assert PrivacyBudget(path).claim_patients(["bob", "carol"], "train") == {"bob"}
    assert b"alice" not in path.read_bytes()
