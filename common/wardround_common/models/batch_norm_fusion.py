"""Fusion of batch norm layers into the preceding convolutions, for inference."""

from collections import Counter
from collections.abc import Sequence

import torch
from timm.layers.norm_act import BatchNormAct2d
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.utils import fuse_conv_bn_weights

from wardround_common.models.cpu_layers import SmallMapConv


def fuse_batch_norm(backbone: nn.Module, example: Tensor) -> None:
    """Fuse each batch norm into the preceding convolution, if it is that output's only consumer.

    The autograd graph of one forward pass on `example` gives the consumers in any architecture.
    """
    call_counts: Counter[nn.Module] = Counter()
    conv_by_output: dict[Node | None, nn.Module] = {}
    input_by_norm: dict[nn.Module, Node | None] = {}

    def record_call(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        call_counts[layer] += 1
        if isinstance(layer, nn.Conv2d):
            conv_by_output[output.grad_fn] = layer
        else:
            input_by_norm[layer] = inputs[0].grad_fn

    layer_types = (nn.Conv2d, SmallMapConv, nn.BatchNorm2d, BatchNormAct2d)
    names = {layer: name for name, layer in backbone.named_modules() if type(layer) in layer_types}
    if not any(isinstance(layer, nn.BatchNorm2d) for layer in names):
        return
    hooks = [layer.register_forward_hook(record_call) for layer in names]
    with torch.enable_grad():
        consumer_counts = _count_consumers(backbone(example.requires_grad_()))
    for hook in hooks:
        hook.remove()
    for norm, source in input_by_norm.items():
        conv = conv_by_output.get(source)
        if not (isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)):
            continue
        mean, variance = norm.running_mean, norm.running_var
        if (
            mean is None
            or variance is None
            or max(consumer_counts[source], call_counts[conv], call_counts[norm]) > 1
        ):
            continue
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight, conv.bias, mean, variance, norm.eps, norm.weight, norm.bias
        )
        backbone.set_submodule(names[norm], getattr(norm, "act", nn.Identity()))


def _count_consumers(outputs: Sequence[Tensor]) -> Counter[Node | None]:
    """Count the consumers of each node in the autograd graph of `outputs`."""
    consumer_counts: Counter[Node | None] = Counter()
    pending_nodes = [output.grad_fn for output in outputs]
    while pending_nodes:
        consumer_counts[node := pending_nodes.pop()] += 1
        if node and consumer_counts[node] == 1:
            pending_nodes += [source for source, _ in node.next_functions]
    return consumer_counts
