"""Membership inference against a head, measured from histograms that sites can sum.

Each attack scores an image of a known class, higher for a likelier training image. Training images
are the members and validation images the non-members.
"""

import numpy as np
import scipy

from wardround_common import metrics
from wardround_common.arrays import Floats, Integers

# In standard deviations of the members' scores.
_BIN_EDGES = np.linspace(-3, 3, 31)
HISTOGRAM_SHAPE = (2, 2, len(_BIN_EDGES) + 1)
"""(attacks, non-members/members, bins)"""


def compute_attack_scores(logits: Floats, label: int, mean_logits: Floats) -> Floats:
    """Return (attacks, images): the margin, and the proximity to the members' `mean_logits`."""
    other_logits = np.delete(logits, label, axis=1)
    margins = logits[:, label] - scipy.special.logsumexp(other_logits, axis=1)
    return np.stack([margins, -(logits - mean_logits).std(axis=1)])


def compute_histograms(member_logits: Floats, non_member_logits: Floats, label: int) -> Integers:
    """Bin the attacks' scores on the images of class `label`, in HISTOGRAM_SHAPE."""
    mean_logits = member_logits.mean(axis=0)
    non_members, members = (
        compute_attack_scores(logits, label, mean_logits)
        for logits in (non_member_logits, member_logits)
    )
    histograms = np.zeros(HISTOGRAM_SHAPE, np.int64)
    for attack, member_scores in enumerate(members):
        # Standardised at each site, so that differences between sites do not blur the sum.
        edges = member_scores.mean() + member_scores.std() * _BIN_EDGES
        for is_member, scores in enumerate((non_members[attack], member_scores)):
            bins = np.searchsorted(edges, scores)
            histograms[attack, is_member] = np.bincount(bins, minlength=HISTOGRAM_SHAPE[-1])
    return histograms


def compute_membership_auc(histograms: Integers) -> float | None:
    """Return the stronger attack's mean AUC over the audited classes of (classes, ...) counts."""
    audited = histograms[histograms.any(axis=(1, 2, 3))]
    aucs = (metrics.compute_mean(map(metrics.compute_auroc, a)) for a in audited.swapaxes(0, 1))
    return max((auc for auc in aucs if auc is not None), default=None)
