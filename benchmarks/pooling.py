"""Compare max and mean pooling on generated volumes with a lesion in one slab of twelve.

Each row is a run at one site, with ResNet-18 at 64 px for two epochs. `Slab found` is the share of
test lesions whose slab the heatmap of the class `lesion` marks.
"""

import argparse
import csv
import json
import resource
import sys
from pathlib import Path

import numpy as np
import torch
from lesion_volumes import write_dataset
from timing import measure_command

from wardround.inference.heatmap import compute_contributions
from wardround_client.readers import read_unlabelled
from wardround_client.readers.decoding import CaseDecoder
from wardround_common.encoder import Encoder
from wardround_common.models.model_file import ModelFile
from wardround_common.plan_options import LIGHT_BACKBONE

PLAN = """method = "{method}"
backbone = "{backbone}"
image_size = 64
epochs = 2
[preprocessing]
pooling = "{pooling}"
"""


def measure_slab_accuracy(model_path: Path, data: Path) -> float:
    model = ModelFile.read(model_path)
    spec, logits = model.card.encoder, np.array(model.card.classes) == "lesion"
    encoder = Encoder.load(spec, model.weights, torch.device("cpu")).prepare_for_inference()
    with (data / "labels.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["path"].startswith("test-lesion")]
    hits = []
    for row in rows:
        (case,) = read_unlabelled([data / row["path"]], None)
        slabs = CaseDecoder().open(case).render(spec.image_size, spec.preprocessing)
        contributions = compute_contributions(encoder, model.head, slabs, logits.astype(float))
        hits.append(contributions.argmax() == int(row["slab"]))
    return float(np.mean(hits))


def run_row(data: Path, directory: Path, method: str, pooling: str) -> list[str]:
    plan = directory.with_suffix(".toml")
    plan.write_text(PLAN.format(method=method, backbone=LIGHT_BACKBONE, pooling=pooling))
    options = ["--plan", plan, "--sites", "1", "--in-process", "--out", directory]
    cpu_start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    _, peak_gb = measure_command([sys.executable, "-m", "wardround", "simulate", data, *options])
    cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_start
    auroc = json.loads((directory / "results.json").read_text())["auroc"]
    accuracy = measure_slab_accuracy(directory / "model.safetensors", data)
    return [method, pooling, f"{auroc:.3f}", f"{accuracy:.0%}", f"{cpu_s:.0f}", f"{peak_gb:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new directory, or one without these rows")
    parser.add_argument("--method", nargs="+", default=["mutual-distillation", "frozen"])
    parser.add_argument("--pooling", nargs="+", default=["max", "mean"])
    parser.add_argument("--per-class", type=int, default=150, help="training volumes")
    arguments = parser.parse_args()
    count = arguments.per_class
    counts = {"train": count, "val": count // 3, "test": 2 * count // 3}
    data = write_dataset(arguments.out / f"volumes-{count}", counts)
    print("| Method | Pooling | AUROC | Slab found | CPU seconds | Peak GB |")
    for method in arguments.method:
        for pooling in arguments.pooling:
            directory = arguments.out / f"{method}-{pooling}-{count}"
            print("|", " | ".join(run_row(data, directory, method, pooling)), "|", flush=True)


if __name__ == "__main__":
    main()
