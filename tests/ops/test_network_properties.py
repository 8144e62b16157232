"""The neural-network operators on seeded random uses: their values, their rules, and awkward arrays."""

import os
from dataclasses import replace

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from dataflow_rt.frontends.loading import load
from dataflow_rt.ir.builder import GraphBuilder
from dataflow_rt.ir.dims import evaluate, names_in
from dataflow_rt.ir.interpreter import interpret
from dataflow_rt.ops import working
from dataflow_rt.passes.rows import find_row_axes
from tests.ops.network_cases import CASES, Draw, Rows

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

SEEDS = 30
# Where onnxruntime departs from the standard: padding in three dimensions, a real inverse of another
# length, and one causal query with several new keys.
JUDGED_BY_REFERENCE = ("Col2Im", "DFT", "Attention")
every_operator = pytest.mark.parametrize("name", CASES)


def uses(name, free=True):
    for seed in range(SEEDS):
        case = CASES[name](Draw(seed))
        yield case, load(case.model(name, free)), [x.value for x in case.fed]


def run(graph, values):
    """Interpret on read-only inputs, and hold the results to their inferred types."""
    values = [np.broadcast_to(value, value.shape) for value in values]
    pairs = zip(graph.inputs, values, strict=True)
    sizes = {
        str(dim): size for x, value in pairs for dim, size in zip(x.type.shape, value.shape, strict=True)
    }
    results = interpret(graph, values)
    for output, result in zip(graph.outputs, results, strict=True):
        assert result.dtype == output.type.dtype
        for dim, size in zip(output.type.shape, result.shape, strict=True):
            assert names_in([dim]) - sizes.keys() or evaluate(dim, sizes) == size
    return results


def assert_same(results, expected, case, tolerance=2e-5):
    for result, wanted in zip(results, expected, strict=True):
        atol = tolerance * np.abs(wanted).max(initial=1) if wanted.dtype.kind == "f" else 0
        np.testing.assert_allclose(result, wanted, 0, atol, strict=True, err_msg=str(case.attributes))


@every_operator
def test_results_agree_with_a_peer(name):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    for case, graph, values in uses(name):
        if name in JUDGED_BY_REFERENCE:
            session = ReferenceEvaluator(case.model(name))
        else:
            session = onnxruntime.InferenceSession(case.model(name).SerializeToString(), options)
        feeds = {x.name: value for x, value in zip(graph.inputs, values, strict=True)}
        assert_same(run(graph, values), session.run(None, feeds), case)


@every_operator
def test_independent_rows_are_proved_and_run_in_any_slices(name):
    # The batch is looked for in the inputs' first axes, and some operators have it in another.
    marker = GraphBuilder().input("marker", "float32", ("batch",))
    for case, graph, values in uses(name, free=False):
        axes = find_row_axes(replace(graph, inputs=(marker, *graph.inputs)))
        if not case.independent:
            assert axes is None, case.attributes
            continue
        assert axes is not None, case.attributes
        slices = [np.split(value, [0, 1], x.axis) for value, x in zip(values, case.fed, strict=True)]
        parts = [run(graph, part) for part in zip(*slices, strict=True)]  # The first has no rows.
        joined = [np.concatenate(outputs, axis) for axis, *outputs in zip(axes.outputs, *parts, strict=True)]
        assert_same(joined, run(graph, values), case)


@every_operator
def test_memory_order_and_block_size_do_not_matter(name, monkeypatch):
    for case, graph, values in uses(name):
        expected = run(graph, values)
        rolled = [np.moveaxis(np.moveaxis(x, 1 % x.ndim, -1).copy(), -1, 1 % x.ndim) for x in values]
        assert_same(run(graph, rolled), expected, case)
        with monkeypatch.context() as patch:
            patch.setattr(working, "_run_length", lambda *_: 2)
            assert_same(run(graph, [x.T.copy().T for x in values]), expected, case)


def _as_floats(case, dtype):
    """The case with its floats rounded to float16, and then held in `dtype`."""

    def convert(x):
        if isinstance(x, Rows):
            return replace(x, value=convert(x.value))
        return x.astype(np.float16).astype(dtype) if x is not None and x.dtype == np.float32 else x

    return replace(case, inputs=[convert(x) for x in case.inputs])


@pytest.mark.parametrize("name", [name for name in CASES if "Linear" not in name and "Integer" not in name])
def test_float16_is_accumulated_in_float32_and_rounded_once(name):
    for seed in range(5):
        cases = [_as_floats(CASES[name](Draw(seed)), dtype) for dtype in (np.float16, np.float32)]
        narrow, wide = (run(load(case.model(name)), [x.value for x in case.fed]) for case in cases)
        rounded = [wanted.astype(result.dtype) for result, wanted in zip(narrow, wide, strict=True)]
        assert_same(narrow, rounded, cases[0], tolerance=0)
