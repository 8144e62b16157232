"""Kernel generators for attention: one kernel for usual heads, and otherwise two products and a softmax."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from dataflow_rt.backends.cuda.chains import emit_loop
from dataflow_rt.backends.cuda.compiling import kernel_source
from dataflow_rt.backends.cuda.expressions import C_TYPES, PTX_TYPES
from dataflow_rt.backends.cuda.launching import Kernel, blocks_for, card, float_word, picking
from dataflow_rt.backends.cuda.loops import Read
from dataflow_rt.backends.cuda.memory import is_dense
from dataflow_rt.backends.cuda.problems import Candidate
from dataflow_rt.backends.cuda.products import Products
from dataflow_rt.backends.cuda.tuning import emit_fastest
from dataflow_rt.ir.graph import Operation
from dataflow_rt.lowering.site import Site, any_strides
from dataflow_rt.ops.fused import ElementStep
from dataflow_rt.scheduler.tensors import Tensor

_TILE, _THREADS = 64, 128
# cuDNN takes a second to compile its kernel, which is no quicker than ours on fewer keys.
_LEAST_KEYS_FOR_CUDNN = 256


def is_fusable(operation: Operation) -> bool:
    q, _, v = (operand.type for operand in operation.operands[:3])
    depth = q.shape[-1]
    if q.dtype is None or q.rank > 4 or depth != v.shape[-1] or depth not in range(16, 129, 16):
        return False
    return card().capability >= 80 and _shared_bytes(q.dtype, int(depth)) < card().most_shared_bytes


def _shared_bytes(dtype: np.dtype, depth: int) -> int:
    """Queries, and two pairs of keys and values. In float32: one pair, and the softmax's shares."""
    tile = _TILE * (depth * dtype.itemsize + 16)
    return 3 * tile + _TILE * (_TILE + 8) * 4 if dtype == np.float32 else 5 * tile


def generate_fused(site: Site) -> None:
    rank = site.operand(0).type.rank
    swapped = (*range(rank - 2), rank - 1, rank - 2)
    q, k, v = (site.input(at, order, _has_dense_rows) for at, order in enumerate((None, swapped, None)))
    mask = site.input(3, fits=any_strides) if site.has_input(3) else None
    # Heads end up side by side, which is how the next product wants them.
    order = (0, 2, 1, 3) if rank == 4 else tuple(range(rank))
    y = site.output(0, order, is_dense).transposed(order)
    heads = (1, 1, *y.shape[:-2])[-2:]
    q, k, v, y = (x.broadcast_to((*heads, *x.shape[-2:])) for x in (q, k, v, y))
    mask = mask and mask.broadcast_to((*heads, q.shape[2], k.shape[2]))
    settings = (site.attributes["scale"], site.attributes["nan_to_zero"])
    problem = ("attention", settings, [x and (x.dtype, x.shape, x.strides) for x in (q, k, v, mask, y)])
    emit_fastest(site, problem, partial(_candidates, q, k, v, mask, y, *settings), [q, k, v, mask], y)


def _has_dense_rows(tensor: Tensor) -> bool:
    return tensor.strides[-1] == 1 and all(
        n >= 0 and n % 8 == 0 for n in (tensor.offset, *tensor.strides[:-1])
    )


def _candidates(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, y: Tensor, scale: float, nan_to_zero: bool
) -> list[Candidate]:
    batch, heads, queries, depth = q.shape
    source = kernel_source(
        "tiles",
        "attention_frame",
        *(["float_attention"] if q.dtype == np.float32 else ["tensor_cores", "attention"]),
        T=C_TYPES[q.dtype],
        PTX_TYPE=f'"{PTX_TYPES[q.dtype.name]}"',
        DEPTH=depth,
        MASK=0 if mask is None else 2 if mask.strides[2] else 1,
        MASK_TYPE=C_TYPES[(mask or q).dtype],
    )
    strides = [*(stride for x in (q, k, v, y) for stride in x.strides[:3]), *(mask or q).strides]
    numbers = [heads, queries, k.shape[2], float_word(scale), nan_to_zero, *strides]
    grid = (batch * heads * blocks_for(queries, _TILE), 1)
    kernel = Kernel(source, grid, (_THREADS, 1), numbers, _shared_bytes(q.dtype, depth))
    ours = Candidate("ours", picking(kernel, range(5)))
    # cuDNN gives zeros for a row that a finite mask hides wholly, where the definition gives the mean.
    is_shared = any(
        size > 1 and not stride for x in (q, k, v) for size, stride in zip(x.shape, x.strides, strict=True)
    )
    if mask or nan_to_zero or is_shared or q.dtype == np.float32 or k.shape[2] < _LEAST_KEYS_FOR_CUDNN:
        return [ours]
    from dataflow_rt.backends.cuda.cudnn_graphs import attentions

    # Axes of size 1 get the stride that a dense tensor would have.
    q, k, v, y = (replace(x, strides=tuple(stride or x.size for stride in x.strides)) for x in (q, k, v, y))
    return [ours, *attentions(q, k, v, y, scale)]


def generate_in_steps(products: Products, site: Site) -> None:
    """Scores are float32 whatever the operands are, since they are unscaled when they are stored."""
    q, keys = (_widened(site, site.input(index, fits=any_strides)) for index in range(2))
    y = site.output(fits=is_dense)
    scores = site.extra((*y.shape[:-1], keys.shape[-1]))
    products.emit_matmul(site, q.broadcast_to((*y.shape[:-2], *q.shape[-2:])), keys, scores)
    masks = [site.input(3, fits=any_strides)] if site.has_input(3) else []
    reads = list(map(Read, (scores, *masks)))
    steps = [ElementStep("Scale", {"factor": site.attributes["scale"]}, (0,))]

    def then(operator: str, *others: int, **attributes: object) -> None:
        steps.append(ElementStep(operator, attributes, (len(reads) + len(steps) - 1, *others)))

    if masks:
        then("AddMask", 1)
    then("Softmax")
    if site.attributes["nan_to_zero"]:
        then("NaNToZero")
    then("Cast", to=y.dtype, round_mode="up")
    shares = scores if y.dtype == scores.dtype else site.extra(scores.shape, y.dtype)
    emit_loop(site, reads, steps, shares)
    products.emit_matmul(site, shares, site.input(2, fits=any_strides), y)


def _widened(site: Site, x: Tensor) -> Tensor:
    if x.dtype == np.float32:
        return x
    wide = site.extra(x.shape)
    emit_loop(site, [Read(x)], [ElementStep("Cast", {"to": wide.dtype, "round_mode": "up"}, (0,))], wide)
    return wide
