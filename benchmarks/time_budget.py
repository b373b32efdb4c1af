"""Accuracy of the default settings, as sized for a device, and of their baselines on skin.

    python benchmarks/time_budget.py DATA_ROOT OUT [--sets skin] [--seeds 0 1 2] [--cpu-rate 4]

Prints a Markdown row for each run. A finished run is not repeated. On skin, `pooled` and `fedavg`
get the default run's image size, and `fedavg` as many passes over the data.
"""

import argparse
from pathlib import Path
from statistics import fmean

from sets import TASKS
from sizing import add_cpu_rate_option, override_cpu_rate

import wardround
from wardround_server.views.methods_text import sum_split_counts

SCENARIOS = {"skin": {"sites_by": "site"}} | {name: {"tasks": TASKS[name]} for name in TASKS}
COLUMNS = ("Set", "Method", "Seed", "px", "Epochs", "Minutes", "Balanced accuracy", "A_K")
BASELINES = ("pooled", "fedavg")


def count_passes(results: wardround.Results) -> int:
    """Return the tasks' epochs, averaged by their numbers of training images."""
    images = results.patient_level.images
    weights = [sum_split_counts(images[task.site]).train for task in results.tasks]
    return max(1, round(fmean([task.epochs for task in results.tasks], weights)))


def run_trial(arguments, name: str, seed: int, method: str, **options) -> wardround.Results:
    results = wardround.simulate(
        arguments.data / name,
        **SCENARIOS[name],
        **{"image_size": arguments.image_size, **options},
        method=method,
        seed=seed,
        backbone=arguments.backbone,
        time_budget_minutes=arguments.minutes,
        device=arguments.device,
        in_process=True,
        out=arguments.out / name / method / str(seed),
    ).results
    gains = [item.difference for item in results.local_baseline.values()]
    cells = [
        *(name, method, seed, results.settings.image_size),
        " ".join(str(task.epochs) for task in results.tasks if task.epochs),
        f"{sum(task.seconds for task in results.tasks) / 60:.1f}",
        *(f"{100 * score:.1f}" for score in (results.balanced_accuracy, results.average_accuracy)),
        f"{100 * fmean(gains):+.1f}" if gains else "",
    ]
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return results


def run_set(arguments, name: str) -> None:
    for seed in arguments.seeds if name == "skin" else arguments.seeds[:1]:
        results = run_trial(arguments, name, seed, "mutual-distillation")
        for method in arguments.baselines if name == "skin" else ():
            laps = count_passes(results) if method == "fedavg" else None
            size = results.settings.image_size
            run_trial(arguments, name, seed, method, image_size=size, laps=laps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--sets", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument(
        "--seeds", nargs="+", type=int, default=[0, 1, 2], help="only skin gets more than the first"
    )
    parser.add_argument("--baselines", nargs="*", choices=BASELINES, default=BASELINES)
    parser.add_argument("--minutes", type=float, help="time_budget_minutes")
    parser.add_argument("--backbone")
    parser.add_argument("--image-size", type=int)
    add_cpu_rate_option(parser)
    arguments = parser.parse_args()
    print("|", " | ".join([*COLUMNS, "Gain over own model"]), "|")
    with override_cpu_rate(arguments.cpu_rate):
        for name in arguments.sets:
            run_set(arguments, name)


if __name__ == "__main__":
    main()
