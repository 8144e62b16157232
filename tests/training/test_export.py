from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

import dataflow_rt as dfrt
from dataflow_rt.frontends.onnx import writer
from dataflow_rt.frontends.onnx.exporter import export_model
from dataflow_rt.passes.folding import fold_constants
from tests.core.checks import graph_of, normal, reference
from tests.training.cases import CASES
from tests.training.models import assert_same_weights, batch, classifier, on_onnxruntime
from tests.training.test_gradients import draw, forward

SHARED = Path(__file__).parents[2] / "../shared/models"
NEWEST_OPSET_OF_ONNXRUNTIME = 28


def assert_exports(graph, inputs):
    model = export_model(graph)
    onnx.checker.check_model(model, full_check=True)
    if model.opset_import[0].version > NEWEST_OPSET_OF_ONNXRUNTIME:
        theirs = reference(dfrt.load(model), inputs).values()
    else:
        theirs = on_onnxruntime(model.SerializeToString(), inputs)
    for found, expected in zip(theirs, reference(graph, inputs).values(), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", [name for name in CASES if name != "Dropout-1"])
def test_each_trainable_operator_exports(name):
    builder, _, y = forward(CASES[name], np.float32)
    builder.output("y", y)
    assert_exports(
        builder.build(), {f"x{at}": x.astype(np.float32) for at, x in enumerate(draw(CASES[name])[1])}
    )


def test_sizes_names_and_outputs_that_onnx_is_stricter_about():
    def body(b, x):
        same = [b.op("Neg", x, name="twice"), b.op("Abs", x, name="twice")]
        cut = b.op("Slice", x, [1], [4], [1], [2])
        reshaped = b.op("Reshape", b.op("Add", *same), np.int32([-1]))
        return x, reshaped, reshaped, b.op("Shape", cut), b.op("Size", x), b.constant([1.0])

    graph = fold_constants(graph_of(body, x=("n", "m")))
    assert "Dimensions" in {operation.type for operation in graph.operations}
    for columns in 2, 7:
        assert_exports(graph, {"x": normal(3, columns)})


def test_control_flow_exports():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[n] x, int64 count, bool flag) => (float[n] y) {
            h = If (flag) <then_branch = a () => (float[n] r) { r = Neg (x) },
                           else_branch = b () => (float[n] r) { r = Abs (x) }>
            y = Loop (count, , h) <body = c (int64 i, bool go, float[n] s) => (bool more, float[n] t) {
                more = Identity (go)
                t = Add (s, x) }>
        }""")
    for flag in True, False:
        assert_exports(dfrt.load(model), {"x": normal(3), "count": np.array(3), "flag": np.array(flag)})


def test_an_operator_that_onnx_lacks_is_named(tmp_path):
    graph = graph_of(lambda b, x: b.op("Gate", b.op("MatMul", x, normal(2, 2)), x, name="odd"), x=(1, 2))
    with pytest.raises(dfrt.ModelError, match="Gate node 'odd' has no equivalent in ONNX"):
        writer.write_model(graph, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_huge", [False, True])
def test_export_over_the_source(is_huge, tmp_path, monkeypatch):
    if is_huge:
        monkeypatch.setattr(writer, "MOST_INLINE_BYTES", 0)
        monkeypatch.setattr(writer, "_LEAST_EXTERNAL_BYTES", 100)
    writer.write_model(classifier(), path := tmp_path / "model.onnx")
    inputs, target = batch()
    with dfrt.Trainer(path, learning_rate=0.1, freeze="body.bias") as trainer:
        for _ in range(2):
            trainer.step(inputs, target)
            trainer.export(path)
    assert len(list(tmp_path.glob("*.data"))) == 3 * is_huge
    assert_same_weights(dfrt.Trainer(path, freeze="body.bias").weights, trainer.weights)
    np.testing.assert_allclose(
        on_onnxruntime(path, inputs)[0], reference(trainer.graph(), inputs)["y"], atol=1e-5
    )
    assert [node.op_type for node in onnx.load(path).graph.node] == [x.type for x in classifier().operations]


@pytest.mark.parametrize("name", ["pretrainedResnet.tflite", "vww_96_float.tflite"])
def test_a_tflite_model_trains_and_exports(name, tmp_path):
    if not (SHARED / name).exists():
        pytest.skip("the real model files are absent")
    with dfrt.Trainer(SHARED / name, optimizer="adam", learning_rate=1e-4) as trainer:
        (info,) = trainer.inputs
        inputs = {info.name: np.abs(normal(4, *info.shape[1:]))}
        losses = [trainer.step(inputs, [0, 1, 1, 0]) for _ in range(12)]
        trainer.export(tmp_path / "tuned.onnx")
    assert losses[-1] < 0.8 * losses[0]
    (expected,) = reference(trainer.graph(), inputs).values()
    np.testing.assert_allclose(on_onnxruntime(tmp_path / "tuned.onnx", inputs)[0], expected, atol=1e-4)


def test_the_digits_example(backend, tmp_path, capsys):
    pytest.importorskip("sklearn", reason="the digits come with scikit-learn")
    from examples import train_digits

    if backend == "numpy":
        pytest.skip("the reference backend takes too long over 600 steps")
    train_digits.main(str(tmp_path / "digits.onnx"), backend)
    _, images, _, answers = train_digits.digits()
    with dfrt.compile(tmp_path / "digits.onnx", backend) as model:
        ours = model.run({"image": images})["logits"].argmax(1)
    assert np.mean(ours == answers) >= 0.97
    assert f"{np.mean(ours == answers):.1%} of 450" in capsys.readouterr().out
    np.testing.assert_array_equal(
        on_onnxruntime(tmp_path / "digits.onnx", {"image": images})[0].argmax(1), ours
    )
