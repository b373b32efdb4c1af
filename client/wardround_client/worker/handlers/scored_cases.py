"""A model's predictions on the site's test cases, divided into the cells that may be disclosed."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from wardround_client.errors import SiteError
from wardround_client.privacy.small_cells import partition_group
from wardround_client.readers.case import Case
from wardround_client.worker.handlers.context import JobContext
from wardround_common import metrics
from wardround_common.evidence.predictions import Mask, Predictions
from wardround_common.models.encoder_spec import EncoderRef
from wardround_common.models.head import Head
from wardround_common.protocol.aggregation import Scope, TestGroup
from wardround_common.protocol.evaluation import GroupScores


@dataclass(frozen=True)
class ScoredCases:
    cases: list[Case]
    predictions: Predictions
    groups: tuple[TestGroup, ...]
    is_counted: Mask
    """Whether the case counts toward its group's total, which too small a group lacks."""
    is_pooled: Mask
    """Whether it enters the masked sums."""
    is_published: Mask
    """Whether it is in a confusion row that the site returns unmasked."""

    @classmethod
    def compute(cls, encoder: EncoderRef, head: Head, scope: Scope, context: JobContext) -> Self:
        data, indices = context.data, [class_ref.index for class_ref in scope.evaluation]
        grouped = sorted(index for group in scope.groups for index in group.classes)
        if not indices or grouped != sorted(indices):
            raise SiteError("request", "The test groups must contain each requested class once.")
        splits = data.catalog.get_splits(scope.evaluation, "test")
        features = data.embed_split(encoder, scope.evaluation, "test", context.reporter)
        cases = [case for split in splits for case in split.cases]
        predictions = Predictions.create(
            np.concatenate([head.compute_logits(rows) for rows in features]),
            np.repeat(indices, [len(split) for split in splits]),
            [case.unit for case in cases],
        )
        patients = {
            index: [case.unit for case in split.cases]
            for index, split in zip(indices, splits, strict=True)
        }
        is_counted, is_pooled, is_published = np.zeros((3, len(cases)), np.bool_)
        for group in scope.groups:
            in_cell = partition_group(group, patients, data.config.evaluation_floor)
            if in_cell is not None:
                is_counted |= np.isin(predictions.labels, group.classes)
                for index, mask in in_cell.items():
                    is_pooled[predictions.labels == index] = mask & group.is_pooled
                    is_published[predictions.labels == index] = mask & (index in group.published)
        return cls(cases, predictions, scope.groups, is_counted, is_pooled, is_published)

    def count_groups(self) -> tuple[GroupScores, ...]:
        return tuple(map(self._count_group, self.groups))

    def _count_group(self, group: TestGroup) -> GroupScores:
        predictions = self.predictions
        in_group = self.is_counted & np.isin(predictions.labels, group.classes)
        if not in_group.any():
            return GroupScores(correct=None, confusion=np.zeros((0, 0), np.int64))
        rows = [
            metrics.count_predictions(
                predictions.logits[self.is_published & (predictions.labels == index)]
            )
            for index in group.published
        ]
        return GroupScores(
            correct=int(predictions.is_correct[in_group].sum()),
            confusion=np.array(rows, np.int64).reshape(-1, predictions.class_count),
        )
