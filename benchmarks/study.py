"""The rows of docs/accuracy.md.

    python benchmarks/study.py DATA_ROOT OUT [--jobs N] [ROW[:SET[:SEEDS]] ...]

It runs the named rows, on each of their sets and with seed 0 by default (or `pooled::0-2`), and
prints every run that OUT holds. A finished run keeps its model and results, and is not repeated.
"""

import argparse
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path

from sets import TASKS, partition_by_slide, sample_dataset

import wardround
from wardround.benchmarking.summary import Row
from wardround_common.plan import read_plan_file
from wardround_common.plan_options import LIGHT_BACKBONE

PLANS = Path(__file__).parents[1] / "plans"
STANDARD = ("oct", "colon", "blood", "cifar10")
SMALL = ("oct", "blood600")
SHARED = ("blood-shared", "colon-shared")
VARIANTS = {
    "light": {"backbone": LIGHT_BACKBONE},
    "light-unrefreshed": {"backbone": LIGHT_BACKBONE, "refresh": False},
}
ABLATED = (*SMALL, *(f"cifar600-{variant}" for variant in VARIANTS))
REORDERED = ("reordered", "random")
"""Rows in which the seed also picks the class order."""


def make_ablation_options(**settings) -> dict:
    return {"plan": {"settings": settings}, "gate": False, "evaluate": "last"}


def make_paper_options(method: str, **settings) -> dict:
    plan = read_plan_file(PLANS / f"{method}-paper.toml")
    plan["settings"] |= settings
    backbone = LIGHT_BACKBONE if plan.get("pretrained", True) else None
    return {"plan": plan, "backbone": backbone, "image_size": 64}


FROM_SCRATCH = {
    "plan": {"settings": {"batch_size": 64, "student_share": 0.25}},
    **dict.fromkeys(["pretrained", "refresh", "gate"], False),
    "evaluate": "last",
}
UNTRAINED = {"pretrained": False, "image_size": 64}
ROWS = {
    "default": (STANDARD + SMALL + SHARED, {}),
    "frozen": (STANDARD + SMALL + SHARED, {"method": "frozen"}),
    "pooled": (STANDARD + SMALL + SHARED, {"method": "pooled"}),
    "no-gate": (STANDARD + SMALL, {"gate": False}),
    "no-refresh": (STANDARD + SMALL, {"refresh": False}),
    "default-no-mutual": (STANDARD, {"plan": {"settings": {"mutual_weight": 0}}}),
    "generative": (STANDARD + SMALL, {"method": "generative-kd", "gate": False}),
    "finetune": (SMALL, {"method": "finetune"}),
    "lwf": (SMALL, {"method": "lwf"}),
    "fedavg": (SHARED, {"method": "fedavg"}),
    "all-terms": (ABLATED, make_ablation_options()),
    "no-new": (ABLATED, make_ablation_options(new_weight=0)),
    "no-mutual": (ABLATED, make_ablation_options(mutual_weight=0)),
    "no-feature": (ABLATED, make_ablation_options(feature_weight=0)),
    "no-interpolation": (ABLATED, make_ablation_options(student_share=1)),
    "with-stand-ins": (ABLATED, make_ablation_options(stand_ins=True, soft_weight=1)),
    "one-epoch": (STANDARD[1:], {"epochs": 1}),
    "two-laps": (STANDARD + SHARED, {"laps": 2}),
    "larger": (STANDARD[:3], {"image_size": 224}),
    "reordered": (["blood"], {}),
    "modalities": (["modalities"], {"plan": PLANS / "modalities.toml"}),
    "rare": (["blood600-rare"], {}),
    "generative-paper": (SMALL, make_paper_options("generative-kd")),
    "generative-paper-fam": (SMALL, make_paper_options("generative-kd", covariance_weight=0)),
    "generative-paper-cov": (SMALL, make_paper_options("generative-kd", attention_weight=0)),
    "cifar10-paper": (["cifar10"], {"plan": PLANS / "cifar10-paper.toml", "tasks": None}),
    "mutual-paper": (SMALL, make_paper_options("mutual-distillation")),
    "mutual-paper-no-md": (SMALL, make_paper_options("mutual-distillation", mutual_weight=0)),
    "mutual-paper-kl": (
        SMALL,
        make_paper_options("mutual-distillation", mutual_weight=0, old_weight=0),
    ),
    "mutual-paper-ce": (
        SMALL,
        make_paper_options("mutual-distillation", mutual_weight=0, soft_weight=0),
    ),
    "mutual-paper-t1": (SMALL, make_paper_options("mutual-distillation", temperature=1)),
    "mutual-paper-t4": (SMALL, make_paper_options("mutual-distillation", temperature=4)),
    "random": (["cifar10"], FROM_SCRATCH),
    "random-default": (SMALL, UNTRAINED),
    "random-no-rotations": (SMALL, UNTRAINED | {"plan": {"settings": {"turns": False}}}),
}


def get_scenario_options(name: str, data_root: Path, output_directory: Path) -> dict:
    """Return the arguments of `simulate` that assign the data of set `name` to sites."""
    base, _, variant = name.partition("-")
    if name == "modalities":
        site_files = {"chest": "chest", "oct": "oct", "retina": "retinamnist.npz"}
        return {"sites": {site: data_root / file for site, file in site_files.items()}}
    if name == "colon-shared":
        return {
            "data": partition_by_slide(data_root / base, output_directory / "data" / name),
            "sites_by": "site",
        }
    if base in TASKS:
        partitioning = {"sites": 3} if variant == "shared" else {"tasks": TASKS[base]}
        return {"data": data_root / base, **partitioning}
    rare_class = "monocyte" if variant == "rare" else None
    source = {"blood600": "blood", "cifar600": "cifar10"}[base]
    data = sample_dataset(data_root / source, output_directory / "data" / name, 600, rare_class)
    return {"data": data, "image_size": 64, "tasks": TASKS[source], **VARIANTS.get(variant, {})}


def run_trial(row: str, name: str, seed: int, data_root: Path, output_directory: Path) -> None:
    directory = output_directory / row / name / str(seed)
    if (directory / "seconds").exists():
        return
    options = get_scenario_options(name, data_root, output_directory) | ROWS[row][1]
    start_time = time.monotonic()
    order = seed if row in REORDERED else None
    wardround.simulate(**options, seed=seed, order=order, in_process=True, out=directory)
    (directory / "seconds").write_text(f"{time.monotonic() - start_time:.0f}")
    shutil.rmtree(directory / "weights")


def print_table(output_directory: Path) -> None:
    print("| Row | Set | px | Runs | Validation | A_K | Students kept | Seconds |")
    for directory in (path for row in ROWS for path in sorted(output_directory.glob(f"{row}/*"))):
        if not (duration_files := sorted(directory.glob("*/seconds"))):
            continue
        texts = (path.with_name("results.json").read_text() for path in duration_files)
        runs = list(map(wardround.Results.model_validate_json, texts))
        row = Row.from_runs(directory.parent.name, runs)
        scores = [
            f"{100 * s.mean:.1f}" + f" ± {100 * (s.deviation or 0):.1f}" * (row.runs > 1)
            for s in (row.validation, row.average_accuracy)
        ]
        kept = f"{row.students_kept} of {row.students_trained}"
        cells = [row.name, directory.name, runs[0].settings.image_size, row.runs, *scores, kept]
        print("|", " | ".join(map(str, [*cells, duration_files[0].read_text()])), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("rows", nargs="*", help=f"of: {', '.join(ROWS)}")
    parser.add_argument("--jobs", type=int, default=1, help="parallel runs, which can share a GPU")
    arguments, runs = parser.parse_intermixed_args(), []
    for selector in arguments.rows:
        row, name, seeds, *_ = *selector.split(":"), "", ""
        first, _, last = (seeds or "0").partition("-")
        for set_name in [name] if name else ROWS[row][0]:
            # Create the data set here, before parallel runs share it.
            get_scenario_options(set_name, arguments.data, arguments.out)
            runs += [(row, set_name, seed) for seed in range(int(first), int(last or first) + 1)]
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
        futures = {
            pool.submit(run_trial, *trial, arguments.data, arguments.out): trial for trial in runs
        }
        for future in as_completed(futures):
            print(*futures[future], future.exception() or "done", file=sys.stderr, flush=True)
    print_table(arguments.out)


if __name__ == "__main__":
    main()
