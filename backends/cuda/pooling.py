"""Kernel generators for pools and reductions, which sum in float32."""

from __future__ import annotations

import math

from dataflow_rt.backends.cuda.compiling import kernel_source
from dataflow_rt.backends.cuda.expressions import C_TYPES
from dataflow_rt.backends.cuda.functions import Launched
from dataflow_rt.backends.cuda.launching import Kernel, blocks_for, index_type, pack_size
from dataflow_rt.backends.cuda.memory import is_dense
from dataflow_rt.ir.graph import Operation
from dataflow_rt.lowering.site import Site, any_strides, channels_last
from dataflow_rt.ops.windows import resolve_window

REDUCTIONS = ("GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceMax", "ReduceSum")
_THREADS = 256
# One block walks the whole length, so CuPy's reductions are better beyond this.
_LONGEST_REDUCTION = 1 << 17


def generate_pool(site: Site) -> None:
    order = channels_last(site.operand(0).type.rank)
    x, y = site.input(0, order, is_dense), site.output(0, order, is_dense)
    names = ("auto_pad", "strides", "dilations", "pads", "ceil_mode")
    attributes = site.attributes
    window = resolve_window(
        x.shape[1:-1], attributes["kernel_shape"], **{name: attributes[name] for name in names}
    )
    axes = [(1, 1, 1, 1, 0, 0, 1)] * (4 - len(order))
    for axis, size in enumerate(x.shape[1:-1]):
        before, after = window.pads_before[axis], window.pads_after[axis]
        first, end = (-before, size + after) if attributes.get("count_include_pad") else (0, size)
        axes.append(
            (size, window.output[axis], window.strides[axis], window.dilations[axis], before, first, end)
        )
    pack = pack_size(x.shape[-1], x.dtype.itemsize)
    threads = y.size // pack
    source = kernel_source(
        "pool",
        T=C_TYPES[x.dtype],
        PACK=pack,
        Index=index_type(threads + _THREADS),
        LARGEST=int(site.operation.type == "MaxPool"),
        KERNEL_HEIGHT=(1, *window.kernel)[-2],
        KERNEL_WIDTH=window.kernel[-1],
    )
    numbers = [threads, x.shape[-1] // pack, *axes[0], *axes[1]]
    site.emit(Launched(Kernel(source, (blocks_for(threads, _THREADS), 1), (_THREADS, 1), numbers)), [x], [y])


def reduced_axes(operation: Operation) -> list[int]:
    """Empty where our kernel does not apply."""
    x, axes = operation.operands[0].type, operation.input(1)
    if operation.type.startswith("Global"):
        listed = list(range(2, x.rank))
    elif axes is not None and axes.type.value is None:
        return []
    else:
        every = [] if operation.attributes["noop_with_empty_axes"] else list(range(x.rank))
        listed = sorted({axis % x.rank for axis in axes.type.ints()}) if axes else every
    return listed if math.prod(int(x.shape[axis]) for axis in listed) <= _LONGEST_REDUCTION else []


def generate_reduction(site: Site) -> None:
    axes = reduced_axes(site.operation)
    lying = site.input(0, fits=any_strides).order
    kept = [axis for axis in lying if axis not in axes]
    # As it lies, if the reduced axes are neighbours there.
    outer = min(map(lying.index, axes))
    order = [*kept[:outer], *(axis for axis in lying if axis in axes), *kept[outer:]]
    x = site.input(0, order, is_dense)
    keeps_axes = site.operation.outputs[0].type.rank == len(order)
    y = site.output(0, order if keeps_axes else [sorted(kept).index(axis) for axis in kept], is_dense)

    length, inner = x.size // y.size, math.prod(x.shape[outer + len(axes) :])
    pack = pack_size(inner, x.dtype.itemsize)
    across = min(1 << (inner // pack - 1).bit_length(), 32 if length < 512 else 4)
    along = min(_THREADS // across, 1 << (length - 1).bit_length())
    blocks_across = blocks_for(inner // pack, across)
    kind = site.operation.type
    source = kernel_source(
        "reduce", T=C_TYPES[x.dtype], PACK=pack, THREADS=_THREADS, LARGEST=int("Max" in kind)
    )
    numbers = [
        length,
        inner // pack,
        blocks_across,
        length if kind in ("GlobalAveragePool", "ReduceMean") else 1,
    ]
    kernel = Kernel(source, (y.size // inner * blocks_across, 1), (across, along), numbers)
    site.emit(Launched(kernel), [x], [y])
