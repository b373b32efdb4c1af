"""Training steps as CUDA graphs, since launching a step takes longer than a GPU needs to run it."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from wardround_client.learning.task_context import Batch
from wardround_common.runtime.devices import get_side_stream

log = logging.getLogger(__name__)

LossTensors = dict[str, Tensor]

# Optimizers and cuDNN initialize lazily in the first steps, which a graph must not capture.
_WARM_UP_STEPS = 2


@contextmanager
def use_capture_stream(device: torch.device) -> Iterator[None]:
    """Run the block on a side stream, since the default stream cannot be captured."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.synchronize(device)
    try:
        with torch.cuda.stream(get_side_stream(device, "training")):
            yield
    finally:
        torch.cuda.synchronize(device)


@dataclass(frozen=True)
class _CapturedStep:
    graph: torch.cuda.CUDAGraph
    batch: Batch
    terms: LossTensors


class CudaGraphRunner:
    """Captures `step` once per batch size and replays it. The next call overwrites a result."""

    def __init__(self, step: Callable[[Batch], LossTensors]) -> None:
        self._step = step
        self._call_counts: Counter[int] = Counter()
        self._captured_steps: dict[int, _CapturedStep | None] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, batch: Batch) -> LossTensors:
        batch_size = len(batch.labels)
        self._call_counts[batch_size] += 1
        if self._call_counts[batch_size] == _WARM_UP_STEPS + 1:
            self._captured_steps[batch_size] = self._capture(batch)
        if (captured := self._captured_steps.get(batch_size)) is None:
            return self._step(batch)
        for static_input, tensor in zip(captured.batch, batch, strict=True):
            static_input.copy_(tensor)
        captured.graph.replay()
        return captured.terms

    def _capture(self, batch: Batch) -> _CapturedStep | None:
        graph, batch = torch.cuda.CUDAGraph(), Batch(*(tensor.clone() for tensor in batch))
        try:
            with torch.cuda.graph(graph, self._pool, torch.cuda.current_stream(), "thread_local"):
                return _CapturedStep(graph, batch, self._step(batch))
        except RuntimeError as error:
            # A graph retains its memory pool, and some backbones' layers cannot be captured.
            reason = str(error).partition("\n")[0]
            log.info("CUDA graph capture failed; using eager steps: %s", reason)
            self._captured_steps.clear()
            self._pool = torch.cuda.graph_pool_handle()
            return None
