"""The encoder: a timm backbone with input normalization that returns every stage's feature map."""

import copy
from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from wardround_common.arrays import Floats
from wardround_common.models import cpu_layers, pooling
from wardround_common.models.backbone import compute_stage_maps, create_meta_backbone
from wardround_common.models.batch_norm_fusion import fuse_batch_norm
from wardround_common.models.encoder_spec import EncoderSpec
from wardround_common.runtime.devices import map_parallel, to_device, use_precision

Pixels = NDArray[np.uint8]
"""(height, width, 3), or a batch of such images."""

# Rounding to float16 errs by at most half of this, within its range.
_MAX_ROUNDING_ERROR = torch.finfo(torch.half).eps
_PIXELS_PER_BATCH = 64 * 64 * 64


def embedding_of(maps: list[Tensor]) -> Tensor:
    """Compute the embedding: the spatial mean of the last stage's feature map.

    Args:
        maps: The output of an `Encoder`: one (batch, channels, height, width) tensor per stage.

    Returns:
        A (batch, `spec.embedding_width`) tensor.
    """
    return maps[-1].mean(dim=(2, 3))


def extract_features(maps: list[Tensor]) -> Tensor:
    """Concatenate each earlier stage's spatial mean and standard deviation, then the embedding.

    Args:
        maps: The output of an `Encoder`: one (batch, channels, height, width) tensor per stage.

    Returns:
        A (batch, `spec.feature_width`) tensor.
    """
    features = [item for stage in maps[:-1] for item in pooling.compute_spatial_moments(stage)]
    return torch.cat([*features, embedding_of(maps)], dim=1)


def as_images(pixels: Pixels, device: torch.device) -> Tensor:
    """Convert a batch of pixels to channels-last (batch, 3, height, width) floats in [0, 1]."""
    return to_device(torch.tensor(pixels), device).permute(0, 3, 1, 2) / 255


class Encoder(nn.Module):
    """A backbone and its input normalization, as described by `spec`."""

    mean: Tensor
    std: Tensor
    dtype = torch.float32
    """The compute precision of the backbone. Output feature maps are always float32."""

    def __init__(self, spec: EncoderSpec, backbone: nn.Module) -> None:
        super().__init__()
        self.spec = spec
        self.backbone = backbone
        self.register_buffer("mean", torch.tensor(spec.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(spec.std).view(3, 1, 1), persistent=False)

    @classmethod
    def load(
        cls,
        spec: EncoderSpec,
        weights: bytes,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
    ) -> Self:
        """Load safetensors `weights` onto `device`, in evaluation mode, to compute in `dtype`."""
        template = create_meta_backbone(spec.backbone, spec.backbone_arguments, spec.image_size)
        backbone = copy.deepcopy(template)
        tensors = safetensors.torch.load(weights)
        for name, tensor in tensors.items():
            tensor_dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            layout = torch.channels_last if tensor.dim() == 4 else torch.contiguous_format
            tensors[name] = tensor.to(device, tensor_dtype, copy=True, memory_format=layout)
        backbone.load_state_dict(tensors, assign=True)
        encoder = cls(spec, backbone).to(device)
        encoder.dtype = dtype
        return encoder.eval()

    def prepare_for_training(self) -> Self:
        """Substitute faster CPU layers in place. The encoder can no longer be exported."""
        if self.mean.is_cpu:
            cpu_layers.replace_layers(self.backbone)
        return self

    def prepare_for_inference(self) -> Self:
        """Optimize for inference in place. The encoder can no longer be trained or dumped."""
        example = self.mean.new_zeros(1, 3, self.spec.image_size, self.spec.image_size)
        fuse_batch_norm(self.backbone, example)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                layer.to(self.dtype)  # Autocast would repeat this cast for every batch.
        if self.mean.is_cpu:
            cpu_layers.replace_layers(self.backbone)
        return self.requires_grad_(False)

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def dump(self, *, half_precision: bool = False) -> bytes:
        """Serialize the backbone's weights as safetensors.

        Args:
            half_precision: Round kernels and matrices to float16, unless one overflows or
                underflows. The rounding error is below the noise of training.
        """
        tensors = self.backbone.state_dict()
        for name, tensor in tensors.items() if half_precision else ():
            if tensor.dim() > 1 and tensor.is_floating_point():
                rounded = tensor.half()
                if torch.dist(rounded.float(), tensor) <= _MAX_ROUNDING_ERROR * tensor.norm():
                    tensors[name] = rounded
        return safetensors.torch.save(to_serializable_tensors(tensors))

    def forward(self, images: Tensor) -> list[Tensor]:
        """Compute the feature maps of a batch.

        Args:
            images: (batch, 3, size, size) floats in [0, 1], or bags of such images, (batch,
                instances, 3, size, size), in which an instance that is all -1 is padding.

        Returns:
            One float32 (batch, channels, height, width) tensor per stage. A bag's instances are
            pooled into one map.
        """
        if images.dim() == 5:
            instances, is_present = pooling.select_instances(images)
            sizes = is_present.sum(dim=1).tolist()
            return [pooling.pool_maps(stage, sizes, self.spec.pooling) for stage in self(instances)]
        images = (images - self.mean) / self.std
        with use_precision(images.device, self.dtype):
            return [stage.float() for stage in compute_stage_maps(self.backbone, images)]

    @property
    def inference_batch_size(self) -> int:
        """On a CPU, small enough for a batch's feature maps to fit in the processor's caches."""
        pixels = _PIXELS_PER_BATCH * (16 if self.mean.is_cuda else 1)
        return max(1, pixels // self.spec.image_size**2)

    @torch.inference_mode()
    def compute_features(self, pixels: Pixels) -> Floats:
        """Compute (images, features). A batch that runs out of GPU memory is split in two."""
        try:
            return extract_features(self(as_images(pixels, self.device))).cpu().numpy()
        except torch.OutOfMemoryError:
            if len(pixels) == 1:
                raise
        return np.concatenate([self.compute_features(half) for half in np.array_split(pixels, 2)])

    def iter_case_features(self, cases: Iterable[Pixels]) -> Iterator[Floats]:
        """Yield (cases, features) batches. A case's row is pooled over its instances."""
        # Some timm models collect feature maps through hooks, which are not thread-safe.
        has_hooks = any(
            layer._forward_hooks or layer._forward_pre_hooks for layer in self.modules()
        )
        map_batches = map_parallel if self.mean.is_cpu and not has_hooks else map
        return map_batches(self._compute_case_features, self._iter_batches(cases))

    def _iter_batches(self, cases: Iterable[Pixels]) -> Iterator[list[Pixels]]:
        batch: list[Pixels] = []
        slab_count = 0
        for case in cases:
            batch.append(case)
            if (slab_count := slab_count + len(case)) >= self.inference_batch_size:
                yield batch
                batch, slab_count = [], 0
        if batch:
            yield batch

    def _compute_case_features(self, cases: list[Pixels]) -> Floats:
        features = self.compute_features(np.concatenate(cases))
        if len(features) == len(cases):
            return features
        bags = torch.from_numpy(features).split(list(map(len, cases)))
        return torch.stack([pooling.pool_instances(bag, self.spec.pooling) for bag in bags]).numpy()


def to_serializable_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copy tensors into the form that safetensors requires: CPU, contiguous and untied."""
    return {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }
