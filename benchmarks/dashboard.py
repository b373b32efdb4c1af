"""Chromium's load time for the dashboard of a run with 50 sites and 50 tasks.

python benchmarks/dashboard.py OUT
"""

import argparse
import shutil
import socket
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

import wardround
from wardround_server.reporting.status import SiteStatus, Status
from wardround_server.storage.ledger import Ledger
from wardround_server.storage.schema import SiteCounts, TaskEntry
from wardround_server.views.dashboard import serve_dashboard


def copy_site_fields(entry: TaskEntry, sites: list[str]) -> dict:
    """Return the entry's per-site fields, with its only site's values for each of `sites`."""

    def copy_values(record, *names: str) -> dict:
        return {n: dict.fromkeys(sites, getattr(record, n)[entry.task.site]) for n in names}

    evidence, measurements = entry.evidence, entry.evidence.measurements
    update = copy_values(measurements, "site_variances", "site_threshold_counts")
    update = {"measurements": measurements.model_copy(update=update)}
    evidence = evidence.model_copy(update=update | copy_values(evidence, "sizes"))
    return {"evidence": evidence, **copy_values(entry, "site_cohorts")}


def fill_ledger(output_directory: Path) -> None:
    """Commit 50 copies of one simulated task, with other site names and random counts."""
    options = {"backbone": "test_resnet", "pretrained": False, "image_size": 32}
    options["out"] = output_directory / "template"
    template_ledger = Ledger(wardround.simulate(sites=1, in_process=True, **options).directory)
    (entry,) = template_ledger.read_tasks()
    ledger, rng = Ledger(output_directory), np.random.default_rng(0)
    tasks = tuple(entry.task.model_copy(update={"site": f"site-{n}"}) for n in range(1, 51))
    ledger.record_setup(template_ledger.read_setup().model_copy(update={"tasks": tasks}))
    rows = range(len(entry.classes))
    for number, task in enumerate(tasks, 1):
        counts = [
            (t.site, SiteCounts(classes=rows, confusion=rng.integers(1, 99, (len(rows),) * 2)))
            for t in tasks
        ]
        scores = {"test": dict(counts[:number]), "ahead": dict(counts[number:])}
        fields = copy_site_fields(entry, list(scores["test"]))
        task_entry = entry.model_copy(update={"number": number, "task": task, **scores, **fields})
        ledger.commit(task_entry, f"Task {number} is done.")
    sites = {task.site: SiteStatus() for task in tasks}
    status = Status(state="finished", detail="", tasks_planned=50, route=tasks, sites=sites)
    ledger.set_note("status", status.model_dump_json())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new output directory")
    output_directory = parser.parse_args().out
    fill_ledger(output_directory)
    with sync_playwright() as playwright, socket.create_server(("127.0.0.1", 0)) as listener:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        with serve_dashboard(output_directory, listener) as url:
            for visit in ("first", "second", "third"):
                start_time = time.monotonic()
                page.goto(url)
                print(f"{visit} load: {time.monotonic() - start_time:.2f} s")
            page.screenshot(path=output_directory / "dashboard.png", full_page=True)


if __name__ == "__main__":
    main()
