"""ONNX's own node, simple and light-model cases, through `dfrt.onnx_backend` with default options."""

import warnings

import numpy as np
import onnx.backend.test
import pytest
from onnx.backend.test.loader import load_model_tests

import dataflow_rt as dfrt
from tests.onnx.models import assert_same

_RANDOM = "its expected output is one draw of NumPy's global generator, which the standard does not require"

NOT_PASSED = {
    **{f"bernoulli{kind}{form}": _RANDOM for kind in ("", "_double", "_seed") for form in ("", "_expanded")},
    "attention_4d_causal_fp16_expanded": "2 of 192 values are up to two float16 steps from the expected ones",
    "loop16_seq_none": "the runner cannot compare a sequence that holds a scalar",
}


def _cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        suite = onnx.backend.test.BackendTest(dfrt.onnx_backend, __name__).test_suite
    return {
        case._testMethodName.removeprefix("test_").removesuffix("_cpu"): case
        for case in suite
        if case._testMethodName.endswith("_cpu")
    }


CASES = _cases()


@pytest.fixture(autouse=True, scope="module")
def onnx_home(tmp_path_factory):
    """The runner writes the light models' inputs there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONNX_MODELS", str(tmp_path_factory.mktemp("onnx")))
        yield


def _marked(name):
    """Not strict, since a random draw may match, and rounding differs among processors."""
    expected = pytest.mark.xfail(
        name in NOT_PASSED, reason=NOT_PASSED.get(name, ""), raises=(AssertionError, TypeError)
    )
    return pytest.param(name, marks=expected)


@pytest.mark.parametrize("name", [_marked(name) for name in sorted(CASES)])
def test_case(name):
    getattr(CASES[name], f"test_{name}_cpu")()


def test_the_list_names_real_cases():
    assert NOT_PASSED.keys() <= CASES.keys()


@pytest.mark.parametrize("name", NOT_PASSED)
def test_a_case_that_is_not_passed_still_has_a_right_answer(name):
    case = next(case for case in load_model_tests(kind="node") if case.name == f"test_{name}")
    ((inputs, expected),) = case.data_sets
    if NOT_PASSED[name] == _RANDOM:
        prepared, ones = dfrt.onnx_backend.prepare(case.model), np.ones_like(inputs[0])
        for probability in 0, 1:
            # The standard's own expansion is `random > probability`, which is the wrong way round.
            certain = 1 - probability if name.endswith("_expanded") else probability
            assert_same(prepared.run(ones * probability), [np.full_like(expected[0], certain)])
    else:
        assert_same(dfrt.onnx_backend.run_model(case.model, inputs), expected, atol=2**-11)
