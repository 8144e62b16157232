"""A register tile: rows of vectors that a loop accumulates into without touching memory.

A kernel passes a `zero_tile(rows, vectors)` around as a value, and is compiled once for each shape. In
the functions that take `columns`, only the last vector of a row may be partial.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_model

from dataflow_rt.backends.cpu.host import LANES
from dataflow_rt.backends.cpu.native.layout import MOST_RUNS, run_positions
from dataflow_rt.backends.cpu.native.simd import (
    I64,
    VECTOR,
    Registers,
    RegistersModel,
    emit_clamp,
    emit_fma,
    emit_load,
    emit_splat,
    emit_store,
    vector,
)
from dataflow_rt.native.compiler import TYPES
from dataflow_rt.native.pointers import emitting

Tile: TypeAlias = Any


class TileType(Registers):
    def __init__(self, rows: int, vectors: int) -> None:
        self.rows = rows
        self.vectors = vectors
        super().__init__(f"tile{rows}x{vectors}", ir.ArrayType(VECTOR, rows * vectors))

    def build(self, builder: Any, element: Callable[[int, int], Any]) -> Any:
        tile = self.llvm_type(ir.Undefined)
        for row in range(self.rows):
            for column in range(self.vectors):
                tile = builder.insert_value(tile, element(row, column), row * self.vectors + column)
        return tile

    def get(self, builder: Any, tile: Any, row: int, column: int) -> Any:
        return builder.extract_value(tile, row * self.vectors + column)

    def lanes(self, builder: Any, column: int, columns: Any) -> Any:
        """How many lanes of a vector are in use, or None where all must be."""
        return builder.sub(columns, I64(column * LANES)) if column == self.vectors - 1 else None


register_model(TileType)(RegistersModel)


def _at(builder: Any, pointer: Any, stride: Any, row: int, column: int) -> Any:
    return builder.gep(pointer, [builder.add(builder.mul(stride, I64(row)), I64(column * LANES))])


@cache
def zero_tile(rows: int, vectors: int) -> Any:
    """An intrinsic that gives a tile of zeros."""
    tile = TileType(rows, vectors)
    return intrinsic(lambda _: emitting(tile(), lambda builder: tile.llvm_type(None)))


@intrinsic
def tile_rows(_: Any, tile: Any) -> Any:
    return emitting(types.int64(tile), lambda builder, _: I64(tile.rows))


@intrinsic
def row_length(_: Any, tile: Any) -> Any:
    return emitting(types.int64(tile), lambda builder, _: I64(tile.vectors * LANES))


def _row_at(builder: Any, pointer: Any, stride: Any, row: int, column: int, live: Any) -> Any:
    """Rows from `live` on, if it is given, fall on the last one that is live."""
    if live is None:
        return _at(builder, pointer, stride, row, column)
    index = builder.select(builder.icmp_signed("<", I64(row), live), I64(row), builder.sub(live, I64(1)))
    return _at(builder, builder.gep(pointer, [builder.mul(index, stride)]), stride, 0, column)


def _emit_add(
    tile: Any, builder: Any, acc: Any, source: Any, stride: Any, columns: Any, live: Any = None
) -> Any:
    def element(row: int, column: int) -> Any:
        address = _row_at(builder, source, stride, row, column, live)
        value = emit_load(builder, address, tile.lanes(builder, column, columns))
        return builder.fadd(tile.get(builder, acc, row, column), value)

    return tile.build(builder, element)


def _emit_store(
    tile: Any, builder: Any, acc: Any, target: Any, stride: Any, columns: Any, live: Any = None
) -> None:
    # Backwards where rows may fall together, so that the live one is written last.
    for row in range(tile.rows) if live is None else reversed(range(tile.rows)):
        for column in range(tile.vectors):
            value, lanes = tile.get(builder, acc, row, column), tile.lanes(builder, column, columns)
            emit_store(builder, _row_at(builder, target, stride, row, column, live), value, lanes)


@intrinsic
def add_rows(_: Any, tile: Any, source: Any, stride: Any, columns: Any) -> Any:
    """The tile plus a block of memory. A stride of 0 adds one row to all."""
    return emitting(tile(tile, source, types.int64, types.int64), partial(_emit_add, tile))


@intrinsic
def add_some_rows(_: Any, tile: Any, source: Any, stride: Any, columns: Any, live: Any) -> Any:
    return emitting(tile(tile, source, types.int64, types.int64, types.int64), partial(_emit_add, tile))


@intrinsic
def store_rows(_: Any, tile: Any, target: Any, stride: Any, columns: Any) -> Any:
    return emitting(types.void(tile, target, types.int64, types.int64), partial(_emit_store, tile))


@intrinsic
def store_some_rows(_: Any, tile: Any, target: Any, stride: Any, columns: Any, live: Any) -> Any:
    return emitting(
        types.void(tile, target, types.int64, types.int64, types.int64), partial(_emit_store, tile)
    )


@intrinsic
def clamp_tile(_: Any, tile: Any, low: Any, high: Any) -> Any:
    def emit(builder: Any, acc: Any, low: Any, high: Any) -> Any:
        return tile.build(builder, lambda r, c: emit_clamp(builder, tile.get(builder, acc, r, c), low, high))

    return emitting(tile(tile, vector, vector), emit)


def _pointer_for_each_row(tile: Any, source: Any, pointer: Callable[..., Any]) -> Any:
    pointers = types.UniTuple(TYPES["Floats"], tile.rows)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        rows = [pointer(builder, I64(row), *arguments[1:]) for row in range(tile.rows)]
        return context.make_tuple(builder, pointers, rows)

    return pointers(tile, source, types.int64), generate


@intrinsic
def row_pointers(_: Any, tile: Any, table: Any, shift: Any) -> Any:
    """One pointer from a table for each row of the tile, moved by `shift` elements."""
    return _pointer_for_each_row(
        tile, table, lambda b, row, table, n: b.gep(b.load(b.gep(table, [row])), [n])
    )


@intrinsic
def rows_at(_: Any, tile: Any, first: Any, stride: Any) -> Any:
    return _pointer_for_each_row(
        tile, first, lambda b, row, first, stride: b.gep(first, [b.mul(row, stride)])
    )


def _sides(builder: Any, tile: Any, rows: Any, index: Any, weights: Any, line: int = 0) -> tuple[Any, Any]:
    """rows[r][index] in every lane, as a function of r, and the vectors of one line of weights."""

    @cache
    def left(row: int) -> Any:
        return emit_splat(builder, builder.load(builder.gep(builder.extract_value(rows, row), [index])))

    stride = I64(tile.vectors * LANES)
    return left, [emit_load(builder, _at(builder, weights, stride, line, v)) for v in range(tile.vectors)]


def _outer(combine: Callable[..., Any]) -> Any:
    """An intrinsic that combines tile[r, :] with rows[r][index] and weights[:]."""

    @intrinsic
    def apply(_: Any, tile: Any, rows: Any, index: Any, weights: Any) -> Any:
        def emit(builder: Any, acc: Any, *operands: Any) -> Any:
            x, w = _sides(builder, tile, *operands)
            return tile.build(
                builder, lambda r, c: combine(builder, tile.get(builder, acc, r, c), x(r), w[c])
            )

        return emitting(tile(tile, rows, types.int64, weights), emit)

    return apply


add_outer_product = _outer(lambda builder, acc, x, w: emit_fma(builder, x, w, acc))
outer_sum = _outer(lambda builder, _, x, w: builder.fadd(x, w))
scale_tile = _outer(lambda builder, acc, x, w: builder.fmul(builder.fmul(acc, w), x))


# The loop needs all 32 registers, and spills if LLVM is free to order it or to choose the forms of FMA.
_PAIRED_STEP = (
    "vaddps $4, $5, $1; vaddps $6, $7, $2; vfmadd231ps $8, $9, $0; vfmadd231ps $1, $2, $0",
    "=&v,=&v,=&v,0,v,v,v,v,v,v",
)


@intrinsic
def add_paired_products(_: Any, tile: Any, rows: Any, index: Any, third: Any, weights: Any) -> Any:
    """tile[r, :] += (x0 + w1) * (x1 + w0) + x2 * w2, where xi is rows[r][index + i * third]."""

    def emit(builder: Any, acc: Any, rows: Any, index: Any, third: Any, weights: Any) -> Any:
        (x0, w0), (x1, w1), (x2, w2) = (
            _sides(builder, tile, rows, builder.add(index, builder.mul(third, I64(part))), weights, part)
            for part in range(3)
        )

        def element(r: int, c: int) -> Any:
            operands = [tile.get(builder, acc, r, c), x0(r), w1[c], x1(r), w0[c], x2(r), w2[c]]
            step = ir.FunctionType(ir.LiteralStructType([VECTOR] * 3), [VECTOR] * 7)
            return builder.extract_value(builder.asm(step, *_PAIRED_STEP, operands, side_effect=True), 0)

        return tile.build(builder, element)

    return emitting(tile(tile, rows, types.int64, types.int64, weights), emit)


def sliding_products(taps: int, stride: int, dilation: int) -> Any:
    """An intrinsic that adds one line of a depthwise filter to a tile of adjacent pixels, one vector wide.

    Each input is loaded once, through `pixels[i * MOST_RUNS]` for the i-th of `run_positions`, and is used
    up before the next, so that nothing spills.
    """

    @intrinsic
    def apply(_: Any, tile: Any, pixels: Any, channel: Any, count: Any, weights: Any) -> Any:
        def emit(builder: Any, acc: Any, pixels: Any, channel: Any, count: Any, weights: Any) -> Any:
            w = [emit_load(builder, _at(builder, weights, I64(0), 0, tap)) for tap in range(taps)]
            sums = [tile.get(builder, acc, row, 0) for row in range(tile.rows)]
            for index, position in enumerate(run_positions(taps, stride, dilation)):
                pixel = builder.load(builder.gep(pixels, [I64(index * MOST_RUNS)]))
                x = emit_load(builder, builder.gep(pixel, [channel]), count)
                for row in range(tile.rows):
                    tap, between = divmod(position - row * stride, dilation)
                    if 0 <= tap < taps and not between:
                        sums[row] = emit_fma(builder, x, w[tap], sums[row])
            return tile.build(builder, lambda row, _: sums[row])

        return emitting(tile(tile, pixels, types.int64, types.int64, weights), emit)

    return apply
