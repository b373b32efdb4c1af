"""The workload shared by all peers. Its scripts take DATA TASKS OUT, as speed.py passes them."""

import json
from pathlib import Path

import timm
import torch
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

BACKBONE = "resnet18.tv_in1k"
IMAGE_SIZE, BATCH_SIZE, EPOCHS = 64, 64, 2
LEARNING_RATE = 5e-4  # wardround's default for finetune and lwf.
TRANSFORM = transforms.Compose(
    [
        transforms.Resize((IMAGE_SIZE, IMAGE_SIZE)),
        transforms.ToTensor(),
        transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ]
)


def create_network(class_count: int, pretrained: bool = True) -> torch.nn.Module:
    """With `class_count` 0, the network returns the embedding."""
    return timm.create_model(BACKBONE, pretrained=pretrained, num_classes=class_count)


def load_images(data: str, split: str) -> ImageFolder:
    return ImageFolder(Path(data, split), TRANSFORM)


def get_task_labels(dataset: ImageFolder, tasks: str) -> list[list[int]]:
    return [[dataset.class_to_idx[name] for name in task.split(",")] for task in tasks.split("/")]


def create_loader(dataset: ImageFolder, labels: list[int], shuffle: bool = False) -> DataLoader:
    indices = [index for index, label in enumerate(dataset.targets) if label in labels]
    return DataLoader(Subset(dataset, indices), BATCH_SIZE, shuffle)


@torch.inference_mode()
def compute_task_accuracies(compute_scores, data: str, tasks: str) -> list[float]:
    test = load_images(data, "test")
    correct = [
        torch.cat([compute_scores(x).argmax(dim=1) == y for x, y in create_loader(test, labels)])
        for labels in get_task_labels(test, tasks)
    ]
    return [task.float().mean().item() for task in correct]


def write_results(output_directory: str, accuracies: list[float]) -> None:
    """Write A_K to results.json, under the key that wardround uses."""
    results = {"average_accuracy": sum(accuracies) / len(accuracies)}
    Path(output_directory, "results.json").write_text(json.dumps(results))
