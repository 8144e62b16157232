"""Every bad model gets a `dfrt.Error` that names the cause."""

import contextlib

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import dataflow_rt as dfrt
from tests.onnx.models import floats, make_model, one_node, run

X = floats(2, 3)
node = helper.make_node


def refused(source, message):
    with pytest.raises(dfrt.ModelError, match=message):
        dfrt.load(source)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "HTML"),
        (b"PK\x03\x04....", "zip"),
        (bytes(100_000), "not a readable ONNX model"),
        (b"some notes about a model", "not a readable ONNX model"),
        (b"\x08\x09", "no graph"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_that_are_not_models(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    refused(tmp_path / "m.onnx", rf"m\.onnx.*{message}")


def test_sources_that_are_not_files(tmp_path):
    refused(tmp_path / "none.onnx", "no such file")
    refused(tmp_path, "not a file")
    refused(42, "not int")


def test_a_file_cut_anywhere():
    model = one_node("Add", [X[0, :1], floats(5000)])[0]
    del model.opset_import[1:]
    data = model.SerializeToString()
    for length in [*range(1, 80), 10_000, *range(len(data) - 80, len(data))]:
        refused(data[:length], "truncated")


def test_random_damage_raises_nothing_else():
    model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 11, "test": 1]>
    g (float[n, 4] x, bool c, int64 trips) => (float[n, 4] y) <float[4] w = {1, 2, 3, 4}> {
        a = test.F<slope = 0.5>(x)
        b = Softmax<axis = 0>(a)
        p, q = Split<axis = 1, split = [1, 3]>(b)
        r = If(c) <then_branch = t () => (float[] s) { s = Mul(p, w) },
                   else_branch = e () => (float[] s) { s = Neg(b) }>
        y = Loop(trips, c, r) <body = l (int64 i, bool k, float[] u) => (bool k, float[] v) { v = Add(u, w) }>
    }
    <domain: "test", opset_import: ["": 11]> F <slope> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }
    """)
    data, random = model.SerializeToString(), np.random.default_rng(0)
    assert len(dfrt.load(data).outputs) == 1
    for _ in range(3000):
        damaged = bytearray(data)
        damaged[random.integers(len(data))] = random.integers(256)
        with contextlib.suppress(dfrt.ModelError):
            dfrt.load(damaged)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (
            [node("Neg", ["b"], ["y"]), node("Add", ["x", "b"], ["a"]), node("Abs", ["a"], ["b"])],
            "cycle through A",
        ),
        ([node("Add", ["x", "y"], ["y"])], "cycle through Add node 'y'"),
        ([node("Add", ["x", "ghost"], ["y"], "sum")], "Add node 'sum' reads 'ghost'"),
        ([node("Neg", ["x"], ["z"])], "output reads 'y'"),
        ([node("Neg", ["x"], ["y"]), node("Abs", ["x"], ["y"])], "'y' is defined twice"),
        ([node("Softmax", ["x"], ["y"], axis=1.5)], "'axis' must be INT, not FLOAT"),
        ([node("Softmax", ["x"], ["y"], axes=1)], "no attribute 'axes'"),
        ([node("Softmax", ["x"], ["y"], axis=5)], "Softmax node 'y'.*axis 5"),
        ([node("Concat", ["x"], ["y"])], "needs the attribute 'axis'"),
        ([node("Cast", ["x"], ["y"], to=999)], "999 is not an element type"),
        ([node("Add", ["x"], ["y"])], "at least 2 inputs"),
        ([node("Add", ["x", ""], ["y"])], "'B' is not optional"),
        ([node("Neg", ["x"], ["y", "z"])], "at most 1 outputs"),
        ([node("MatMul", ["x", "x"], ["y"])], r"MatMul node 'y'.*float32\[2, 3\]"),
        ([node("Constant", [], ["y"])], "exactly one value"),
    ],
)
def test_invalid_graphs(nodes, message):
    refused(make_model(nodes, {"x": X}, "y"), message)


def test_all_missing_operators_are_listed_at_once():
    outputs = [helper.make_empty_tensor_value_info("r")]
    branch = helper.make_graph([node("Hidden", ["x"], ["r"], domain="test")], "branch", [], outputs)
    function = helper.make_function(
        "test", "F", ["x"], ["y"], [node("Deep", ["x"], ["y"], domain="other")], []
    )
    nodes = [
        node("FusedConv", ["x"], ["a"]),
        node("F", ["a"], ["b"], domain="test"),
        node("If", ["b"], ["y"], then_branch=branch, else_branch=branch),
    ]
    model = make_model(nodes, {"x": X}, "y", functions=[function])
    refused(model, "3 unsupported operators: FusedConv, other.Deep, test.Hidden")
    assert not dfrt.onnx_backend.is_compatible(model)


def test_a_function_body_that_the_standard_refuses():
    refused(one_node("Pack", [np.uint8([1, 2])], version=29, bits=99)[0], "Pack node 'y0'.*bits")


def test_an_opset_from_the_future():
    refused(one_node("Neg", [X], version=999)[0], "opset 999")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dims": [2**40, 2**40], "raw_data": b"1234"}, "and it has 4"),
        ({"dims": [3], "float_data": [1.0]}, "needs 3 values"),
        ({"dims": [2**40]}, "and it has 0"),
        ({"dims": [-1], "raw_data": b"1234"}, "negative"),
        ({"dims": [1] * 33, "raw_data": b"1234"}, "limit is 32"),
        ({"data_type": 0}, "no element type"),
        ({"data_type": TensorProto.STRING, "string_data": [b"\xff"]}, "utf-8"),
    ],
)
def test_invalid_tensors(fields, message):
    model = make_model([], {}, "w")
    model.graph.initializer.add(**{"name": "w", "data_type": TensorProto.FLOAT, **fields})
    refused(model, f"tensor 'w'.*{message}")


@pytest.mark.parametrize(("index", "dims", "message"), [(9, [4], "out of bounds"), (0, [2**40], "4 GiB")])
def test_invalid_sparse_tensors(index, dims, message):
    model = make_model([], {}, "w")
    parts = numpy_helper.from_array(np.float32([1]), "w"), numpy_helper.from_array(np.int64([index]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, dims))
    refused(model, message)


def calling(name, callee, times):
    calls = [
        node(callee, [f"v{i}"], [f"v{i + 1}"], domain="" if callee == "Neg" else "test") for i in range(times)
    ]
    return helper.make_function("test", name, ["v0"], [f"v{times}"], calls, [helper.make_opsetid("", 21)])


def test_functions_that_would_never_end():
    call = [node("F0", ["x"], ["y"], domain="test")]
    refused(make_model(call, {"x": X}, "y", functions=[calling("F0", "F0", 2)]), "calls itself")
    tower = [calling(f"F{i}", f"F{i + 1}", 10) for i in range(20)] + [calling("F20", "Neg", 1)]
    refused(make_model(call, {"x": X}, "y", functions=tower), "over 1,000,000 nodes")


def nested_loops(depth):
    model = make_model([], {"trips": np.array(1), "v0": X}, ["r0"])
    graph = model.graph
    for level in range(depth):
        graph.node.append(node("Loop", ["trips", "", f"v{level}"], [f"r{level}"]))
        graph = graph.node[-1].attribute.add(name="body", type=onnx.AttributeProto.GRAPH).g
        graph.input.extend(map(helper.make_empty_tensor_value_info, ["i", "c", f"v{level + 1}"]))
        graph.output.extend(map(helper.make_empty_tensor_value_info, ["c", f"r{level + 1}"]))
    graph.node.append(node("Concat", [f"v{depth}"] * 2, [f"r{depth}"], axis=0))
    return model


def test_nesting_up_to_the_limit():
    np.testing.assert_array_equal(run(nested_loops(30), {"trips": 1, "v0": X})[0], np.concatenate([X, X]))
    for depth in 31, 300:
        refused(nested_loops(depth), "nest over 30 deep")
        refused(nested_loops(depth).SerializeToString(), "nest over 30 deep")


def test_an_index_out_of_range_names_the_node():
    model, _ = one_node("Gather", [X, np.int64([0])], variables=2)
    model.graph.node[0].name = "lookup"
    with pytest.raises(dfrt.Error, match="Gather node 'lookup'"):
        run(model, {"x0": X, "x1": [2]})


def test_names_are_only_text():
    name = "../x\"'\n{0}%s; raise SystemExit #"
    model = make_model(
        [node("Neg", [name], ["a"], name), node("Exp", ["a"], [name * 2])], {name: X}, [name * 2]
    )
    np.testing.assert_allclose(dfrt.onnx_backend.run_model(model, [X])[name * 2], np.exp(-X), rtol=1e-5)
