"""FLARE's server builds its model from a class and that class's arguments."""

import torch
import workload


class Classifier(torch.nn.Module):
    def __init__(self, class_count: int, pretrained: bool = True):
        super().__init__()
        self.network = workload.create_network(class_count, pretrained)

    def forward(self, images):
        return self.network(images)
