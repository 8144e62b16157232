"""Words as groups of four bytes: their dot products, and the shuffles between the two widths.

Shuffles stay inside each 16 bytes, which is what the hardware does in one step. So four vectors of words
that stand for one of bytes are in *block order*: vector j has bytes 4j to 4j + 3 of every 16.
"""

from __future__ import annotations

from functools import cache
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from dataflow_rt.backends.cpu.host import BYTE_LANES, HAS_VNNI, LANES, SIGNED_DOT
from dataflow_rt.backends.cpu.native.integers import (
    BYTES,
    HALVES,
    I16,
    emit_pairwise,
    repeated,
    words,
)
from dataflow_rt.backends.cpu.native.simd import I64, INT_VECTOR, VECTOR, emit_splat, shuffled
from dataflow_rt.native.pointers import BYTE_POINTER, I32, call_llvm, emitting
from dataflow_rt.native.processor import IS_X86, has_feature

_BITS = 32 * LANES
_SUM_PAIRS = "llvm.x86." + {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[_BITS]
_PACK = {128: "sse2.{}.128", 256: "avx2.{}", 512: "avx512.{}.512"}[_BITS]
_HAS_PACK = IS_X86 and (LANES == 4 or has_feature("avx2" if LANES == 8 else "avx512bw"))
HAS_BYTE_TABLES = has_feature("avx512vbmi")

_FOUR_WORDS = types.UniTuple(words, 4)


def _emit_dot(builder: Any, sums: Any, x: Any, weights: Any) -> Any:
    if SIGNED_DOT:
        x, weights = builder.bitcast(x, BYTES), builder.bitcast(weights, BYTES)
        return call_llvm(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", INT_VECTOR, sums, x, weights)
    if HAS_VNNI:
        return call_llvm(builder, f"llvm.x86.avx512.vpdpbusd.{_BITS}", INT_VECTOR, sums, x, weights)
    # Even and odd bytes apart, as products of 16 bits, whose pairs x86 sums in one instruction.
    x, weights, eight = builder.bitcast(x, HALVES), builder.bitcast(weights, HALVES), repeated(HALVES, 8)
    even = builder.and_(x, repeated(HALVES, 255)), builder.ashr(builder.shl(weights, eight), eight)
    for sides in even, (builder.lshr(x, eight), builder.ashr(weights, eight)):
        if _HAS_PACK:
            sums = builder.add(sums, call_llvm(builder, _SUM_PAIRS, INT_VECTOR, *sides))
            continue
        products = builder.sext(builder.mul(*sides), ir.VectorType(I32, 2 * LANES))
        for start in 0, 1:
            sums = builder.add(sums, shuffled(builder, products, products, list(range(start, 2 * LANES, 2))))
    return sums


def _emit_small_dot(builder: Any, sums: Any, x: Any, weights: Any) -> Any:
    """x86 sums pairs of products in 16 bits, which only weights up to MOST_SMALL_WEIGHT never overflow."""
    name = {128: "ssse3.pmadd.ub.sw.128", 256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"}[_BITS]
    sides = builder.bitcast(x, BYTES), builder.bitcast(weights, BYTES)
    pairs = call_llvm(builder, f"llvm.x86.{name}", HALVES, *sides)
    return builder.add(sums, call_llvm(builder, _SUM_PAIRS, INT_VECTOR, pairs, repeated(HALVES, 1)))


@intrinsic
def dot(_: Any, sums: Any, x: Any, weights: Any) -> Any:
    """Adds to each word the dot product of four bytes, unsigned unless SIGNED_DOT, and four signed ones."""
    return emitting(words(words, words, words), _emit_dot)


def dot_products(small_weights: bool) -> Any:
    emit_dot = _emit_small_dot if small_weights else _emit_dot

    @intrinsic
    def add_dot_products(_: Any, tile: Any, rows: Any, index: Any, flip: Any, weights: Any) -> Any:
        """tile[r, :] += dot(the bytes `index` past rows[r] ^ flip, weights[:]), read as words."""

        def emit(builder: Any, acc: Any, rows: Any, index: Any, flip: Any, weights: Any) -> Any:
            weights = builder.bitcast(weights, INT_VECTOR.as_pointer())
            right = [
                builder.load(builder.gep(weights, [I64(column)]), align=1) for column in range(tile.vectors)
            ]

            @cache
            def left(row: int) -> Any:
                source = builder.gep(builder.bitcast(builder.extract_value(rows, row), BYTE_POINTER), [index])
                quad = builder.load(builder.bitcast(source, I32.as_pointer()), align=1)
                return builder.xor(emit_splat(builder, quad), flip)

            def element(row: int, column: int) -> Any:
                sums = builder.bitcast(tile.get(builder, acc, row, column), INT_VECTOR)
                return builder.bitcast(emit_dot(builder, sums, left(row), right[column]), VECTOR)

            return tile.build(builder, element)

        return emitting(tile(tile, rows, types.int64, words, weights), emit)

    return add_dot_products


def _emit_zip(builder: Any, kind: Any, a: Any, b: Any) -> list[Any]:
    """Elements of a and b in turn: from the first half of each block, and from the second."""
    a, b, block = builder.bitcast(a, kind), builder.bitcast(b, kind), 128 // kind.element.width
    firsts = [n // block * block + n % block // 2 + n % 2 * kind.count for n in range(kind.count)]
    return [shuffled(builder, a, b, [lane + start for lane in firsts]) for start in (0, block // 2)]


@intrinsic
def interleave(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """A word for each byte position, of that byte from all four. In block order."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        pairs = zip(
            _emit_zip(builder, BYTES, *arguments[:2]), _emit_zip(builder, BYTES, *arguments[2:]), strict=True
        )
        quads = [quad for pair in pairs for quad in _emit_zip(builder, HALVES, *pair)]
        return context.make_tuple(builder, _FOUR_WORDS, [builder.bitcast(quad, INT_VECTOR) for quad in quads])

    return _FOUR_WORDS(words, words, words, words), generate


@intrinsic
def transpose_blocks(_: Any, x: Any) -> Any:
    """Byte j of each word becomes the one that vector j stands for in block order."""

    def emit(builder: Any, x: Any) -> Any:
        x, lanes = (
            builder.bitcast(x, BYTES),
            [n // 16 * 16 + n % 4 * 4 + n % 16 // 4 for n in range(BYTE_LANES)],
        )
        return builder.bitcast(shuffled(builder, x, x, lanes), INT_VECTOR)

    return emitting(words(words), emit)


def _emit_pack(builder: Any, name: str, kind: Any, limits: tuple[int, int], a: Any, b: Any) -> Any:
    """Saturate to half the width, with a's and b's share of each block side by side."""
    if _HAS_PACK:
        return call_llvm(builder, f"llvm.x86.{_PACK.format(name)}", kind, a, b)
    block = 64 // kind.element.width
    lanes = [n // block // 2 * block + n % block + n // block % 2 * a.type.count for n in range(kind.count)]
    both = shuffled(builder, a, b, lanes)
    for bound, limit in zip(("smax", "smin"), limits, strict=True):
        both = emit_pairwise(builder, bound, both, repeated(both.type, limit))
    return builder.trunc(both, kind)


def _narrowing(shift: int) -> Any:
    def emit(builder: Any, a: Any, b: Any, c: Any, d: Any, offset: Any) -> Any:
        offset = emit_splat(builder, builder.trunc(offset, I16), 2 * LANES)
        halves = [
            _emit_pack(builder, "packssdw", HALVES, (-(2**15), 2**15 - 1), *two) for two in ((a, b), (c, d))
        ]
        halves = [
            builder.ashr(emit_pairwise(builder, "sadd.sat", x, offset), repeated(HALVES, shift))
            for x in halves
        ]
        return builder.bitcast(_emit_pack(builder, "packuswb", BYTES, (0, 255), *halves), INT_VECTOR)

    return intrinsic(lambda _, a, b, c, d, offset: emitting(words(*[words] * 4, types.int64), emit))


# Unsigned bytes, saturated, from words in block order: x + offset, and (x + offset) >> 1.
narrow, narrow_halved = _narrowing(0), _narrowing(1)


@intrinsic
def in_sequence(_: Any, x: Any) -> Any:
    """Puts right the bytes that were narrowed from consecutive vectors, and not from block order."""
    lanes = [n % (LANES // 4) * 4 + n // (LANES // 4) for n in range(LANES)]
    return emitting(words(words), lambda builder, x: shuffled(builder, x, x, lanes))


@intrinsic
def look_up(_: Any, x: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Each byte's entry in a table of 256 that fills four vectors. Only with HAS_BYTE_TABLES."""

    def emit(builder: Any, *arguments: Any) -> Any:
        x, a, b, c, d = (builder.bitcast(argument, BYTES) for argument in arguments)
        low, high = (
            call_llvm(builder, "llvm.x86.avx512.vpermi2var.qi.512", BYTES, p, x, q)
            for p, q in ((a, b), (c, d))
        )
        return builder.bitcast(
            builder.select(builder.icmp_signed("<", x, BYTES(None)), high, low), INT_VECTOR
        )

    return emitting(words(*[words] * 5), emit)
