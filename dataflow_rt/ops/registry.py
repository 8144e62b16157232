"""How an operator is defined, found and run.

An operator is one function, `compute(xp, *inputs, **attributes)`, written against an array namespace
(NumPy or CuPy), with its rules in the decorator:

    @operator("Softmax", shape=same_shape, rows=across_axis)
    def softmax(xp: Namespace, x: Array, *, axis: int = -1) -> Array: ...

Inputs are positional (None where omitted) and attributes are keywords, whose defaults stand here alone.
The function never writes its inputs, may return views of them, and returns a tuple for several outputs.
An attribute that is a graph arrives as a function from a list of inputs to a list of outputs. Bad
operands raise ValueError or IndexError; the caller adds the node's name.

A rule takes a `TensorType` for each input, and only the attributes that it names. Rules and `compute`
may also name `output_count`. A rule that meets something unknown lets `Undecided` escape.

Its gradient stands in the same file, as a function that adds operations to the graph (see backward.py):

    @gradient("Exp")
    def _exp_gradient(op: Backward, g: Operand, x: Operand) -> Gradients: ...
"""

from __future__ import annotations

import inspect
import math
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from dataflow_rt import ops
from dataflow_rt.errors import ExecutionError, ModelError
from dataflow_rt.ir.dims import Shape
from dataflow_rt.ir.graph import Operation
from dataflow_rt.ir.types import Array, TensorType

Namespace: TypeAlias = Any
Rule: TypeAlias = Callable[..., Any]
Compute = TypeVar("Compute", bound=Callable[..., Any])

# What NumPy and our own rules raise when operands do not fit an operator.
BAD_OPERANDS = (ValueError, IndexError, TypeError, ZeroDivisionError, OverflowError)


def first_dtype(x: TensorType, *_: TensorType | None) -> np.dtype | None:
    return x.dtype


class Gradient(NamedTuple):
    """`rule` takes the first output's gradient, or with `all_outputs` a list, and then the inputs.

    It covers the first `inputs` of them. The others steer the operator, and cannot be trained.
    """

    rule: Rule
    inputs: float
    all_outputs: bool


@dataclass(frozen=True)
class Operator:
    name: str
    compute: Callable[..., Any]
    shape: Rule | None = None
    """The output's shape as a tuple, or a list of them. It raises on any operands that `compute` would
    refuse for their shapes, since tuned kernels trust it. Without it the outputs are dynamic."""
    dtype: Rule = first_dtype
    """One dtype for all outputs, or a list."""
    rows: Rule | None = None
    """Proves rows independent. It first takes, for each input, the axis that carries the batch or None,
    and says whether the operator treats each index along those axes alone and alike."""
    shape_inputs: tuple[int, ...] = ()
    """Inputs that only give the output's shape, and so may hold the batch size."""
    symbolic: Rule | bool = False
    """True if `compute` is also right on object arrays of dimensions; or a rule for the contents."""
    flops: Rule | None = None
    """Arithmetic for each output element, where that is much more than one operation."""
    elementwise: bool = False
    """Each output element depends only on the same element of the broadcast inputs."""
    view: bool = False
    """`compute` only re-strides its first input, whatever its dtype, so the output can be a sub-tensor."""
    random: bool = False
    """Never folded or merged."""
    gradient: Gradient | None = None

    @property
    def defaults(self) -> Mapping[str, Any]:
        """Each attribute's default, which is `inspect.Parameter.empty` where it has none."""
        return _signature(self.compute).keywords

    def complete_attributes(
        self, inputs: Sequence[object], attributes: Mapping[str, Any], label: str
    ) -> dict[str, Any]:
        """Check a node against the signature, and fill in the defaults."""
        signature = _signature(self.compute)
        if len(inputs) < signature.least_inputs or None in inputs[: signature.least_inputs]:
            raise ModelError(f"{label} needs its first {signature.least_inputs} inputs")
        if len(inputs) > signature.most_inputs:
            raise ModelError(f"{label} takes at most {signature.most_inputs} inputs, and has {len(inputs)}")
        known = {name: value for name, value in signature.keywords.items() if name != "output_count"}
        if strangers := sorted(attributes.keys() - known.keys()):
            raise ModelError(f"{label} has no attribute {strangers[0]!r}; it takes {sorted(known)}")
        complete = {**known, **attributes}
        if missing := [name for name, value in complete.items() if value is inspect.Parameter.empty]:
            raise ModelError(f"{label} needs the attribute {missing[0]!r}")
        return {name: tuple(value) if isinstance(value, list) else value for name, value in complete.items()}

    @staticmethod
    def apply(rule: Rule, arguments: Sequence[Any], attributes: Mapping[str, Any], output_count: int) -> Any:
        """Call a rule, or `compute`, with the attributes that it names."""
        keywords = {
            name: output_count if name == "output_count" else attributes.get(name, default)
            for name, default in _signature(rule).keywords.items()
        }
        return rule(*arguments, **keywords)

    def evaluate(
        self, xp: Namespace, inputs: Sequence[Array], attributes: Mapping[str, Any], output_count: int
    ) -> list[Array]:
        with np.errstate(all="ignore"):
            results = self.apply(self.compute, (xp, *inputs), attributes, output_count)
        results = results if isinstance(results, tuple) else (results,)
        # NumPy turns results of rank 0 into scalars.
        return [r if r is None or isinstance(r, list) else xp.asarray(r) for r in results[:output_count]]


_OPERATORS: dict[str, Operator] = {}


def operator(name: str, **rules: Any) -> Callable[[Compute], Compute]:
    """Define an operator. The keywords are the fields of `Operator`."""

    def register(compute: Compute) -> Compute:
        _OPERATORS[name] = Operator(name, compute, **rules)
        return compute

    return register


def gradient(
    *names: str, inputs: float = math.inf, all_outputs: bool = False
) -> Callable[[Compute], Compute]:
    """Give a gradient to operators that are already defined."""

    def register(rule: Compute) -> Compute:
        for name in names:
            _OPERATORS[name] = replace(_OPERATORS[name], gradient=Gradient(rule, inputs, all_outputs))
        return rule

    return register


@cache
def all_operators() -> Mapping[str, Operator]:
    for module in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}."):
        import_module(module.name)
    return _OPERATORS


def find_operator(name: str) -> Operator:
    if name not in all_operators():
        raise ModelError(f"there is no operator called {name!r}")
    return _OPERATORS[name]


def output_shape(name: str, inputs: Sequence[TensorType | None], attributes: Mapping[str, Any]) -> Shape:
    """The shape of an operator's first output, for the operators that are defined by it."""
    rule = find_operator(name).shape
    assert rule is not None
    shapes = Operator.apply(rule, inputs, attributes, 1)
    return shapes[0] if isinstance(shapes, list) else shapes


def is_random(operation: Operation) -> bool:
    """Whether it draws random numbers, itself or in a subgraph."""
    inner = [inner for body in operation.subgraphs.values() for inner in body.walk()]
    return any(find_operator(each.type).random for each in (operation, *inner))


def run_operation(
    operation: Operation, xp: Namespace, inputs: Sequence[Array], bodies: Mapping[str, Callable[..., Any]]
) -> list[Array]:
    """Run the shared implementation, with `bodies` in place of the subgraphs."""
    attributes = {**operation.attributes, **bodies} if bodies else operation.attributes
    try:
        return find_operator(operation.type).evaluate(xp, inputs, attributes, len(operation.outputs))
    except BAD_OPERANDS as cause:
        raise ExecutionError(f"{operation}: {cause}") from cause


class _Signature(NamedTuple):
    least_inputs: int
    most_inputs: float
    keywords: dict[str, Any]


@cache
def _signature(function: Rule) -> _Signature:
    parameters = list(inspect.signature(function).parameters.values())
    inputs = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][1:]
    variadic = any(p.kind == p.VAR_POSITIONAL for p in parameters)
    return _Signature(
        least_inputs=sum(p.default is p.empty for p in inputs),
        most_inputs=float("inf") if variadic else len(inputs),
        keywords={p.name: p.default for p in parameters if p.kind == p.KEYWORD_ONLY},
    )
