"""Sums and products of bytes, tables, and conversions between bytes and floats."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataflow_rt.backends.cpu.generators.integer_tables import shifts_of, storage_table, unsigned_flip
from dataflow_rt.backends.cpu.generators.launching import FLOAT32, ints, launch, row_count
from dataflow_rt.backends.cpu.generators.strided import block_space, merged_axes
from dataflow_rt.backends.cpu.kernels import load_kernel
from dataflow_rt.backends.cpu.native.layout import RUN
from dataflow_rt.ir.graph import Operation
from dataflow_rt.lowering.site import Site, any_strides
from dataflow_rt.ops.fixed_point import Storage, split_multipliers
from dataflow_rt.ops.integer_arithmetic import HEADROOM_BITS, addition_multipliers, is_byte
from dataflow_rt.passes.matching import scalar

_BLOCK = 8192
_LEAST_FRACTION_BITS = 12
_RANGES_PER_CORE = 4


def arithmetic(site: Site) -> None:
    shape, attributes = tuple(map(int, site.operation.outputs[0].type.shape)), site.attributes
    lying = [site.input(index, fits=any_strides) for index in (0, 1)]
    order = max(lying, key=lambda x: x.size).broadcast_to(shape).order
    inputs = []
    for index, x in enumerate(lying):
        added = len(shape) - len(x.shape)
        own = [axis - added for axis in order if axis >= added]
        inputs.append(
            site.input(index, own).transposed(np.argsort(own).tolist()).broadcast_to(shape).transposed(order)
        )
    whole = [x for x, own in zip(inputs, lying, strict=True) if own.shape == shape]
    y = site.output(0, order, overwrite=whole)
    sizes, strides = merged_axes(*inputs, y)
    space, items = block_space(sizes, _BLOCK, _BLOCK)

    multiplies, flip = "multiplier" in attributes, unsigned_flip(inputs[0].dtype)
    multipliers = (
        (0, 0, attributes["multiplier"]) if multiplies else addition_multipliers(attributes["scales"])
    )
    shifts = shifts_of(*split_multipliers(multipliers)).T
    launch(
        site,
        load_kernel("integer_elementwise.arithmetic", int(multiplies)),
        items,
        y,
        flops=48 * y.size,
        space=space,
        strides=np.array(strides, np.int64),
        a=inputs[0],
        b=inputs[1],
        flip=flip,
        terms=np.array(
            [(zero + flip, *own[:2]) for zero, own in zip(attributes["zero_points"], shifts, strict=False)]
        ),
        sign=-attributes.get("subtract", 0),
        multiplier=ints(*shifts[2]),
        estimate=_estimate(
            multipliers,
            [zero + flip for zero in attributes["zero_points"]],
            attributes.get("subtract", False),
        ),
        storage=storage_table(attributes["storage"]),
        y=y,
    )


def _estimate(multipliers: Sequence[float], zero_points: Sequence[int], subtract: bool) -> np.ndarray:
    """A line in fixed point that lies just below the sum, and how far below it may be."""
    *shares, last = multipliers
    factors = np.array(shares) * (1, -1 if subtract else 1) * last * 2**HEADROOM_BITS
    shift = 29 - math.ceil(math.log2(256 * abs(factors).sum() + 1))
    if shift < _LEAST_FRACTION_BITS:
        return ints(0, 0, 0, 1, 0)  # Always in doubt.
    factors = np.rint(factors * 2**shift).astype(np.int64)
    # Each factor is off by half a unit for every step, and each exact rounding by one of its own units.
    error = 257 + math.ceil(4 * last * 2**shift)
    return ints(*factors, 2 ** (shift - 1) - error - factors @ zero_points, 2 * error, shift)


def _launch_map(site: Site, name: str, **arguments: Any) -> None:
    """From the first input to the output, in whatever order the input lies."""
    order = site.input(0, fits=any_strides).order
    x = site.input(0, order)
    y = site.output(0, order, overwrite=[x])
    kernel = load_kernel(f"integer_elementwise.{name}")
    launch(site, kernel, math.ceil(x.size / RUN), y, flops=8 * x.size, x=x, count=x.size, y=y, **arguments)


def lookup(site: Site) -> None:
    _launch_map(site, "lookup", table=site.input(1))


def _scale_and_zero(site: Site) -> tuple[float | None, int]:
    return scalar(site.operand(1)), int(scalar(site.operation.input(2)) or 0)


def dequantize(site: Site) -> None:
    (scale, zero), flip = _scale_and_zero(site), unsigned_flip(site.operand(0).type.dtype)
    _launch_map(site, "dequantize", scale=scale, zero_point=zero + flip, flip=flip)


def quantize(site: Site) -> None:
    if site.operation.type == "Quantize":
        scale, storage = site.attributes["scale"], site.attributes["storage"]
    else:
        scale, zero = _scale_and_zero(site)
        storage = Storage.whole_range(site.operation.outputs[0].type.dtype, zero, "even")
    _launch_map(
        site, "quantize", scale=scale, away=int(storage.rounding != "even"), storage=storage_table(storage)
    )


def quantize_dynamically(site: Site) -> None:
    x, (y, scale, zero) = site.input(0), map(site.output, range(3))
    runs = math.ceil(x.size / RUN)
    share = RUN * math.ceil(runs / (_RANGES_PER_CORE * site.cores))
    shares = math.ceil(x.size / share)
    ranges = site.extra((shares, 2))
    shared: dict[str, Any] = {"x": x, "count": x.size, "ranges": ranges}
    launch(site, load_kernel("integer_elementwise.find_ranges"), shares, ranges, share=share, **shared)
    kernel = load_kernel("integer_elementwise.quantize_by_range")
    launch(site, kernel, runs, (y, scale, zero), shares=shares, y=y, y_scale=scale, y_zero=zero, **shared)


def quantize_rows(site: Site) -> None:
    x, (y, scales, zeros) = site.input(0), map(site.output, range(3))
    launch(
        site,
        load_kernel("integer_elementwise.quantize_rows"),
        row_count(x),
        (y, scales, zeros),
        x=x,
        length=x.shape[-1],
        symmetric=int(site.attributes["symmetric"]),
        y=y,
        y_scales=scales,
        y_zeros=zeros,
    )


def _gives_bytes(operation: Operation) -> bool:
    return is_byte(operation.outputs[0].type.dtype)


def _converts_whole(operation: Operation) -> bool:
    """Between float32 and bytes, with one constant scale and zero point."""
    x, *parameters = operation.operands
    dtypes = {x.type.dtype, operation.outputs[0].type.dtype}
    return (
        FLOAT32 in dtypes
        and any(map(is_byte, dtypes))
        and all(scalar(parameter) is not None for parameter in parameters)
        and all(scale.type.dtype == FLOAT32 for scale in parameters[:1])
        and operation.attributes.get("precision") is None
    )


def _measures_floats(operation: Operation) -> bool:
    return operation.operands[0].type.dtype == FLOAT32 and len(operation.outputs) == 3


GENERATORS = {
    **dict.fromkeys(("QuantizedAdd", "QuantizedMul"), (arithmetic, _gives_bytes)),
    "Lookup": (lookup, _gives_bytes),
    "DequantizeLinear": (dequantize, _converts_whole),
    **dict.fromkeys(("Quantize", "QuantizeLinear"), (quantize, _converts_whole)),
    "DynamicQuantizeLinear": (quantize_dynamically, _measures_floats),
    "QuantizeRows": (quantize_rows, _measures_floats),
}
