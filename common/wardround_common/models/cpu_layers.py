"""Faster CPU implementations of torch layers, equal up to floating-point rounding."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional

from wardround_common.models import winograd

# On larger maps, Winograd's transforms cost more than the multiplications that they save.
_MIN_CHANNELS_PER_PX, _MIN_CHANNELS = 4, 64
# oneDNN vectorizes convolutions along rows, and runs at a third of its speed on rows this short.
_SMALL_MAP_PX = 4


def replace_layers(model: nn.Module) -> None:
    """Replace the linear and plain 3x3 convolution layers of `model` in place."""
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = _Linear
        elif type(layer) is nn.Conv2d and _is_plain_3x3(layer):
            layer.__class__ = SmallMapConv


def _is_plain_3x3(layer: nn.Conv2d) -> bool:
    geometry = (layer.kernel_size, layer.padding, layer.dilation, layer.groups, layer.padding_mode)
    return geometry == ((3, 3), (1, 1), (1, 1), 1, "zeros") and len(set(layer.stride)) == 1


@cache
def _is_onednn_faster() -> bool:
    """torch uses MKL for float32, which uses AVX-512 only on Intel CPUs. Only AMD's have SSE4a."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_f") and capabilities.get("sse4a"))


def _is_float32(weight: Tensor) -> bool:
    return weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def _apply_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a linear map, through oneDNN for float32 inference where that is faster."""
    if not _is_float32(weight) or torch.is_grad_enabled() or not _is_onednn_faster():
        return functional.linear(rows, weight, bias)
    product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return product


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _apply_linear(input, self.weight, self.bias)


class SmallMapConv(nn.Conv2d):
    """A 3x3 convolution by matrix products on small maps: Winograd's algorithm, or else im2col."""

    _cached_kernel: tuple[Tensor, tuple[int, int], Tensor] | None = None
    """The weight, the map's side with the weight's version, and their transformed kernel."""

    def forward(self, input: Tensor) -> Tensor:
        (batch_size, channels, side, width), stride = input.shape, self.stride[0]
        output_side = -(-side // stride)
        is_deep = min(channels, self.out_channels) >= max(
            _MIN_CHANNELS, _MIN_CHANNELS_PER_PX * side
        )
        # Winograd's products go through MKL, and lose to direct convolution where oneDNN is faster.
        is_mkl_float32 = _is_float32(self.weight) and not _is_onednn_faster()
        if side == width and stride == 1 and is_deep and is_mkl_float32:
            return winograd.convolve_maps(input, self._get_kernel(side), self.bias)
        if side != width or output_side > _SMALL_MAP_PX:
            return super().forward(input)
        pixels = functional.pad(input.permute(0, 2, 3, 1).flatten(1, 2), (0, 0, 0, 1))
        rows = pixels.index_select(1, _compute_tap_indices(side, stride)).view(-1, 9 * channels)
        product = _apply_linear(rows, self.weight.permute(0, 2, 3, 1).flatten(1), self.bias)
        return product.view(batch_size, output_side, output_side, -1).permute(0, 3, 1, 2)

    def _get_kernel(self, side: int) -> Tensor:
        """Return the transformed weight, which is cached while the weight is frozen."""
        weight, cached = self.weight, self._cached_kernel
        if weight.requires_grad:
            return winograd.transform_kernel(weight, side)
        if not cached or cached[0] is not weight or cached[1] != (side, weight._version):
            with torch.inference_mode(False):
                kernel = winograd.transform_kernel(weight, side)
            cached = self._cached_kernel = (weight, (side, weight._version), kernel)
        return cached[2]


@cache
@torch.inference_mode(False)
def _compute_tap_indices(side: int, stride: int) -> Tensor:
    """Return the flat input index of each output's nine taps. Index `side**2` is the padding."""
    pixels = functional.pad(torch.arange(side**2).view(side, side), (1, 1, 1, 1), value=side**2)
    return pixels.unfold(0, 3, stride).unfold(1, 3, stride).flatten()
