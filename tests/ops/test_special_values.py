"""NaN, infinities and signed zeros in every operand and attribute of the elementwise operators."""

from itertools import product

import numpy as np
import pytest
from onnx import defs, helper
from onnx.reference import ReferenceEvaluator

import dataflow_rt as dfrt
from dataflow_rt.ops.registry import all_operators
from dataflow_rt.passes.fuse_epilogues import ACTIVATIONS
from tests.core.checks import graph_of

ODD = np.float32([np.nan, np.inf, -np.inf, 0.0, -0.0, -1.5, 2])
X = np.float32([*ODD, 1, -1, 3e38, -3e38, 1e-40, -1e-40, 20, -20])

# The specification's words, where ONNX's reference multiplies what they pass through.
SPECIFIED = {
    "PRelu": lambda x, slope: np.where(x < 0, slope * x, x),
    "LeakyRelu": lambda x, alpha=0.01: np.where(x < 0, alpha * x, x),
    "Elu": lambda x, alpha=1.0: np.where(x < 0, alpha * np.expm1(x), x),
    "Selu": lambda x, alpha=1.6732632, gamma=1.050701: gamma * np.where(x < 0, alpha * np.expm1(x), x),
}
# For the others it is left open, or follows from how a formula is arranged.
ZERO_HAS_A_SIGN = {*SPECIFIED, "Add", "Sub", "Mul", "Div", "Neg", "Abs", "Sqrt", "Reciprocal", "Sin", "Atan"}


def _of_floats(name):
    if not defs.has(name) or name.startswith(("Cast", "BitCast", "Where")):
        return False
    return all("tensor(float)" in given.types for given in defs.get_schema(name).inputs)


NAMES = [name for name, operator in all_operators().items() if operator.elementwise and _of_floats(name)]


def cases(name):
    """The inputs after the first, and the attributes."""
    schema = defs.get_schema(name)
    if name == "Clip":
        return [(bounds, {}) for bounds in product([None, *ODD], repeat=2)]
    if schema.max_input > 1:
        others = [*ODD, *(np.roll(X, shift) for shift in range(len(X)))]
        return [((other,), {"fmod": 1} if name == "Mod" else {}) for other in others]
    numbers = [key for key, given in schema.attributes.items() if given.type == given.type.FLOAT]
    words = [{"approximate": "tanh"}] if name == "Gelu" else []
    return [((), given) for given in [{}, *words, *({key: float(v)} for key in numbers for v in ODD)]]


def expected(name, others, attributes):
    with np.errstate(all="ignore"):
        if name in SPECIFIED:
            return SPECIFIED[name](X, *others, **attributes)
        given = {f"x{at}": np.asarray(x) for at, x in enumerate((X, *others)) if x is not None}
        names = [f"x{at}" if f"x{at}" in given else "" for at in range(1 + len(others))]
        inputs = [helper.make_tensor_value_info(key, 1, None) for key in given]
        node, y = helper.make_node(name, names, ["y"], **attributes), helper.make_empty_tensor_value_info("y")
        return ReferenceEvaluator(helper.make_model(helper.make_graph([node], name, inputs, [y]))).run(
            None, given
        )[0]


def check(name, backend, before=lambda b, x: x, constant=True, signs=False):
    inputs, tried = {"x": X}, cases(name)

    def operand(b, value):
        if constant or value is None:
            return value if value is None else np.asarray(value)
        inputs[key := f"x{len(inputs)}"] = np.asarray(value)
        return b.input(key, np.float32, np.shape(value))

    def body(b, x):
        return [
            b.op(name, before(b, x), *(operand(b, value) for value in others), **attributes)
            for others, attributes in tried
        ]

    with dfrt.compile(graph_of(body, x=X), backend) as model:
        outputs = model.run(inputs).values()
    for y, case in zip(outputs, tried, strict=True):
        y, wanted = y.ravel(), expected(name, *case)
        np.testing.assert_allclose(y, wanted, rtol=2e-6, atol=1e-7, err_msg=str(case))
        if signs:
            zeros = (y == 0) & (wanted == 0)
            np.testing.assert_array_equal(np.signbit(y[zeros]), np.signbit(wanted[zeros]), str(case))


@pytest.mark.parametrize("name", NAMES)
def test_an_operator_gives_what_onnx_does(name, backend):
    for constant in (True, False) if defs.get_schema(name).max_input > 1 else (True,):
        check(name, backend, constant=constant, signs=name in ZERO_HAS_A_SIGN)


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize(("layer", "rank"), [("MatMul", 2), ("Conv", 4)])
def test_a_fused_activation_gives_what_onnx_does(layer, rank, name, backend):
    scales = (2.0**power for power in range(-40, 40))

    def unchanged(b, x):
        """Each case has weights of its own, since a shared result would not be fused."""
        zero = np.zeros((len(X), *[1] * (rank - 1)), np.float32)
        column = b.op("Concat", b.op("Reshape", x, zero.shape), zero, axis=1)
        return b.op(
            layer, column, np.float32([1, next(scales)]).reshape((2, 1) if rank == 2 else (1, 2, 1, 1))
        )

    check(name, backend, unchanged)
