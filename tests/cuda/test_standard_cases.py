"""ONNX's node cases on the CUDA backend, at the standard's own tolerances."""

from functools import cache

import numpy as np
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from onnx.numpy_helper import to_array

import dataflow_rt as dfrt
from tests.conftest import has_gpu
from tests.onnx.test_standard_suite import NOT_PASSED

# They expect NumPy's own rounding error of 2e-7, where cuFFT gives the true value, 0.
NOISE = pytest.mark.xfail(reason="the expected values hold rounding errors", raises=AssertionError)
MARKS = {"dft_inverse": NOISE, "dft_inverse_opset19": NOISE}


@cache
def cases():
    found = load_model_tests(kind="node") if has_gpu() else []
    return {name: case for case in found if (name := case.name.removeprefix("test_")) not in NOT_PASSED}


def as_arrays(values):
    return [to_array(value) if hasattr(value, "data_type") else value for value in values]


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=MARKS.get(x, ())) for x in sorted(cases()) or ["all"]]
)
def test_case(name):
    case = cases()[name]
    prepared = dfrt.onnx_backend.prepare(case.model, backend="cuda", poison=True)
    with prepared.model:
        for inputs, expected in case.data_sets:
            wanted = [np.asarray(x) if isinstance(x, np.generic) else x for x in as_arrays(expected)]
            Runner.assert_similar_outputs(wanted, prepared.run(as_arrays(inputs)), case.rtol, case.atol)
