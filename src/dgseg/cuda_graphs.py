"""Replaying a function's kernels from CUDA graphs, which removes the cost of launching them from Python."""

import gc
import os
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

ENVIRONMENT_VARIABLE = "DGSEG_CUDA_GRAPHS"
"""Setting it to 1 enables CUDA graphs."""

_EAGER_CALL_COUNT = 3
"""Calls with one key that run eagerly, so that libraries have chosen their kernels before the capture."""
_MAX_GRAPH_COUNT = 8
_MAX_KEY_COUNT = 1024
_CAPTURE_LOCK = threading.Lock()


def can_capture(device: torch.device) -> bool:
    """Whether CUDA graphs are enabled on `device`. They are untested on ROCm."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None and torch.cuda.is_available()
    return is_nvidia and os.environ.get(ENVIRONMENT_VARIABLE) == "1"


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any


class GraphCache:
    """Runs functions of tensors eagerly until their input shapes repeat, and from a CUDA graph after that.

    A function must launch the same kernels whenever its key and input shapes are the same, and must not
    synchronise with the host. Tensors that it reads besides its inputs may only change in place. All graphs
    share one memory pool, so a call's outputs are valid only until the next call.
    """

    def __init__(self) -> None:
        self._call_counts: Counter[Hashable] = Counter()
        self._captures: dict[Hashable, _Capture] = {}
        self._stream: torch.cuda.Stream | None = None

    def __len__(self) -> int:
        return len(self._captures)

    def __reduce__(self) -> Any:
        return GraphCache, ()  # a graph refers to the memory of the original's tensors

    def run[ResultT](
        self, function: Callable[..., ResultT], inputs: Sequence[Tensor], key: Hashable = None
    ) -> ResultT:
        key = key, *((tensor.shape, tensor.stride(), tensor.dtype) for tensor in inputs)
        if key not in self._captures:
            if len(self._call_counts) == _MAX_KEY_COUNT:
                self._call_counts.clear()
            self._call_counts[key] += 1
            if len(self) == _MAX_GRAPH_COUNT or self._call_counts[key] <= _EAGER_CALL_COUNT:
                return self._run_eagerly(function, inputs)
            self._captures[key] = self._capture(function, inputs)
        capture = self._captures[key]
        for buffer, tensor in zip(capture.inputs, inputs, strict=True):
            buffer.copy_(tensor)
        capture.graph.replay()
        return capture.outputs

    def _run_eagerly[ResultT](self, function: Callable[..., ResultT], inputs: Sequence[Tensor]) -> ResultT:
        """Call `function` on the capture stream, for which cuBLAS and autograd keep their own state.

        A gradient accumulator that outlives a call keeps its stream, which a capture must not leave.
        """
        self._stream = self._stream or torch.cuda.Stream()
        self._stream.wait_stream(current := torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                return function(*inputs)
        finally:
            current.wait_stream(self._stream)

    def _capture(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> _Capture:
        graph, buffers = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs]
        pool = next((capture.graph.pool() for capture in self._captures.values()), None)
        gc.collect()  # destroying an unreachable graph during the capture would invalidate it
        # "thread_local" lets loader threads pin memory during the capture.
        with _CAPTURE_LOCK, torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
            outputs = function(*buffers)
        return _Capture(graph, buffers, outputs)
