"""Accuracy, time and peak memory of `wardround simulate` over Flower, run as a subprocess.

    python benchmarks/accuracy.py DATA_ROOT OUT [--sets oct colon] [-- OPTIONS OF SIMULATE]

DATA_ROOT holds NAME/{train,val,test}/CLASS/FILE for each set. Prints a Markdown row per set.
"""

import argparse
import csv
import json
import subprocess
import sys
from pathlib import Path

from sets import TASKS
from timing import measure_command

WARDROUND = [sys.executable, "-P", "-m", "wardround"]


def compute_predict_confusion(
    run_directory: Path, images: Path, classes: list[str]
) -> list[list[int]]:
    predictions_path = run_directory / "test.csv"
    subprocess.run(
        [
            *WARDROUND,
            "predict",
            run_directory / "model.safetensors",
            images,
            "--out",
            predictions_path,
        ],
        check=True,
    )
    confusion = [[0] * len(classes) for _ in classes]
    with predictions_path.open() as file:
        for row in csv.DictReader(file):
            confusion[classes.index(Path(row["path"]).parent.name)][
                classes.index(row["label"])
            ] += 1
    return confusion


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path, help="a new output directory")
    parser.add_argument("--sets", nargs="+", choices=TASKS, default=list(TASKS))
    separator_index = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments, options = (
        parser.parse_args(sys.argv[1:separator_index]),
        sys.argv[separator_index + 1 :],
    )
    arguments.out.mkdir(parents=True)
    print("| Set | Method | px | A_K | Forgetting | Students kept | s | GB | predict agrees |")
    for name in arguments.sets:
        data, run_directory = arguments.data / name, arguments.out / name
        simulate = [
            "simulate",
            str(data),
            "--tasks",
            TASKS[name],
            "--out",
            str(run_directory),
            *options,
        ]
        seconds, gigabytes = measure_command([*WARDROUND, *simulate])
        results = json.loads((run_directory / "results.json").read_text())
        is_student_kept = [task["gate"]["kept"] == "student" for task in results["tasks"]]
        confusion = compute_predict_confusion(run_directory, data / "test", results["classes"])
        cells = [
            name,
            results["settings"]["method"],
            results["settings"]["image_size"],
            f"{100 * results['average_accuracy']:.1f}",
            "" if (forgetting := results["forgetting"]) is None else f"{100 * forgetting:.1f}",
            f"{sum(is_student_kept)} of {len(is_student_kept)}",
            f"{seconds:.0f}",
            f"{gigabytes:.1f}",
            "yes" if confusion == results["confusion_matrix"] else "NO",
        ]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
