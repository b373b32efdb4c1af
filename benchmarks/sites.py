"""How a task's time, its traffic and the coordinator's memory grow with the number of sites.

    python benchmarks/sites.py OUT [--counts 5 50] [--backbone NAME] [--task first|last]
                               [--in-process] [--slow-link]

Each site has 120 generated images of four shared classes. In the last task, every site refreshes,
validates and scores; the tasks before it run in process and are not timed. In the first, the other
sites only score. The slow link has a round trip of 100 ms, and all sites share its 50 Mbit/s.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext, suppress
from multiprocessing import get_context
from pathlib import Path
from resource import RUSAGE_SELF, getrusage

from scale import write_images
from slow_link import simulate_slow_link

import wardround
from wardround_server.reporting.callbacks import RunCallback
from wardround_server.reporting.status import load_saved_status
from wardround_server.storage.ledger import Ledger


class StopAfterTask(RunCallback):
    """Interrupt the run when the task after `last_task` starts."""

    def __init__(self, last_task: int) -> None:
        self.next_task_prefix = f"Task {last_task + 1}/"

    def on_step(self, text: str) -> None:
        if text.startswith(self.next_task_prefix):
            raise KeyboardInterrupt


def run_tasks(options: dict, last_task: int, has_slow_link: bool = False) -> tuple[int, float]:
    """Run up to `last_task`. Return the total traffic in bytes and this process's peak GB."""
    with suppress(KeyboardInterrupt), simulate_slow_link() if has_slow_link else nullcontext():
        wardround.simulate(**options, callback=StopAfterTask(last_task))
    sites = load_saved_status(Ledger(options["out"])).sites.values()
    peak_gb = getrusage(RUSAGE_SELF).ru_maxrss / 1e6
    return sum(site.bytes_to + site.bytes_from for site in sites), peak_gb


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new output directory")
    parser.add_argument("--counts", nargs="+", type=int, default=[5, 50])
    parser.add_argument("--backbone", default="test_resnet")
    parser.add_argument("--task", choices=["first", "last"], default="last")
    parser.add_argument("--in-process", action="store_true")
    parser.add_argument("--slow-link", action="store_true")
    arguments = parser.parse_args()
    print("| Sites | Task, s | With start-up, s | Traffic, MB | Coordinator's peak, GB |")
    for count in arguments.counts:
        directory = arguments.out / str(count)
        sites = {f"site-{n}": directory / f"data-{n}" for n in range(count)}
        for seed, data in enumerate(sites.values()):
            write_images(data, 120, seed)
        options = {"sites": sites, "backbone": arguments.backbone, "pretrained": False}
        options |= {"image_size": 64, "epochs": 1, "out": directory / "run"}
        task, bytes_before = count if arguments.task == "last" else 1, 0
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as executor:
            if task > 1:
                untimed_options = options | {"in_process": True, "evaluate": "last"}
                bytes_before, _ = executor.submit(run_tasks, untimed_options, task - 1).result()
            timed_options = options | {"in_process": arguments.in_process}
            start_time = time.monotonic()
            bytes_after, peak_gb = executor.submit(
                run_tasks, timed_options, task, arguments.slow_link
            ).result()
        seconds = Ledger(directory / "run").read_tasks()[-1].seconds, time.monotonic() - start_time
        traffic_mb = (bytes_after - bytes_before) / 1e6
        cells = [count, *(f"{x:.1f}" for x in (*seconds, traffic_mb)), f"{peak_gb:.2f}"]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
