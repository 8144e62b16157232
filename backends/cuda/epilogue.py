"""A pass over a product's result, for what the product's own kernel leaves out."""

from __future__ import annotations

from dataflow_rt.backends.cuda.launching import Launch
from dataflow_rt.backends.cuda.loops import Read, loop_launch
from dataflow_rt.backends.cuda.problems import BIAS, RESIDUAL, WORKSPACE, Product, Y
from dataflow_rt.ops.fused import ElementStep
from dataflow_rt.scheduler.tensors import Tensor


def finishing_pass(done: Product, wanted: Product, partial_sums: int = 0) -> Launch:
    """It starts from the result, or from that many partial sums in the workspace."""
    y = Tensor.contiguous("", wanted.sum_dtype, (wanted.rows, wanted.filters))
    # Each term is a position among the launch's addresses, the bytes to go past it, and a tensor.
    terms = [(WORKSPACE, index * y.size * y.dtype.itemsize, y) for index in range(partial_sums)] or [
        (Y, 0, y)
    ]
    if wanted.has_bias and not done.has_bias:
        terms.append((BIAS, 0, y.narrowed(0, 0, 1)))
    if wanted.has_residual and not done.has_residual:
        terms.append((RESIDUAL, 0, y))
    steps = [ElementStep("Sum", {}, tuple(range(len(terms))))]
    if wanted.activation and not done.activation:
        steps.append(ElementStep("Activation", {"activation": wanted.activation}, (len(terms),)))
    launch = loop_launch([Read(tensor) for *_, tensor in terms], steps, y)
    return lambda addresses, lane: launch(
        [*(addresses[at] + past for at, past, _ in terms), addresses[Y]], lane
    )
