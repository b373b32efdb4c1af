"""A 3x3 convolution by Winograd's minimal filtering (Lavin and Gray, 2016), in torch operations.

Along one axis, a convolution is `output @ ((kernel @ weights) * (input @ pixels))` for three fixed
matrices. In two dimensions that takes a quarter of the multiplications over pairs of channels.
The transforms amplify rounding errors about tenfold, so this is for float32 only.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The transforms of a chunk of this size fit in the processor's caches.
_CHUNK_ELEMENTS = 2**18
_TILE_SIZE = 4
# F(4, 3), at the interpolation points 0, ±1, ±2 and infinity.
_TILE_INPUT = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_TILE_KERNEL = [
    [1 / 4, 0, 0],
    [-1 / 6, -1 / 6, -1 / 6],
    [-1 / 6, 1 / 6, -1 / 6],
    [1 / 24, 1 / 12, 1 / 6],
    [1 / 24, -1 / 12, 1 / 6],
    [0, 0, 1],
]
_TILE_OUTPUT = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
# A map below the tile size is mostly padding. These are its input, kernel and output matrices.
_SMALL_TRANSFORMS = {
    1: ([[1]], [[0, 1, 0]], [[1]]),
    2: ([[1, 1], [0, 1], [1, 0]], [[0, 1, 0], [0, -1, 1], [1, -1, 0]], [[1, 1, 0], [1, 0, 1]]),
}


class _Transforms(NamedTuple):
    input: Tensor
    """(points * tiles, side), with the zero padding folded in."""
    kernel: Tensor
    """(points, 3)"""
    output: Tensor
    """(side, points * tiles)"""


def transform_kernel(weight: Tensor, side: int) -> Tensor:
    """Transform (out, in, 3, 3) weights for maps of `side` px, to (points², out, in)."""
    matrix = _get_transforms(side).kernel
    # The taps' order is the channels-last memory order, and the products' is (column, row).
    transform = torch.einsum("iy,jx->jiyx", matrix, matrix).reshape(-1, 9)
    taps = weight.permute(0, 2, 3, 1).flatten(1, 2)
    return _multiply_batch(transform, taps).transpose(0, 1)


def convolve_maps(maps: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve (batch, in, side, side) `maps`, padded by 1, with a transformed `kernel`."""
    chunks = maps.split(max(1, _CHUNK_ELEMENTS // math.prod(maps.shape[1:])))
    output = torch.cat([_convolve_chunk(chunk, kernel) for chunk in chunks])
    return (output if bias is None else output.add_(bias)).permute(0, 3, 1, 2)


def _convolve_chunk(maps: Tensor, kernel: Tensor) -> Tensor:
    """Return (batch, side, side, out). Each transform multiplies along a row, then a column."""
    batch_size, channel_count, side, _ = maps.shape
    transforms = _get_transforms(side)
    point_count = len(transforms.kernel)
    rows = _multiply_batch(transforms.input, maps.permute(2, 3, 0, 1).reshape(side, side, -1))
    tiles = _multiply_batch(transforms.input, rows.view(side, point_count, -1).transpose(0, 1))
    products = _BatchedLinear.apply(tiles.view(len(kernel), -1, channel_count), kernel)
    rows = _multiply_batch(transforms.output, products.view(point_count, len(transforms.input), -1))
    rows = rows.transpose(0, 1).reshape(side, len(transforms.input), -1)
    return (
        _multiply_batch(transforms.output, rows)
        .view(side, side, batch_size, -1)
        .permute(2, 0, 1, 3)
    )


class _BatchedLinear(torch.autograd.Function):
    """`rows @ weight.mT`. Autograd would return the weight's gradient transposed, and copy it."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(rows, weight)
        return rows @ weight.mT

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        rows, weight = context.saved_tensors
        return gradient @ weight, gradient.mT @ rows if context.needs_input_grad[1] else None


def _multiply_batch(matrix: Tensor, batch: Tensor) -> Tensor:
    """`matmul` would copy a batch that needs a gradient into a transposed matrix."""
    return torch.bmm(matrix.expand(len(batch), -1, -1), batch)


@cache
@torch.inference_mode(False)
def _get_transforms(side: int) -> _Transforms:
    if side in _SMALL_TRANSFORMS:
        return _Transforms(*(torch.tensor(matrix).float() for matrix in _SMALL_TRANSFORMS[side]))
    tile_count = math.ceil(side / _TILE_SIZE)
    padded = torch.eye(tile_count * _TILE_SIZE + 2)[:, 1 : side + 1]
    windows = padded.unfold(0, _TILE_SIZE + 2, _TILE_SIZE)
    inputs = torch.einsum("pw,tsw->pts", torch.tensor(_TILE_INPUT).float(), windows)
    outputs = torch.einsum("tu,op->topu", torch.eye(tile_count), torch.tensor(_TILE_OUTPUT).float())
    return _Transforms(
        inputs.flatten(0, 1), torch.tensor(_TILE_KERNEL), outputs.flatten(2).flatten(0, 1)[:side]
    )
