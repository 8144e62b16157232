"""Each operator beside LiteRT's reference kernels."""

import pytest

import dataflow_rt as dfrt
from tests.tflite.cases import CASES
from tests.tflite.files import assert_agrees, litert, run, write


@pytest.mark.parametrize("name", CASES)
def test_operator_agrees_with_litert(name, backend):
    graph, steps = CASES[name]
    data = write(graph)
    # The reference kernel of this one leaves out the last channel of its window.
    kernels = "BUILTIN" if name == "LOCAL_RESPONSE_NORMALIZATION" else "BUILTIN_REF"
    with dfrt.compile(data, backend=backend) as model:
        assert_agrees(run(model, graph.feeds), litert(data, kernels)(graph.feeds), steps)
