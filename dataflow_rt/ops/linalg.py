"""Einstein summation and determinants."""

from __future__ import annotations

import re
from collections import Counter
from typing import NamedTuple

from dataflow_rt.ir.dims import Dim, Shape, broadcast_dims, differ, product
from dataflow_rt.ir.types import Array, TensorType
from dataflow_rt.ops.elements import float_dtype, number_dtype, promoting
from dataflow_rt.ops.registry import Namespace, operator
from dataflow_rt.ops.rules import BatchAxes, matrices_rows

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


class _Contraction(NamedTuple):
    """A label for every axis. Those under an ellipsis are numbered from its end, so that they broadcast."""

    terms: list[list[str]]
    output: list[str]
    sizes: dict[str, Dim]


def _labels(term: str, rank: int | None, widest: int = 0) -> list[str]:
    if not (match := _TERM.fullmatch(term)):
        raise ValueError(f"{term!r} is not a term: that has letters and at most one ellipsis")
    before, ellipsis, after = match.groups()
    hidden = widest * bool(ellipsis) if rank is None else rank - len(before + after)
    if hidden < 0 or (hidden and not ellipsis):
        raise ValueError(f"term {term!r} does not fit an operand of rank {rank}")
    return [*before, *map(str, range(-hidden, 0)), *after]


def parse_equation(equation: str, shapes: list[Shape]) -> _Contraction:
    left, arrow, right = "".join(equation.split()).partition("->")
    if len(written := left.split(",")) != len(shapes):
        raise ValueError(f"{equation!r} has {len(written)} terms, for {len(shapes)} operands")
    terms = [_labels(term, len(shape)) for term, shape in zip(written, shapes, strict=True)]
    sizes: dict[str, Dim] = {}
    for term, shape in zip(terms, shapes, strict=True):
        for label, size in zip(term, shape, strict=True):
            if differ(size, shape[term.index(label)]):
                raise ValueError(f"the diagonal {label!r} needs equal sizes, and has shape {list(shape)}")
            sizes[label] = broadcast_dims(sizes.get(label, 1), size)
    if not arrow:
        right = "..." + "".join(sorted(c for c, count in Counter(left).items() if c.isalpha() and count == 1))
    output = _labels(right, None, sum(not label.isalpha() for label in sizes))
    if len(set(output)) != len(output) or not set(output) <= sizes.keys():
        raise ValueError(f"the output of {equation!r} must use the inputs' letters, each at most once")
    return _Contraction(terms, output, sizes)


def _einsum_shape(*inputs: TensorType, equation: str) -> Shape:
    _, output, sizes = parse_equation(equation, [x.shape for x in inputs])
    return tuple(sizes[label] for label in output)


def _einsum_flops(*inputs: TensorType, equation: str) -> Dim:
    _, output, sizes = parse_equation(equation, [x.shape for x in inputs])
    return len(inputs) * product(size for label, size in sizes.items() if label not in output)


def _einsum_rows(axes: BatchAxes, *inputs: TensorType, equation: str) -> bool:
    """One label stands for the batch, wherever it is not broadcast, and it survives."""
    terms, output, sizes = parse_equation(equation, [x.shape for x in inputs])
    batch, *others = {term[axis] for term, axis in zip(terms, axes, strict=True) if axis is not None}
    if others or batch not in output:
        return False
    return all(
        size == (sizes[batch] if i == axis else 1)
        for term, x, axis in zip(terms, inputs, axes, strict=True)
        for i, (label, size) in enumerate(zip(term, x.shape, strict=True))
        if label == batch
    )


@operator("Einsum", shape=_einsum_shape, dtype=number_dtype, rows=_einsum_rows, flops=_einsum_flops)
@promoting
def einsum(xp: Namespace, first: Array, *rest: Array, equation: str) -> Array:
    terms, output, sizes = parse_equation(equation, [x.shape for x in (first, *rest)])
    number = {label: i for i, label in enumerate(sizes)}
    arguments = []
    for x, term in zip((first, *rest), terms, strict=True):
        arguments += [x, [number[label] for label in term]]
    return xp.einsum(*arguments, [number[label] for label in output], optimize=bool(rest))


def _determinant_shape(x: TensorType) -> Shape:
    if x.rank < 2 or differ(*x.shape[-2:]):
        raise ValueError("it needs square matrices")
    return x.shape[:-2]


@operator(
    "Det",
    shape=_determinant_shape,
    dtype=float_dtype,
    rows=matrices_rows,
    flops=lambda x: product([x.shape[-1]] * 3),
)
@promoting
def determinant(xp: Namespace, x: Array) -> Array:
    return xp.linalg.det(x)
