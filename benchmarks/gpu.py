"""Training speed against float32 eager PyTorch, on one device. It needs no Flower or data.

    python benchmarks/gpu.py [--device cuda] [--steps 200] [METHOD:BACKBONE:PX:BATCH ...]

Both loops read uint8 images from host memory, augment them, and use the same losses and Adam. The
eager loop has PyTorch's defaults, which include TF32 convolutions, and runs the teacher on every
batch. wardround is timed as a whole job of 3 epochs, including the teacher's forward pass, CUDA
graph capture and checkpoints. Each loop has a warm-up run, to load its kernels.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from wardround_client import methods
from wardround_client.data import encoder_cache
from wardround_client.learning import Batch
from wardround_client.learning.augmentation import augment_images
from wardround_client.learning.task_context import TrainingSet, make_lesson
from wardround_client.learning.training import train_student
from wardround_client.progress import ProgressReporter
from wardround_common.encoder import Encoder, extract_features
from wardround_common.plan_options import Options
from wardround_common.protocol.messages import TrainRequest
from wardround_common.runtime.devices import choose_device, select_fast_dtype
from wardround_server.workflow.backbones import create_initial_encoder

CASES = [
    "mutual-distillation:convnext_tiny:96:32",
    "mutual-distillation:convnext_tiny:224:32",
    "mutual-distillation:resnet18:64:64",
    "mutual-distillation:resnet101:224:32",
    "generative-kd:resnet18:64:64",
    "lwf:resnet18:64:64",
    "finetune:resnet18:64:64",
]
EPOCHS = 3


class EagerEncoder(Encoder):
    def forward(self, images):
        return self.backbone((images - self.mean) / self.std)


def create_second_task(name, teacher, groups, features, batch_size):
    """Return the learner, data and request of a task with two new and two old classes."""
    data = TrainingSet(groups, features, [2, 3], list(map(len, groups)))
    request = TrainRequest.model_construct(
        epochs=EPOCHS,
        seed=0,
        task=2,
        teacher_is_random=False,
        class_count=4,
        old_counts=np.array([100, 100]),
        old_means=np.random.default_rng(0).random((2, teacher.spec.embedding_width), np.float32),
        old_classifier=None,
        return_classifier=False,
    )
    settings = methods.validate_settings(name, {"batch_size": batch_size, "learning_rate": 1e-6})
    learner = methods.load_method(name).learner(settings, make_lesson(request, teacher, data))
    return learner, data, request


def needs_teacher(name):
    return methods.load_method(name).needs_features or methods.load_method(name).needs_means


def measure_wardround(name, initial_encoder, groups, batch_size, device):
    """Return the images per second of a whole training job."""
    teacher, embedder = (
        Encoder.load(
            initial_encoder.spec, initial_encoder.dump(), device, select_fast_dtype(device)
        )
        for _ in range(2)
    )
    start_time, features = time.monotonic(), None
    if needs_teacher(name):
        embedder.prepare_for_inference()
        features = [np.concatenate([*embedder.iter_case_features(g[:, None])]) for g in groups]
    learner, data, request = create_second_task(name, teacher, groups, features, batch_size)
    with tempfile.TemporaryDirectory() as directory:
        train_student(learner, data, request, Path(directory, "job"), ProgressReporter())
    return EPOCHS * len(data) / (time.monotonic() - start_time)


def measure_eager(name, initial_encoder, groups, batch_size, device, steps):
    """Return the images per second of an eager float32 loop, after five warm-up steps."""
    teacher = EagerEncoder.load(initial_encoder.spec, initial_encoder.dump(), device)
    teacher.to(memory_format=torch.contiguous_format)
    sample_groups = [group[:batch_size] for group in groups]
    learner, *_ = create_second_task(
        name, teacher, sample_groups, [*map(teacher.compute_features, sample_groups)], batch_size
    )
    learner.optimizers = [
        torch.optim.Adam(o.param_groups[0]["params"], o.defaults["lr"]) for o in learner.optimizers
    ]
    pixels = torch.from_numpy(np.concatenate(groups))
    labels = 2 + torch.arange(len(pixels)) // len(groups[0])
    for step in range(-5, steps):
        if step == 0:
            next(learner.parameters()).sum().item()
            start_time = time.monotonic()
        indices = torch.randint(len(pixels), (batch_size,))
        images = (pixels[indices].to(device).permute(0, 3, 1, 2) / 255).contiguous()
        teacher_features = (
            extract_features(teacher(images)) if needs_teacher(name) else images[:, 0, 0, :0]
        )
        learner.begin_step(max(step, 0))
        terms = learner(
            Batch(augment_images(images).contiguous(), labels[indices].to(device), teacher_features)
        )
        learner.optimizers[0].zero_grad()
        sum(terms.values()).backward()
        learner.optimizers[0].step()
    next(learner.parameters()).sum().item()
    return steps * batch_size / (time.monotonic() - start_time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, default=200, help="steps per epoch")
    arguments = parser.parse_args()
    device = choose_device(arguments.device)
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"{device_name}, torch {torch.__version__}")
    print("| Method | Backbone | px | Batch | Eager, images/s | wardround | Ratio |")
    for case in arguments.cases:
        name, backbone, *numbers = case.split(":")
        size, batch_size = map(int, numbers)
        initial_encoder = create_initial_encoder(Options(pretrained=False), backbone, size)
        shape = (2, arguments.steps * batch_size // 2, size, size, 3)
        groups = list(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))
        eager_rate = measure_eager(
            name, initial_encoder, groups, batch_size, device, min(60, arguments.steps)
        )
        measure_wardround(
            name, initial_encoder, [group[: 2 * batch_size] for group in groups], batch_size, device
        )
        wardround_rate = measure_wardround(name, initial_encoder, groups, batch_size, device)
        rates = [f"{eager_rate:.0f}", f"{wardround_rate:.0f}"]
        cells = [name, backbone, *numbers, *rates, f"{wardround_rate / eager_rate:.1f}"]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    with encoder_cache.retain_memory():
        main()
