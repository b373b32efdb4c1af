"""The coordinator's choices for a study: thresholds, grades, and what may be scored again."""

import numpy as np
import pytest

from support.samples import make_plan_keys
from wardround_common import metrics
from wardround_common.errors import ConfigError
from wardround_common.plan import make_plan
from wardround_common.protocol import aggregation
from wardround_server.aggregation.cell_suppression import can_rescore, select_rescored_groups
from wardround_server.storage.schema import GroupCounts, SiteCounts
from wardround_server.workflow.evidence import assign_grades, check_study_options, select_cutoff_bin


def make_counts(suppressed):
    groups = (GroupCounts(classes=(0, 1), correct=9),)
    confusion = np.zeros((2, 2), np.int64)
    return SiteCounts(classes=(0, 1), confusion=confusion, suppressed=suppressed, groups=groups)


def make_groups(*partition):
    return [aggregation.TestGroup(classes=classes, published=classes) for classes in partition]


@pytest.mark.parametrize(("target", "expected"), [(0.5, 200), (0.9, 150), (0.91, 100), (1, 100)])
def test_select_cutoff_bin_returns_highest_that_reaches_target(target, expected):
    histogram = np.bincount([100, 150, 200], [1, 4, 5], metrics.SCORE_BINS)
    assert select_cutoff_bin(histogram, target) == expected


@pytest.mark.parametrize(
    ("classes", "expected"),
    [(["isup 2", "isup 10", "isup 0"], (1, 2, 0)), (["none", "mild", "grade 3"], (0, 1, 2))],
)
def test_assign_grades_ranks_by_number_or_else_by_plan(classes, expected):
    plan = make_plan(make_plan_keys(("north", classes), ordinal=True))
    assert assign_grades(plan, classes) == expected


def test_assign_grades_follows_top_level_classes():
    plan = make_plan(make_plan_keys(("north", "cab"), classes=list("abc"), ordinal=True))
    assert assign_grades(plan, "cab") == (2, 0, 1)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"target_sensitivity": {"melanomma": 0.9}}, "'melanomma', which is not a class"),
        ({"subgroups": ["scanner"]}, "'scanner' needs its values or band edges"),
    ],
)
def test_check_study_options_refuses_what_cannot_be_measured(keys, message):
    with pytest.raises(ConfigError, match=message):
        check_study_options(make_plan(make_plan_keys(("north", ["melanoma", "nevus"]), **keys)))


@pytest.mark.parametrize(
    ("suppressed", "partition", "small", "expected"),
    [
        ((), [(0,), (1,)], set(), True),
        ((0, 1), [(0, 1)], {0}, True),
        ((0, 1), [(0,), (1,)], set(), False),
        ((), [(0, 1)], {0}, False),
    ],
)
def test_can_rescore_is_false_if_difference_exposes_small_cell(
    suppressed, partition, small, expected
):
    assert can_rescore(make_counts(suppressed), make_groups(*partition), small) is expected


def test_plan_rescored_groups_publishes_no_row_of_group_that_hid_a_cell():
    groups = select_rescored_groups([make_counts((0,))], make_groups((0, 1), (2,)))
    assert [group.published for group in groups] == [(), (2,)]
