"""Runs with a class that is rare at one site, and with a class that the plan drops."""

import pytest

from wardround_common.errors import ConfigError

FROZEN = {"method": "frozen"}


def test_rare_class_joins_with_its_first_supplier_and_is_evaluated_everywhere(hospitals):
    hospitals.remove_images("a", 28)
    results = hospitals.run(
        ("north", ""), ("south", "ab"), classes=list("abc"), refresh=False, **FROZEN
    )
    assert [entry.classes for entry in hospitals.ledger.read_tasks()] == [("b", "c"), tuple("bca")]
    assert hospitals.training_counts == [60, 30, 30]
    assert results.per_site["north"].per_class["a"].test_images == 6
    assert hospitals.has_event("'a' joins the model with task 2, at south")


def test_dropped_class_leaves_model_with_next_task_and_cannot_return(hospitals):
    hospitals.run(("north", "abc"), **FROZEN)
    tasks = (("north", "abc"), ("south", "d"))
    results = hospitals.run(*tasks, retired={"north"}, drop_classes=["a"], **FROZEN)
    before, after = hospitals.ledger.read_tasks()
    assert (before.classes, results.classes) == (tuple("abc"), tuple("bcd"))
    assert (after.knowledge.means[:2] == before.knowledge.means[1:]).all()
    assert results.retired_sites == ["north"]
    with pytest.raises(ConfigError, match="already dropped a"):
        hospitals.run(*tasks, retired={"north"}, **FROZEN)
