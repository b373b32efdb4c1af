"""Mean sensitivity of the first site's classes, and of the others, if that site retires.

    python benchmarks/leaving.py DATA_ROOT OUT [--sets oct colon] [--image-size 96]

The site retires after its task. The encoder is frozen, as it is after any such retirement, so the
runs differ only in the head.
"""

import argparse
from contextlib import suppress
from pathlib import Path

import numpy as np
from sets import TASKS
from sites import StopAfterTask

import wardround
from wardround.simulation.in_process_transport import start_in_process_sites
from wardround_client.config import SiteDirectory
from wardround_common.plan import make_plan
from wardround_server.reporting.callbacks import RunCallback
from wardround_server.reporting.status_tracker import StatusTracker
from wardround_server.storage.ledger import Ledger
from wardround_server.workflow.coordinator import run_plan


def simulate_retirement(data: Path, directory: Path, **options) -> None:
    with suppress(KeyboardInterrupt):
        wardround.simulate(data, out=directory, callback=StopAfterTask(1), **options)
    ledger = Ledger(directory)
    plan = make_plan({"method": "frozen", "task": ledger.read_setup().tasks})
    retired_site, *active_sites = plan.sites
    sites = {site: SiteDirectory((directory / "sites" / site).absolute()) for site in active_sites}
    with (
        StatusTracker(ledger, RunCallback()) as tracker,
        start_in_process_sites(sites) as transport,
    ):
        run_plan(plan, ledger, transport, tracker, retired={retired_site})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--sets", nargs="+", choices=TASKS, default=["oct", "colon"])
    parser.add_argument("--image-size", type=int, default=96)
    arguments = parser.parse_args()
    options = {"method": "frozen", "image_size": arguments.image_size, "in_process": True}
    print("| Set | First site | Its classes | Other classes |")
    for name in arguments.sets:
        data, tasks, directory = arguments.data / name, TASKS[name], arguments.out / name
        wardround.simulate(data, tasks=tasks, out=directory / "stays", **options)
        simulate_retirement(data, directory / "retires", tasks=tasks, **options)
        first_class_count = len(tasks.split("/")[0].split(","))
        for case in ("stays", "retires"):
            model = wardround.load_model(directory / case / "model.safetensors")
            confusion = np.array(model.evaluate(data / "test").confusion_matrix)
            sensitivities = 100 * confusion.diagonal() / confusion.sum(axis=1)
            first, others = (part.mean() for part in np.split(sensitivities, [first_class_count]))
            print(f"| {name} | {case} | {first:.1f} | {others:.1f} |", flush=True)


if __name__ == "__main__":
    main()
