"""Chooses among candidates by timing them on the card, once for each problem in a process."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from threading import Lock

import cupy

from dataflow_rt.backends.cuda.functions import Launched
from dataflow_rt.backends.cuda.launching import Launch, capture
from dataflow_rt.backends.cuda.memory import allocate_unpooled, on_device, own_lease
from dataflow_rt.backends.cuda.problems import Candidate
from dataflow_rt.errors import ExecutionError
from dataflow_rt.lowering.site import Site
from dataflow_rt.scheduler.tensors import Tensor

_MOST_REMEMBERED = 4096
# In a graph, so that launches follow each other as they will in the model.
_REPEATS = 8
# As any float this is small and normal. Zeros would run unusually fast.
_FILLING = 0x2C

_chosen: OrderedDict[str, Candidate] = OrderedDict()
_LOCK = Lock()


def emit_fastest(
    site: Site,
    problem: object,
    candidates: Callable[[], Sequence[Candidate]],
    inputs: Sequence[Tensor | None],
    output: Tensor,
) -> None:
    """A problem is known by its `repr`. Candidates take the inputs, the output and a workspace."""
    tensors = [tensor or inputs[0] or output for tensor in inputs]
    key = repr(problem)
    with _LOCK:
        if key not in _chosen:
            if not (found := candidates()):
                raise ExecutionError(f"{site.operation}: no GPU kernel can run it; place it on the CPU")
            _chosen[key] = _fastest(found, [*inputs, output]) if len(found) > 1 else found[0]
            if len(_chosen) > _MOST_REMEMBERED:
                _chosen.popitem(last=False)
        name, launch, workspace_bytes = _chosen[key]
    workspace = site.extra([workspace_bytes], "uint8")
    site.emit(Launched(launch), tensors, [output], [workspace], f"{_operator_of(site)} ({name})")


def _operator_of(site: Site) -> str:
    return site.attributes["steps"][-1].operator if "steps" in site.attributes else site.operation.type


@on_device
def _fastest(candidates: Sequence[Candidate], tensors: Sequence[Tensor | None]) -> Candidate:
    workspace_bytes = max(candidate.workspace_bytes for candidate in candidates)
    blocks = [allocate_unpooled(nbytes) for nbytes in (*map(_span, tensors), workspace_bytes)]
    for block in blocks:
        cupy.cuda.runtime.memsetAsync(block.data.ptr, _FILLING, block.size, own_lease().stream.ptr)
    addresses = [block.data.ptr for block in blocks]
    return min(candidates, key=lambda candidate: seconds_of(candidate.launch, addresses))


def _span(tensor: Tensor | None) -> int:
    if tensor is None:
        return 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.strides, strict=True))
    return (last + 1) * tensor.dtype.itemsize


def seconds_of(launch: Launch, addresses: Sequence[int]) -> float:
    stream = own_lease().stream
    once = partial(launch, addresses, own_lease().lane(stream))
    once()  # Libraries load a kernel at its first launch.

    def repeat() -> None:
        for _ in range(_REPEATS):
            once()

    graph = capture(stream, repeat)
    events = [cupy.cuda.Event() for _ in range(4)]
    for event in events:
        graph.launch(stream)
        event.record(stream)
    stream.synchronize()
    return float(min(map(cupy.cuda.get_elapsed_time, events, events[1:]))) / 1e3 / _REPEATS
