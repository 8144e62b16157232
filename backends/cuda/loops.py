"""Generates one kernel for a chain of steps over tensors of any strides.

A step is elementwise, or works along the last axis. A read may go through tensors of indices, which makes
a gather. Copies, elementwise chains, embeddings, normalisations and softmax all come from here.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dataflow_rt.backends.cuda.compiling import kernel_source
from dataflow_rt.backends.cuda.expressions import C_TYPES, OWN_STEPS, computed_type, expression, literal
from dataflow_rt.backends.cuda.launching import Kernel, Launch, blocks_for, in_turn, index_type, pack_size
from dataflow_rt.backends.cuda.rewriting import ALONG_ROWS
from dataflow_rt.ir.types import TensorType
from dataflow_rt.ops.fused import ElementStep
from dataflow_rt.ops.registry import Operator, find_operator, first_dtype
from dataflow_rt.scheduler.tensors import Tensor, merge_axes

# A row stays in registers: this many elements in each thread that shares it.
_ELEMENTS_PER_LANE = 32
_LANES = (32, 256, 512)
WIDEST_ROW = _ELEMENTS_PER_LANE * _LANES[-1]
_THREADS = 128
IDENTITY = (ElementStep("Identity", {}, (0,)),)


class Lookup(NamedTuple):
    """Each index moves a read by `stride` elements. One beyond `size` raises the fault of that number."""

    indices: Tensor
    size: int
    stride: int
    fault: int


@dataclass(frozen=True)
class Read:
    """The tensor and the indices broadcast to the output."""

    tensor: Tensor
    lookups: tuple[Lookup, ...] = ()

    @property
    def tensors(self) -> list[Tensor]:
        return [self.tensor, *(lookup.indices for lookup in self.lookups)]


def copy_launch(source: Tensor, target: Tensor) -> Launch:
    bits = np.dtype(f"u{source.dtype.itemsize}")
    return loop_launch([Read(replace(source, dtype=bits))], IDENTITY, replace(target, dtype=bits))


def loop_launch(reads: Sequence[Read], steps: Sequence[ElementStep], output: Tensor) -> Launch:
    """It takes the addresses of each read's tensors, and then the output's."""
    if not output.size:
        return in_turn()
    tensors = [x.broadcast_to(output.shape) for read in reads for x in read.tensors] + [output]
    has_rows = any(step.operator in ALONG_ROWS for step in steps)
    sizes, strides = _walk(tensors, has_rows)
    rows, width = math.prod(sizes[:-1]), sizes[-1]
    writer = _Writer(tensors, strides, _pack(reads, tensors, strides, width, has_rows))
    for read in reads:
        writer.read(read)
    for step in steps:
        writer.compute(step)

    lanes = next(count for count in _LANES if count * _ELEMENTS_PER_LANE >= width) if has_rows else 0
    threads, block = rows * (lanes or width // writer.pack), max(lanes, _THREADS)
    source = kernel_source(
        "loop",
        Index=index_type(max(threads + block, width)),
        TENSORS=len(tensors),
        RANK=len(sizes) - 1,
        EXTRAS=len(writer.extras) + 1,
        PACK=writer.pack,
        LANES=lanes,
        CHUNKS=blocks_for(width, lanes * writer.pack) if lanes else 1,
        THREADS=block,
        BODY=writer.body(),
    )
    numbers = [rows, width, *sizes[:-1], *(stride for own in strides for stride in own), *writer.extras]
    return Kernel(source, (blocks_for(threads, block), 1), (block, 1), numbers)


def _walk(tensors: Sequence[Tensor], keeps_last: bool) -> tuple[list[int], list[list[int]]]:
    """At least two axes, in the output's order, and each tensor's strides along them."""
    output = tensors[-1]
    last = len(output.shape) - 1 if keeps_last else None
    order = [axis for axis in output.order if axis != last]
    sizes, strides = merge_axes(
        [output.shape[axis] for axis in order], *([x.strides[axis] for axis in order] for x in tensors)
    )
    if last is not None:
        sizes = [*sizes, output.shape[last]]
        strides = [[*own, x.strides[last]] for own, x in zip(strides, tensors, strict=True)]
    missing = max(0, 2 - len(sizes))
    return [1] * missing + sizes, [[0] * missing + own for own in strides]


def _pack(
    reads: Sequence[Read],
    tensors: Sequence[Tensor],
    strides: Sequence[Sequence[int]],
    width: int,
    has_rows: bool,
) -> int:
    is_index = [position > 0 for read in reads for position in range(len(read.tensors))]
    if any(own[-1] for own, index in zip(strides, is_index, strict=False) if index):
        return 1
    pack = pack_size(width, min(tensor.dtype.itemsize for tensor in tensors))
    # Smaller packs, where those leave none of a warp's threads idle.
    return 4 if has_rows and pack == 8 and width % 256 else pack


class _Writer:
    """Writes the kernel's body. Each read and each step is a row called v0, v1 and so on."""

    def __init__(self, tensors: Sequence[Tensor], strides: Sequence[Sequence[int]], pack: int) -> None:
        self._tensors, self._strides, self.pack = tensors, strides, pack
        self.extras: list[int] = []
        self._dtypes: list[np.dtype] = []
        self._position = 0
        # Loads come first, so that they are in flight together: of constants, of indices, of the rest.
        self._constants: list[str] = []
        self._indices: list[str] = []
        self._loads: list[str] = []
        self._steps: list[str] = []

    def read(self, read: Read) -> None:
        own, name = self._position, self._name(read.tensor.dtype)
        self._position += len(read.tensors)
        address = self._address(own)
        for position, lookup in enumerate(read.lookups, own + 1):
            self._indices.append(
                f"int64 moved{position}[CHUNKS] = {{}}; EACH_CHUNK moved{position}[chunk] = "
                f"look_up(*{self._address(position)}, a.extras + {len(self.extras)}, a.fault);"
            )
            self.extras += [lookup.size, lookup.stride, lookup.fault]
            address += f" + moved{position}[chunk]"
        kind = self._kind(own, [lookup.stride for lookup in read.lookups])
        is_early = read.tensor.buffer.constant is not None and not read.lookups
        (self._constants if is_early else self._loads).append(
            f"Row<{C_TYPES[read.tensor.dtype]}> {name} = {{}}; "
            f"EACH_CHUNK {name}[chunk] = load_{kind}({address}, STEP_OF({own}));"
        )

    def compute(self, step: ElementStep) -> None:
        sources = [None if source is None else f"widen(v{source}[chunk].at[i])" for source in step.sources]
        types = [None if source is None else TensorType(self._dtypes[source]) for source in step.sources]
        rule = first_dtype if step.operator in OWN_STEPS else find_operator(step.operator).dtype
        dtype = Operator.apply(rule, types, step.attributes, 1)
        dtype = np.dtype(dtype[0] if isinstance(dtype, list) else dtype)
        name = self._name(dtype)
        if step.operator in ALONG_ROWS:
            epsilon = literal(step.attributes.get("epsilon", 0))
            self._steps.append(
                f"Row<float> {name}_row; EACH_ELEMENT {name}_row[chunk].at[i] = {sources[0]}; "
                f"{{ typedef float F; {step.operator}({name}_row, lane, width, {epsilon}); }}"
            )
            value = f"{name}_row[chunk].at[i]" + "".join(
                f" {sign} {source}" for sign, source in zip("*+", sources[1:], strict=False) if source
            )
        else:
            value = expression(step.operator, step.attributes, sources)
        self._steps.append(
            f"Row<{C_TYPES[dtype]}> {name}; EACH_ELEMENT {{ typedef {computed_type(dtype)} F; "
            f"{name}[chunk].at[i] = convert<{C_TYPES[dtype]}>({value}); }}"
        )

    def body(self) -> str:
        last = len(self._tensors) - 1
        kind = "packed" if self._kind(last, []) == "packed" else "strided"
        result = f"v{len(self._dtypes) - 1}[chunk]"
        store = f"EACH_CHUNK store_{kind}({self._address(last)}, STEP_OF({last}), {result});"
        lines = [*self._constants, "wait_for_inputs();", *self._indices, *self._loads, *self._steps, store]
        return " \\\n    ".join(lines)

    def _name(self, dtype: np.dtype) -> str:
        self._dtypes.append(dtype)
        return f"v{len(self._dtypes) - 1}"

    def _address(self, position: int) -> str:
        return f"ADDRESS({C_TYPES[self._tensors[position].dtype]}, {position})"

    def _kind(self, position: int, jumps: Sequence[int]) -> str:
        *outer, inner = self._strides[position]
        is_aligned = not any(count % self.pack for count in (self._tensors[position].offset, *outer, *jumps))
        return "packed" if inner == 1 and is_aligned else "strided" if inner else "repeated"
