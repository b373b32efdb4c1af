"""Classes that no site supplies any longer, as after a site retires.

Only the previous model remains of them: its head, and their quantised means. The encoder must be
the previous one.
"""

from dataclasses import dataclass, replace

import numpy as np

from wardround_common.arrays import Integers
from wardround_common.models.head import Head
from wardround_common.task_types import PRESENT
from wardround_server.head.secure_solve import CoarseMoments
from wardround_server.storage.schema import FindingThreshold, TaskEntry


@dataclass(frozen=True)
class CarriedClasses:
    indices: Integers
    previous: TaskEntry

    def fill_moments(self, moments: CoarseMoments) -> CoarseMoments:
        """Add the carried classes' means."""
        means, errors, old = moments.means.copy(), moments.mean_errors.copy(), self.previous
        if old.knowledge.means is not None:
            means[self.indices] = old.knowledge.means[self.indices]
        if old.knowledge.mean_errors is not None and old.reference:
            ratio = np.mean((old.reference.scale / moments.scale) ** 2)
            errors[self.indices] = old.knowledge.mean_errors[self.indices] * ratio
        return replace(moments, means=means, mean_errors=errors)

    def with_previous_scale(self, moments: CoarseMoments) -> CoarseMoments:
        """A feature that is constant in the supplied classes may vary in the carried ones."""
        old = self.previous.reference
        return replace(moments, scale=np.maximum(moments.scale, old.scale)) if old else moments

    def list_thresholds(self) -> dict[str, FindingThreshold]:
        """Return the previous threshold of each finding that has a carried class."""
        names = (self.previous.classes[index | PRESENT] for index in self.indices)
        return {name: self.previous.thresholds[name] for name in names}

    def restore_rows(self, head: Head) -> Head:
        """Replace the carried classes' rows by the previous head's, and both rows of a finding."""
        weight, bias, old = head.weight.copy(), head.bias.copy(), self.previous.uncalibrated_head
        rows = (
            np.append(self.indices, self.indices ^ 1) if self.previous.thresholds else self.indices
        )
        weight[rows], bias[rows] = old.weight[rows], old.bias[rows]
        return Head(weight=weight, bias=bias)

    def adjust_head(self, head: Head) -> Head:
        """Give each carried class its previous logit, relative to the mean of the old classes.

        The previous head had their exact means, which `head` lacks.
        """
        old, rows = self.previous.uncalibrated_head, self.indices
        # A head without shrinkage is an approximation, whose logits have another scale.
        anchors = np.arange(len(old.bias)) if self.previous.shrinkage else rows
        weight, bias = head.weight.copy(), head.bias.copy()
        weight[rows] = old.weight[rows] + (head.weight[anchors] - old.weight[anchors]).mean(axis=0)
        bias[rows] = old.bias[rows] + (head.bias[anchors] - old.bias[anchors]).mean()
        return Head(weight=weight, bias=bias)
