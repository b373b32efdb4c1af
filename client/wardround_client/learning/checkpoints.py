"""A learner's state at the end of an epoch, stored as safetensors followed by a checksum."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from wardround_client import verified_files
from wardround_client.learning.method import Learner
from wardround_common.encoder import to_serializable_tensors

_ALWAYS_SAVE_BYTES = 5e6
_WEIGHT_BYTES_PER_S = 5e6

Losses = list[dict[str, float]]
"""The mean of each loss term over each logging interval of the finished epochs."""


def should_save(learner: Learner[Any], unsaved_s: float) -> bool:
    """Return whether `unsaved_s` seconds of training justify the time to write a checkpoint.

    On a GPU, an epoch can take less time than writing its checkpoint.
    """
    size = sum(parameter.nbytes for parameter in learner.parameters())
    return size < max(_ALWAYS_SAVE_BYTES, _WEIGHT_BYTES_PER_S * unsaved_s)


def save_checkpoint(path: Path, learner: Learner[Any], losses: Losses) -> None:
    """Write the checkpoint, and delete those of other jobs."""
    tensors = {f"learner/{name}": tensor for name, tensor in learner.state_dict().items()}
    for optimizer_index, optimizer in enumerate(learner.optimizers):
        for parameter, state in optimizer.state_dict()["state"].items():
            tensors |= {
                f"{optimizer_index}/{parameter}/{name}": value for name, value in state.items()
            }
    tensors["losses"] = torch.tensor(list(json.dumps(losses).encode()), dtype=torch.uint8)
    with verified_files.write_with_checksum(path) as temporary_path:
        safetensors.torch.save_file(to_serializable_tensors(tensors), temporary_path)
    for other in set(path.parent.iterdir()) - {path}:
        other.unlink()


def restore_checkpoint(path: Path, learner: Learner[Any]) -> Losses:
    """Load the checkpoint into `learner` and return its losses. Skip a missing or corrupt one."""
    if not verified_files.has_valid_checksum(path):
        return []
    tensors = safetensors.torch.load(verified_files.read_without_checksum(path))
    learner.load_state_dict(_filter_by_prefix("learner/", tensors))
    for optimizer_index, optimizer in enumerate(learner.optimizers):
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        states: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key, value in _filter_by_prefix(f"{optimizer_index}/", tensors).items():
            index, name = key.split("/")
            parameter = parameters[int(index)]
            # Fused optimizers ignore strides, so a moment needs its parameter's memory layout.
            if value.shape == parameter.shape:
                value = torch.empty_like(parameter).copy_(value)
            states[int(index)][name] = value
        optimizer.load_state_dict({**optimizer.state_dict(), "state": states})
    losses: Losses = json.loads(tensors["losses"].numpy().tobytes())
    return losses


def _filter_by_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): value for k, value in tensors.items() if k.startswith(prefix)}
