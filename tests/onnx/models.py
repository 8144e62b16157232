"""Small ONNX models, and the comparison with onnxruntime."""

import os

import numpy as np
from onnx import helper, numpy_helper, parser

import dataflow_rt as dfrt
from dataflow_rt.ir.interpreter import interpret

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

_RANDOM = np.random.default_rng(0)


def floats(*shape):
    return _RANDOM.standard_normal(shape).astype(np.float32)


def integers(low, high, shape, dtype=np.int32):
    return _RANDOM.integers(low, high, shape).astype(dtype)


def declare(name, value, symbolic=False):
    shape = [f"{name}_{axis}" if symbolic else size for axis, size in enumerate(value.shape)]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def make_model(nodes, inputs, outputs, weights=None, opset=21, symbolic=False, **fields):
    graph = helper.make_graph(
        nodes,
        "test",
        [declare(name, value, symbolic) for name, value in inputs.items()],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in (weights or {}).items()],
    )
    domains = {"": opset, "com.microsoft": 1, "ai.onnx.ml": 4, "test": 1}
    imports = [helper.make_opsetid(*item) for item in domains.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=10, **fields)


def parse(text, opset=18):
    return parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "test": 1]> {text}')


def one_node(operator, values, outputs=1, version=21, variables=1, symbolic=False, **attributes):
    """A model of one node and its inputs. Values after the first `variables` are initializers."""
    domain, _, operator = operator.rpartition(".")
    names = ["" if value is None else f"x{index}" for index, value in enumerate(values)]
    results = [f"y{index}" for index in range(outputs)] if isinstance(outputs, int) else outputs
    named = [(name, np.asarray(value)) for name, value in zip(names, values, strict=True)]
    inputs, weights = ({k: v for k, v in part if k} for part in (named[:variables], named[variables:]))
    node = helper.make_node(operator, names, results, domain=domain, **attributes)
    return make_model([node], inputs, filter(None, results), weights, version, symbolic), inputs


def run(source, inputs):
    with dfrt.compile(source) as model:
        return list(model.run(inputs).values())


def run_onnxruntime(model, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def assert_same(results, expected, atol=1e-5):
    assert len(results) == len(expected)
    for result, wanted in zip(results, expected, strict=True):
        if isinstance(wanted, list):
            assert_same(result, wanted, atol)
        elif wanted.dtype.hasobject:
            np.testing.assert_array_equal(result, wanted, strict=True)
        else:
            np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=atol, strict=True)


def assert_gives(model, inputs, expected, atol=1e-5):
    """Both as written and compiled."""
    graph = dfrt.load(model)
    assert_same(interpret(graph, [inputs[operand.name] for operand in graph.inputs]), expected, atol)
    assert_same(run(graph, inputs), expected, atol)


def assert_agrees(model, inputs, atol=1e-5):
    assert_gives(model, inputs, run_onnxruntime(model, inputs), atol)
