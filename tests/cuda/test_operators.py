"""The operators' seeded random uses, on the GPU beside NumPy."""

import numpy as np
import pytest

import dataflow_rt as dfrt
from dataflow_rt.ir.interpreter import interpret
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


@pytest.mark.parametrize("name", tensor_cases.CASES)
def test_tensor_operator(name):
    checked = 0
    for seed in range(30):
        use = Use(name, seed)
        if (expected := use.compute(use.values)) is None:
            continue
        builder, fed, operands = dfrt.GraphBuilder(), [], []
        for index, (given, value) in enumerate(zip(use.case.inputs, use.values, strict=True)):
            is_fed = isinstance(given, tensor_cases.Data) or seed % 3 == 0
            operands.append(builder.input(f"x{index}", value.dtype, value.shape) if is_fed else value)
            fed += [value] * is_fed
        for index, result in enumerate(builder.add(name, operands, use.attributes, outputs=use.case.outputs)):
            builder.output(f"y{index}", result)
        for actual, wanted in zip(on_gpu(builder.build(), fed), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, 1e-5, 1e-6, strict=True, err_msg=repr(use))
        checked += 1
    assert checked
