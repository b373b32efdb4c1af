"""The optimized CPU layers, compared with torch's."""

import copy
from unittest.mock import patch

import torch
from hypothesis import given
from hypothesis import strategies as st

from wardround_common.models import cpu_layers

use_winograd = patch.object(cpu_layers, "_is_onednn_faster", lambda: False)


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 3), st.booleans(), st.booleans())
def test_small_map_conv_matches_torch_outputs_and_gradients(height, width, stride, bias, square):
    torch.manual_seed(0)
    reference = torch.nn.Conv2d(3, 5, 3, stride, padding=1, bias=bias)
    cpu_layers.replace_layers(optimized := copy.deepcopy(reference))
    assert isinstance(optimized, cpu_layers.SmallMapConv)
    images = torch.randn(2, 3, height, height if square else width, requires_grad=True)
    with torch.inference_mode():
        torch.testing.assert_close(optimized(images), reference(images))
    actual, expected = (
        torch.autograd.grad(layer(images).square().sum(), [images, *layer.parameters()])
        for layer in (optimized, reference)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@use_winograd
@given(st.integers(1, 16), st.integers(1, 20), st.booleans())
def test_winograd_conv_matches_torch_outputs_and_gradients(side, batch_size, bias):
    torch.manual_seed(0)
    reference = torch.nn.Conv2d(64, 66, 3, padding=1, bias=bias)
    cpu_layers.replace_layers(optimized := copy.deepcopy(reference))
    images = torch.randn(batch_size, 64, side, side, requires_grad=True)
    outputs = [layer(images) for layer in (optimized, reference)]
    gradients = [
        torch.autograd.grad(output.square().sum(), [images, *layer.parameters()])
        for output, layer in zip(outputs, (optimized, reference), strict=True)
    ]
    assert outputs[0].grad_fn.name() != outputs[1].grad_fn.name()
    for actual, expected in [outputs, *zip(*gradients, strict=True)]:
        assert (actual - expected).norm() < 1e-5 * expected.norm()


@use_winograd
def test_frozen_conv_follows_changes_of_its_weight_and_map_size():
    cpu_layers.replace_layers(layer := torch.nn.Conv2d(64, 64, 3, padding=1).requires_grad_(False))

    def assert_matches_torch(side):
        images = torch.randn(2, 64, side, side, requires_grad=True)
        with torch.inference_mode():
            actual = layer(images)
        expected = torch.conv2d(images, layer.weight, layer.bias, padding=1)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
        layer(images).sum().backward()

    assert_matches_torch(4)
    layer.weight.mul_(2)
    assert_matches_torch(4)
    layer.weight = torch.nn.Parameter(-layer.weight, requires_grad=False)
    assert_matches_torch(4)
    assert_matches_torch(2)


def test_linear_through_onednn_matches_torch(monkeypatch):
    monkeypatch.setattr(cpu_layers, "_is_onednn_faster", lambda: True)
    reference, rows = torch.nn.Linear(7, 5), torch.randn(2, 3, 7)
    cpu_layers.replace_layers(optimized := copy.deepcopy(reference))
    with torch.inference_mode():
        torch.testing.assert_close(optimized(rows), reference(rows))
