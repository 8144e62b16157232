"""LSTMCells."""

from __future__ import annotations

import math

import numpy as np

from dataflow_rt.backends.cpu.generators.launching import is_float32, launch
from dataflow_rt.backends.cpu.generators.weights import pack_constant
from dataflow_rt.backends.cpu.generators.windows import POINTER_BYTES
from dataflow_rt.backends.cpu.host import TILE_ROWS
from dataflow_rt.backends.cpu.kernels import load_kernel
from dataflow_rt.ir.graph import Operation
from dataflow_rt.lowering.site import Site

_MOST_INPUTS = 6  # Up to the peepholes.


def is_plain_lstm(operation: Operation) -> bool:
    activation = operation.attributes["activation"]
    return (
        is_float32(operation)
        and (len(operation.inputs) <= _MOST_INPUTS and len(operation.outputs) == 3)
        and operation.operands[1].is_constant
        and operation.attributes["symmetric"] is None
        and (activation is not None and activation.operator == "Tanh")
    )


def lstm_cells(site: Site) -> None:
    x, bias, first_h, first_c, peepholes = (
        site.input(i) if site.has_input(i) else None for i in (0, 2, 3, 4, 5)
    )
    y, h, c = map(site.output, range(3))
    batch, steps, cells = y.shape
    weights = pack_constant(
        site, site.operand(1).type.contents, "matrices", (1, cells, 4 * cells), np.asarray
    )
    rows = min(math.ceil(batch / site.cores), 2 * TILE_ROWS)
    launch(
        site,
        load_kernel("recurrent.lstm"),
        math.ceil(batch / rows),
        (y, h, c),
        flops=y.size * (8 * cells + 400),
        scratch_bytes=rows * (16 * cells + POINTER_BYTES),
        x=x,
        batch=batch,
        rows_per_item=rows,
        steps=steps,
        cells=cells,
        weights=weights.packed,
        bias=bias,
        peepholes=peepholes,
        coupled=int(site.attributes["coupled"]),
        limit=site.attributes["cell_clip"],
        first_h=first_h,
        first_c=first_c,
        y=y,
        h=h,
        c=c,
    )
