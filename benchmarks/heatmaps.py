"""Measure how often a heatmap's peak lies inside the lesion, on phantoms with known masks.

    wardround simulate --in-process --out runs/phantoms
    python benchmarks/heatmaps.py runs/phantoms/model.safetensors

A hit is the heatmap's maximum inside the mask, with no tolerance. The heatmap explains the
predicted class, and misclassified images count. The control column is the peak of the image's
local contrast, which ignores the model.
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from scipy.ndimage import gaussian_filter

from wardround.inference.heatmap import compute_heatmap
from wardround.simulation import phantoms
from wardround_common.encoder import Encoder
from wardround_common.metrics import compute_wilson_interval
from wardround_common.models.model_file import ModelFile


def measure_phantom(encoder, head, phantom):
    """Return the heatmap's hit, the control's hit and the lesion's fraction of the image."""
    slabs = np.asarray(phantom.image.convert("RGB"))[None]
    (logits,) = head.compute_logits(encoder.compute_features(slabs))
    heatmap = compute_heatmap(encoder, head, slabs, logits)
    grey = np.asarray(phantom.image, float)
    contrast = np.abs(gaussian_filter(grey, 2) - gaussian_filter(grey, 8))
    mask = phantom.lesion_mask
    return mask.flat[heatmap.argmax()], mask.flat[contrast.argmax()], mask.mean()


def measure_model(model_path, split, image_count, seed):
    """Return the `measure_phantom` rows of each lesion class, and of "all" together."""
    model_file = ModelFile.read(model_path)
    encoder = Encoder.load(model_file.card.encoder, model_file.weights, torch.device("cpu"))
    encoder.prepare_for_inference()
    measurements = defaultdict(list)
    for number, findings in enumerate(phantoms.TASKS, 1):
        for finding in (finding for finding in findings if finding != "normal"):
            for index in range(image_count):
                phantom = phantoms.generate_phantom(seed, f"site-{number}", split, finding, index)
                measurements[finding].append(measure_phantom(encoder, model_file.head, phantom))
    return measurements | {"all": [row for rows in measurements.values() for row in rows]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help="A model of the default phantom simulation.")
    parser.add_argument("--split", choices=("val", "test"), default="test")
    parser.add_argument("--count", type=int, default=50, help="Images per class.")
    parser.add_argument("--seed", type=int, default=0, help="The seed of the simulation.")
    arguments = parser.parse_args()
    start_time = time.process_time()
    measurements = measure_model(arguments.model, arguments.split, arguments.count, arguments.seed)
    print("| Class | Images | Peaks in lesion | 95% interval | Control | Lesion area |")
    print("|---|---|---|---|---|---|")
    for finding, rows in measurements.items():
        hit_rate, control_rate, area = np.mean(rows, axis=0)
        low, high = compute_wilson_interval(hit_rate, len(rows))
        print(
            f"| {finding} | {len(rows)} | {hit_rate:.1%} | {low:.0%} to {high:.0%} "
            f"| {control_rate:.1%} | {area:.1%} |"
        )
    seconds = (time.process_time() - start_time) / len(measurements["all"])
    print(f"{seconds:.2f} CPU seconds per image")


if __name__ == "__main__":
    main()
