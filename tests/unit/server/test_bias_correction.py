"""Where a head's boundaries lie."""

import numpy as np
import pytest

from wardround_common.models.head import Head
from wardround_server.head.bias_correction import fit_bias_shifts


def make_halfway_head(means):
    """LDA for features that are white within each class."""
    means = np.array(means, float)
    return Head(weight=means, bias=-(means**2).sum(axis=1) / 2)


def correct_biases(head, groups):
    logits = map(head.compute_logits, groups)
    margins = np.stack([values[:, [label]] - values for label, values in enumerate(logits)])
    shifts = fit_bias_shifts(margins.mean(axis=1), margins.var(axis=1))
    return Head(weight=head.weight, bias=head.bias + shifts)


@pytest.mark.parametrize(
    ("spreads", "expected"),
    [((1, 1), 5), ((0.5, 1.5), 2.75), ((1.5, 0.5), 7.25), ((0, 1), 1.03), ((0, 0), 5)],
)
def test_boundary_moves_toward_tighter_class(spreads, expected):
    groups = [mean + s * np.array([[-1.0], [1]]) for mean, s in zip((0, 10), spreads, strict=True)]
    head = correct_biases(make_halfway_head([[0], [10]]), groups)
    boundary = -np.diff(head.bias)[0] / np.diff(head.weight[:, 0])[0]
    assert boundary == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("seed", range(5))
def test_correction_reduces_errors_for_unequal_spreads(seed):
    rng = np.random.default_rng(seed)
    means, spreads = 4 * np.eye(5), rng.permutation([0.3, 0.6, 1, 1.4, 1.8])
    train, test = (
        means[:, None] + spreads[:, None, None] * rng.normal(size=(5, 2000, 5)) for _ in range(2)
    )
    head = make_halfway_head(means)
    plain_errors, corrected_errors = (
        sum((h.compute_logits(group).argmax(axis=1) != c).sum() for c, group in enumerate(test))
        for h in (head, correct_biases(head, train))
    )
    assert corrected_errors < 0.8 * plain_errors
