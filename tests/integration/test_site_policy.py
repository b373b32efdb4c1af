"""A deployment's rules, with sites that are called directly."""

import shutil

import pytest

from support.in_process_federation import NORTH, SOUTH, RunWaitingError
from wardround_client.readers.case import Case
from wardround_client.readers.splits import assign_hash_splits
from wardround_common.errors import WardroundError
from wardround_common.protocol import commands
from wardround_server.transport import site_client

FROZEN = {"method": "frozen"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"methods": ["frozen"]}, "does not allow 'mutual-distillation'"),
        ({"max_model_mb": 0.5}, "over its max_model_mb of 0.5"),
        ({"max_job_hours": 1e-9}, "past its max_job_hours"),
        ({"floor": 31}, "'c' is only evaluated, .* no other task supplies it"),
    ],
)
def test_site_setting_that_forbids_plan_stops_run_before_training(hospitals, settings, message):
    hospitals.configure("south", **settings)
    with pytest.raises(WardroundError, match=f"ite south.*{message}"):
        hospitals.run(NORTH, SOUTH)
    assert not any("training" in step for step in hospitals.callback.steps)


def test_class_under_floor_is_only_evaluated_and_reported_at_both_ends(hospitals, caplog):
    caplog.set_level("INFO", "wardround_client")
    hospitals.remove_images("b", 21)
    results = hospitals.run(SOUTH, NORTH, **FROZEN)
    assert hospitals.training_counts == [30, 30, 30]
    assert results.per_site["north"].per_class["b"].test_images == 6
    assert hospitals.has_event("At site north, the class 'b' is only evaluated, as it has fewer")
    assert "The class 'b' is only evaluated" in caplog.text


def test_evaluate_only_site_is_asked_for_test_scores_alone(hospitals):
    hospitals.configure("south", evaluate_only=True)
    results = hospitals.run(NORTH, ("south", "ab"))
    assert results.external.per_site["south"].test_images == 12
    audit = hospitals.sites["south"].audit.read_text()
    assert '"score reply"' in audit
    kinds = ("train", "validate", "coarse-moments", "rotated-moments", "head")
    assert not any(f'"{kind}"' in audit for kind in kinds)


class TestStoredStatistics:
    @pytest.fixture
    def resume(self, hospitals, caplog):
        """Run south's task, and return whether north had to read its training images again."""

        def run_second_task():
            caplog.clear()
            hospitals.run(NORTH, ("south", "c"), refresh=False, **FROZEN)
            return "Storing the statistics of class 'a'" in caplog.text

        caplog.set_level("INFO", "wardround_client")
        hospitals.run(NORTH, refresh=False, **FROZEN)
        return run_second_task

    def test_store_outlives_cache(self, hospitals, resume):
        shutil.rmtree(hospitals.sites["north"].cache)
        assert not resume()
        assert hospitals.training_counts == [30, 30, 30]

    def test_truncated_file_is_rebuilt(self, hospitals, resume):
        for path in hospitals.sites["north"].shelf.iterdir():
            path.write_bytes(path.read_bytes()[:-1])
        assert resume()

    def test_removed_patient_is_not_in_later_statistics(self, hospitals, resume):
        hospitals.remove_images("a", 1)
        assert resume()
        assert hospitals.training_counts == [20, 30, 30]

    def test_site_that_becomes_evaluate_only_sends_no_statistics(self, hospitals, resume):
        hospitals.configure("north", evaluate_only=True)
        hospitals.sites["north"].audit.unlink()
        resume()
        assert "moments" not in hospitals.sites["north"].audit.read_text()

    def test_class_in_two_tasks_counts_once(self, hospitals):
        hospitals.run(NORTH, ("north", "bc"), refresh=False, **FROZEN)
        assert hospitals.training_counts == [30, 30, 30]
        assert len(list(hospitals.sites["north"].shelf.iterdir())) == 3


def test_new_images_enter_only_through_new_task_and_above_floor(hospitals):
    hospitals.run(NORTH, **FROZEN)
    hospitals.add_images("a", 10)
    hospitals.add_images("b", 9)
    hospitals.run(NORTH, ("south", "c"), **FROZEN)
    assert hospitals.training_counts == [30, 30, 30]
    hospitals.run(NORTH, ("south", "c"), NORTH, **FROZEN)
    assert hospitals.training_counts == [40, 30, 30]
    assert hospitals.has_event("'b' is trained without its new scans")


def test_site_restored_from_older_copy_withholds_and_gives_recovery(hospitals):
    hospitals.run(NORTH, **FROZEN)
    shutil.rmtree(hospitals.sites["north"].cohorts)
    hospitals.add_images("a", 1)
    results = hospitals.run(NORTH, SOUTH, **FROZEN)
    assert hospitals.has_event("'a' is only evaluated, as the site has no record")
    first, second = hospitals.ledger.read_tasks()
    assert (second.knowledge.means[0] == first.knowledge.means[0]).all()
    assert min(results.per_class[label].sensitivity for label in "abc") > 0.8


@pytest.mark.parametrize("reason", ["is missing", "max_missing", "paused", "protocol"])
def test_transient_error_makes_run_wait_then_resume(hospitals, monkeypatch, caplog, reason):
    hospitals.run(NORTH, **FROZEN)
    data = hospitals.get_data_path("north")
    backup = shutil.copytree(data, hospitals.root / "backup")
    if reason == "is missing":
        shutil.rmtree(data)
    elif reason == "max_missing":
        hospitals.remove_images("a", 20)
    elif reason == "paused":
        hospitals.sites["north"].pause_marker.touch()
    else:
        monkeypatch.setattr(
            site_client, "pack_message", lambda c: b"\0\x63" + commands.pack_message(c)[2:]
        )
    with pytest.raises(RunWaitingError, match=reason):
        hospitals.run(NORTH, SOUTH, **FROZEN)
    assert reason in caplog.text
    monkeypatch.undo()
    shutil.copytree(backup, data, dirs_exist_ok=True)
    hospitals.sites["north"].pause_marker.unlink(missing_ok=True)
    assert hospitals.run(NORTH, SOUTH, **FROZEN).tasks_done == 2


def test_retired_site_keeps_its_classes_in_model(hospitals):
    hospitals.run(NORTH)
    del hospitals.sites["north"]
    tasks = (NORTH, ("north", "d"), SOUTH)
    results = hospitals.run(*tasks, retired={"north"})
    assert results.classes == ("a", "b", "c")
    assert "no validation images of a" in results.tasks[1].gate.reason
    assert results.accuracy_matrix[1][0] is None
    assert hospitals.run(*tasks, ("south", "d"), retired={"north"}).tasks_done == 3


def test_unscored_task_of_deployment_gets_exact_head(hospitals):
    hospitals.run(NORTH, SOUTH, evaluate="last", **FROZEN)
    assert hospitals.ledger.read_tasks()[0].shrinkage


def test_deployment_with_pooled_method_is_refused(hospitals):
    with pytest.raises(WardroundError, match="Real sites cannot pool"):
        hospitals.run(NORTH, method="pooled")


def test_hash_splits_are_stable_as_images_are_added():
    cases = [Case(str(n), "a", None, str(n)) for n in range(2000)]
    assigned = assign_hash_splits(cases)
    assert assign_hash_splits(cases[:50]) == assigned[:50]
    shares = [sum(case.split == split for case in assigned) / 2000 for split in ("val", "test")]
    assert shares == pytest.approx([0.15, 0.2], abs=0.03)
