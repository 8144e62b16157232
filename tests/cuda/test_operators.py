"""The operators' seeded random uses, on the GPU beside NumPy."""

import numpy as np
import pytest

import dataflow_rt as dfrt
from dataflow_rt.ir.interpreter import interpret
from dataflow_rt.ir.types import TensorType
from tests.ops import network_cases, tensor_cases
from tests.ops.test_network_properties import assert_same, uses
from tests.ops.test_tensor_properties import Use


def on_gpu(graph, values):
    with dfrt.compile(graph, "cuda", poison=True) as model:
        return list(
            model.run({x.name: value for x, value in zip(graph.inputs, values, strict=True)}).values()
        )


@pytest.mark.parametrize("name", network_cases.CASES)
def test_network_operator(name):
    for case, graph, values in uses(name):
        assert_same(on_gpu(graph, values), interpret(graph, values), case)


def awkward(value, dtype):
    """Small whole numbers as another type: far from zero, or with infinities and NaN among them."""
    if dtype == "int64":
        return value.astype(dtype) * (2**55 + 1) + 1
    if dtype == "edges":
        return np.choose(value.astype(int) % 7, np.float32([0, 1, 2.5, np.nan, -np.inf, np.inf, -1]))
    return value.astype(int).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "edges", "int64", "uint8", "float16"])
@pytest.mark.parametrize("name", tensor_cases.CASES)
def test_tensor_operator(name, dtype):
    if (name, dtype) == ("PRelu", "edges"):
        pytest.skip("NumPy's formula lets an infinite slope spoil positive values, which the kernel keeps")
    checked = 0
    for seed in range(30 if dtype == "float32" else 10):
        use = Use(name, seed)
        values = [
            x if dtype == "float32" or x.dtype != np.float32 else np.asarray(awkward(x, dtype))
            for x in use.values
        ]
        if use.infer([TensorType(x.dtype, x.shape) for x in values]) is None:
            continue
        if (expected := use.compute(values)) is None:
            continue
        builder, fed, operands = dfrt.GraphBuilder(), [], []
        for index, (given, value) in enumerate(zip(use.case.inputs, values, strict=True)):
            is_fed = isinstance(given, tensor_cases.Data) or seed % 3 == 0
            operands.append(builder.input(f"x{index}", value.dtype, value.shape) if is_fed else value)
            fed += [value] * is_fed
        for index, result in enumerate(builder.add(name, operands, use.attributes, outputs=use.case.outputs)):
            builder.output(f"y{index}", result)
        for actual, wanted in zip(on_gpu(builder.build(), fed), expected, strict=True):
            if wanted.dtype.kind == "f":
                tolerance = max(1e-5, np.finfo(wanted.dtype).eps)
                np.testing.assert_allclose(actual, wanted, tolerance, 1e-6, strict=True, err_msg=repr(use))
            else:
                np.testing.assert_array_equal(actual, wanted, strict=True, err_msg=repr(use))
        checked += 1
    if not checked:
        pytest.skip(f"{name} takes no such values")
