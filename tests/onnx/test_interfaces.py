"""The Backend interface, and operators that users register."""

import numpy as np
import pytest
from onnx import helper

import dataflow_rt as dfrt
from tests.onnx.models import assert_gives, floats, make_model, one_node, run

X = floats(2, 3)


def test_inputs_by_position_by_name_or_alone():
    prepared = dfrt.onnx_backend.prepare(one_node("Neg", [X])[0])
    for inputs in [X], {"x0": X}, X:
        outputs = prepared.run(inputs)
        np.testing.assert_array_equal(outputs[0], -X)
        assert outputs["y0"] is outputs[0]
    with pytest.raises(dfrt.InputError, match="takes 1 inputs"):
        prepared.run([X, X])


def test_one_node_at_a_chosen_opset():
    squeeze = helper.make_node("Squeeze", ["x"], ["y"], axes=[0])
    np.testing.assert_array_equal(dfrt.onnx_backend.run_node(squeeze, [X[None]], opset_version=11)[0], X)
    np.testing.assert_array_equal(
        dfrt.onnx_backend.run_node(helper.make_node("Sub", "ab", "y"), [X, X * 2])[0], -X
    )


def test_devices():
    assert dfrt.onnx_backend.supports_device("CPU")
    with pytest.raises(dfrt.Error, match="device"):
        dfrt.onnx_backend.prepare(one_node("Neg", [X])[0], "CUDA")


def test_an_operator_with_a_shape_rule():
    @dfrt.register_operator("test.Scale", shape=lambda x: x.shape)
    def scale(xp, x, *, factor=2.0):
        return x * factor

    assert_gives(*one_node("test.Scale", [X]), [X * 2])
    assert_gives(*one_node("test.Scale", [X], factor=0.5), [X / 2])
    with pytest.raises(dfrt.ModelError, match="no attribute 'factr'"):
        dfrt.load(one_node("test.Scale", [X], factr=0.5)[0])


def test_an_operator_with_no_rules_may_give_anything():
    @dfrt.register_operator("test.Positives")
    def positives(xp, x):
        return x[x > 0], xp.flatnonzero(x > 0)

    nodes = [helper.make_node("Positives", "x", "ab", domain="test"), helper.make_node("Add", "bb", "c")]
    assert_gives(make_model(nodes, {"x": X}, "ac"), {"x": X}, [X[X > 0], 2 * np.flatnonzero(X > 0)])


def test_an_operator_cannot_write_its_inputs_or_break_its_promise():
    dfrt.register_operator("test.Clear")(lambda xp, x: x.fill(0))
    dfrt.register_operator("test.Short", shape=lambda x: x.shape)(lambda xp, x: x[:1])
    for name, message in ("Clear", "read-only"), ("Short", "promised"):
        with pytest.raises(dfrt.ExecutionError, match=f"{name} node 'y0'.*{message}"):
            run(*one_node(f"test.{name}", [X]))
    assert X.all()


def test_built_in_operators_cannot_be_replaced():
    with pytest.raises(dfrt.Error, match="built-in"):
        dfrt.register_operator("Relu")
