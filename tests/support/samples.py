"""Small data sets and runs for the tests."""

import time

import numpy as np
from PIL import Image

import wardround
from wardround_client.readers import read_unlabelled
from wardround_client.readers.decoding import CaseDecoder
from wardround_common.io.hashing import derive_seed
from wardround_common.preprocessing import Preprocessing
from wardround_server.reporting.callbacks import RunCallback

TINY = {"backbone": "test_resnet", "pretrained": False, "image_size": 32, "epochs": 1}
TINY_OPTIONS = ["--backbone", "test_resnet", "--random-weights", "--image-size", "32"]
COUNTS = {"train": 16, "val": 6, "test": 6}


def make_image(label, *seed, side=32):
    """Return an RGB array of noisy stripes, whose direction and colour depend on `label`."""
    style = np.random.default_rng(derive_seed(label.casefold()))
    rng = np.random.default_rng(derive_seed(label.casefold(), *seed))
    waves = np.tensordot(style.uniform(-1, 1, 2), np.indices((side, side)), 1)
    stripes = np.sin(waves + rng.uniform(0, 6))[..., None] * style.uniform(10, 50, 3)
    noise = rng.normal(0, 25, (side, side, 3)) + rng.normal(0, 8, 3)
    return (style.uniform(100, 150, 3) + stripes + noise).clip(0, 255).astype(np.uint8)


def write_classes(root, labels, counts=COUNTS, *, mode="RGB", seed=0):
    for split, count in counts.items():
        for label in labels:
            (root / split / label).mkdir(parents=True, exist_ok=True)
            for index in range(count):
                image = Image.fromarray(make_image(label, split, index, seed)).convert(mode)
                image.save(root / split / label / f"{index}.png")
    return root


def swap_classes(root, first, second):
    for split in root.iterdir():
        (split / first).rename(split / "swapped")
        (split / second).rename(split / first)
        (split / "swapped").rename(split / second)


def run_simulation(data, out, **options):
    return wardround.simulate(data, out=out, **{"in_process": True, **TINY, **options})


def make_plan_keys(*tasks, **keys):
    return {"task": [{"site": site, "classes": list(classes)} for site, classes in tasks], **keys}


class RecordingCallback(RunCallback):
    def __init__(self):
        self.events, self.steps = [], []

    def on_event(self, text):
        self.events.append(text)

    def on_step(self, text):
        self.steps.append(text)


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"condition is still false after {timeout_s} s"
        time.sleep(0.05)
    return result


def render_case(path, size=32, series=None, **preprocessing):
    """Decode the single case at `path` and return its slabs."""
    (case,) = read_unlabelled([path], series)
    return CaseDecoder().open(case).render(size, Preprocessing(**preprocessing))
