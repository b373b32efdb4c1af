"""The plan files in plans/."""

from pathlib import Path

import pytest

from support.samples import run_simulation, write_classes
from wardround_common.plan import make_plan, read_plan_file

PLANS = Path(__file__).parents[2] / "plans"


@pytest.mark.parametrize(
    ("method", "head", "terms"),
    [
        ("generative-kd", "ncm", {"triplet", "attention", "covariance", "distance"}),
        ("mutual-distillation", "softmax", {"new", "mutual", "old", "soft"}),
    ],
)
def test_paper_plan_with_single_class_tasks_uses_only_paper_loss_terms(
    images, tmp_path, method, head, terms
):
    plan = PLANS / f"{method}-paper.toml"
    results = run_simulation(images, tmp_path, plan=plan, tasks="a/b/c").results
    settings = results.settings
    assert (settings.method, settings.head) == (method, head)
    assert (settings.refresh, settings.gate) == (False, False)
    assert [set(task.losses[0]) for task in results.tasks[1:]] == [terms] * 2


@pytest.mark.parametrize(
    ("name", "sizes"), [("octmnist", [2, 1, 1]), ("pathmnist", [3, 3, 3]), ("cifar10", [4, 3, 3])]
)
def test_paper_split_plan_equals_base_plan_plus_tasks(name, sizes):
    keys = read_plan_file(PLANS / f"{name}-paper.toml")
    plan = make_plan(keys)
    assert [len(task.classes) for task in plan.tasks] == sizes
    assert len(plan.list_classes(3)) == sum(sizes)
    del keys["task"]
    assert keys == read_plan_file(PLANS / "generative-kd-paper.toml")


def test_modalities_plan_separates_normal_classes_by_domain(tmp_path):
    plan = PLANS / "modalities.toml"
    sites = {
        task["site"]: write_classes(tmp_path / task["site"], task["classes"], seed=task["site"])
        for task in read_plan_file(plan)["task"]
    }
    classes = run_simulation(None, tmp_path / "run", plan=plan, sites=sites).results.classes
    assert {"chest:normal", "oct:normal", "retina:0"} < set(classes)
