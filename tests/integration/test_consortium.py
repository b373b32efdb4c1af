"""An operator's decisions on a running deployment, with real processes."""

import pytest

from support.samples import make_plan_keys, run_simulation, swap_classes, wait_until, write_classes

pytestmark = pytest.mark.faults

NORTH, SOUTH = ("north", "abc"), ("south", "abc")


def test_swapped_site_is_accepted_rolled_back_and_removed(federation, tmp_path):
    def run_coordinator_command(name, *options):
        result = federation.run_command("coordinator", name, federation.coordinator, *options)
        assert result.exit_code == 0, result.output
        return result.output

    def wait_until_finished(task_count):
        wait_until(lambda: federation.wait_for_status("finished").tasks_done == task_count)
        return (federation.coordinator / "model.safetensors").read_bytes()

    data = {
        site: write_classes(tmp_path / f"{site}-data", "abc", seed=seed)
        for seed, site in enumerate(["north", "south"])
    }
    swap_classes(data["south"], "a", "c")
    federation.init().start("coordinator", "--stay")
    for site, path in data.items():
        federation.join(site, path)
        federation.start(site)
    inventory = run_coordinator_command("inventory", "--classes", "a,x")
    assert (inventory.count("10 / <10") - inventory.count("<10 / <10")) == 2

    federation.write_plan(NORTH, SOUTH, method="frozen")
    status = federation.wait_for_status("waiting", "'a' and 'c' look swapped")
    assert status.tasks_done == 1
    run_coordinator_command("accept")
    accepted_model = wait_until_finished(2)

    run_coordinator_command("rollback", "--to-task", 1)
    federation.wait_for_status("waiting", "'a' and 'c' look swapped")
    run_coordinator_command("remove", "south", "--yes")
    final_model = wait_until_finished(1)
    plan = make_plan_keys(NORTH, method="frozen")
    control = run_simulation(data["north"], tmp_path / "control", plan=plan)
    assert final_model == control.model_path.read_bytes() != accepted_model
