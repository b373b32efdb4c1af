"""A plain timm and DataLoader loop that labels images. Arguments: DIRECTORY CLASS_COUNT OUT

The classifier is untrained, which costs the same as a trained one.
"""

import csv
import sys
from pathlib import Path

import torch
import workload
from PIL import Image
from torch.utils.data import DataLoader, Dataset


class ImageFileDataset(Dataset):
    def __init__(self, directory):
        self.paths = sorted(Path(directory).iterdir())

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        return workload.TRANSFORM(Image.open(path).convert("RGB")), str(path)


directory, class_count, output_directory = sys.argv[1], int(sys.argv[2]), sys.argv[3]
model = workload.create_network(class_count).eval()
with (
    torch.inference_mode(),
    Path(output_directory, "predictions.csv").open("w", newline="") as file,
):
    writer = csv.writer(file)
    writer.writerow(["path", "label", "confidence", *(f"p_{n}" for n in range(class_count))])
    for images, paths in DataLoader(ImageFileDataset(directory), workload.BATCH_SIZE):
        for path, row in zip(paths, model(images).softmax(dim=1).tolist(), strict=True):
            writer.writerow([path, row.index(max(row)), max(row), *row])
