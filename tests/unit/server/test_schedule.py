"""How a plan's tasks are matched to the ledger, and resolved from the sites' inventories."""

import pytest

from support.samples import make_plan_keys
from wardround_common.errors import ConfigError, DataError
from wardround_common.plan import make_plan
from wardround_common.protocol.inventory import ClassInventory
from wardround_common.protocol.messages import InventoryReply
from wardround_server.aggregation.data_inventory import DataInventory
from wardround_server.storage.schema import Rejection, Setup, TaskEntry, TaskKey
from wardround_server.workflow.schedule import Schedule
from wardround_server.workflow.task_resolution import resolve_tasks

# Training images by site and class. A class with 0 is present, but below the floor.
DATA = {"n": {"a": 20, "b": 20}, "s": {"a": 10, "b": 10, "c": 10}, "tiny": {"a": 0, "d": 0}}


def resolve_plan(*tasks, data=DATA, previous=None, committed_count=0, skipped=(), **keys):
    """Resolve a plan, of which the first `committed_count` tasks of `previous` are committed."""
    plan = make_plan(make_plan_keys(*tasks, **keys))
    committed = previous.plan.tasks[:committed_count] if previous else ()
    setup = Setup.model_construct(
        postponed=previous.postponed if previous else (),
        skipped=[Rejection.model_construct(key=TaskKey(site=site, index=0)) for site in skipped],
    )
    entries = [TaskEntry.model_construct(task=task) for task in committed]
    schedule = Schedule.from_ledger(plan, setup, entries, retired=())
    classes = {
        (site, name): ClassInventory.model_construct(
            train=count, withheld=None if count else "below-floor", held_back=False
        )
        for site, counts in data.items()
        for name, count in counts.items()
    }
    replies = dict.fromkeys(data, InventoryReply.model_construct(floor=10))
    return resolve_tasks(schedule, DataInventory(schedule.to_plan(), replies, classes))


def format_tasks(resolution):
    return " ".join(f"{task.site}:{''.join(task.classes)}" for task in resolution.plan.tasks)


def test_task_without_classes_takes_those_that_its_site_has():
    resolution = resolve_plan(("n", ""), ("s", ""), classes=list("cbx"))
    assert format_tasks(resolution) == "n:b s:cb"
    assert resolution.warnings == (
        "The class 'x' is not in the model, as no site can supply it yet.",
    )


def test_committed_task_keeps_its_classes_when_its_site_gains_one():
    tasks, keys = (("n", ""), ("s", "")), {"classes": list("abc")}
    data = {**DATA, "n": DATA["s"]}
    resumed = resolve_plan(
        *tasks, data=data, previous=resolve_plan(*tasks, **keys), committed_count=1, **keys
    )
    assert format_tasks(resumed) == "n:ab s:abc"


@pytest.mark.parametrize("committed_count", [1, 2])
def test_task_that_supplies_nothing_is_postponed_and_stays_so_on_resume(committed_count):
    tasks = (("tiny", "a"), ("n", "ab"), ("s", "c"))
    first = resolve_plan(*tasks)
    data = {**DATA, "tiny": {"a": 50}}
    resumed = resolve_plan(*tasks, data=data, previous=first, committed_count=committed_count)
    assert format_tasks(first) == format_tasks(resumed) == "n:ab tiny:a s:c"


@pytest.mark.parametrize("committed_count", range(4))
def test_automatic_order_is_by_visit_then_classes_wherever_the_run_resumes(committed_count):
    tasks, keys = (("tiny", "a"), ("n", "ab"), ("n", "a"), ("s", "abc")), {"task_order": "auto"}
    first = resolve_plan(*tasks, **keys)
    resumed = resolve_plan(*tasks, previous=first, committed_count=committed_count, **keys)
    assert format_tasks(resumed) == "s:abc n:ab n:a tiny:a"


def test_reordered_committed_tasks_are_refused():
    first = resolve_plan(("n", "ab"), ("s", "c"))
    with pytest.raises(ConfigError, match=r"task 1 was n \(a, b\) and is now s \(c\)"):
        resolve_plan(("s", "c"), ("n", "ab"), previous=first, committed_count=2)


def test_skipped_task_is_left_out_with_the_task_that_needs_its_class():
    resolution = resolve_plan(("s", "b"), ("n", "a"), ("tiny", "a"), ("n", "b"), skipped=["n"])
    assert format_tasks(resolution) == "s:b n:b"
    assert "The task at tiny is left out" in resolution.warnings[0]


def test_plan_that_data_cannot_serve_lists_every_problem():
    with pytest.raises(DataError) as error:
        resolve_plan(("n", "ax"), ("tiny", "dy"), ("s", ""), classes=["z"])
    expected = ("no images of class 'x'", "no images of class 'y'", "none of the plan's", "'d' is")
    assert [text for text in expected if text not in str(error.value)] == []
