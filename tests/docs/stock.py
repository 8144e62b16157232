"""Tiny models and data, under the names that the manual uses."""

import json

import numpy as np

import dataflow_rt as dfrt


def stock_folder(folder):
    for stock in _stock_onnx, _stock_tflite, _stock_data:
        stock(folder)
    return folder


def assumed_names(page):
    """What a page's snippets take to be the reader's own."""
    names = {"np": np, "dfrt": dfrt}
    if page == "gpu.md":
        names |= {"images": _random(2, 3, 32, 32), "source": _best_class()}
    if page == "onnx.md":
        import onnx

        names |= {"model_proto": onnx.load("model.onnx"), "x": _random(2, 3)}
    if page == "tflite.md":
        real = _random(1, 96, 96, 3)
        names |= {"real": real, "pixels": real.astype(np.int8), "frames": _random(2, 1, 3)}
    return names


def _random(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def _head(b, x, width):
    weight, bias = b.constant(_random(3, width), name="classifier.weight"), _random(3)
    return b.op("Gemm", x, weight, b.constant(bias, name="classifier.bias"), transB=1, name="/head/Gemm")


def _linear(name):
    b = dfrt.GraphBuilder()
    b.output("logits", _head(b, b.input(name, "float32", ("batch", 3)), 3))
    return b.build()


def _best_class():
    b = dfrt.GraphBuilder()
    b.output("best", b.add("TopK", [_head(b, b.input("x", "float32", ("batch", 3)), 3), [1]], outputs=2)[1])
    return b.build()


def _image_classifier():
    b = dfrt.GraphBuilder()
    x = b.input("pixel_values", "float32", ("batch", 3, "height", "width"))
    x = b.op("Relu", b.op("Conv", x, _random(8, 3, 4, 4), strides=(4, 4)))
    b.output("logits", _head(b, b.op("Flatten", b.op("GlobalAveragePool", x)), 8))
    return b.build()


def _text_encoder():
    b = dfrt.GraphBuilder()
    names = ("input_ids", "attention_mask", "token_type_ids")
    ids, *_ = [b.input(name, "int64", ("batch", "length")) for name in names]
    b.output("last_hidden_state", b.op("Gather", _random(8000, 4), ids))
    return b.build()


def _stock_onnx(folder):
    import onnx

    from dataflow_rt.frontends.onnx.writer import write_model
    from tests.batch.jobs import save_tokenizer

    minilm = folder / "hub/Xenova/all-MiniLM-L6-v2"
    (minilm / "onnx").mkdir(parents=True)
    save_tokenizer(minilm / "tokenizer.json")
    write_model(_text_encoder(), minilm / "onnx/model.onnx")
    write_model(_image_classifier(), folder / "resnet50.onnx")
    write_model(_linear("x"), folder / "model.onnx")
    write_model(_linear("features"), folder / "churn.onnx")
    write_model(_linear("X"), folder / "forest.onnx")
    scale = """<ir_version: 10, opset_import: ["" : 21, "com.example" : 1]>
        scale (float[2] x) => (float[2] y) { y = com.example.Scale<factor = 3.0>(x) }"""
    onnx.save(onnx.parser.parse_model(scale), folder / "uses_scale.onnx")


def _stock_tflite(folder):
    from tests.tflite.cases import TANH, floats, lstm_inputs, result, stored
    from tests.tflite.files import Subgraph, op, write

    lstm = op("LSTM", lstm_inputs(floats(1, 3), 1), options="LSTM", fusedActivationFunction=TANH)
    files = {
        "vww_96_int8": write(Subgraph([op("RELU", [stored("int8", 1, 96, 96, 3)], result("int8"))])),
        "model": write(Subgraph([op("NEG", [floats(2)])]), signatures=[("encode", 0, ["x"])]),
        "lstm": write(Subgraph([lstm])),
    }
    for name, data in files.items():
        (folder / f"{name}.tflite").write_bytes(data)


def _stock_data(folder):
    from PIL import Image

    from tests.batch.jobs import save_table

    np.savez(folder / "inputs.npz", x=_random(4, 3))
    np.savez(folder / "examples.npz", x=_random(6, 3), target=np.arange(6) % 3)
    (folder / "reviews.csv").write_text("id,review\n007,red fish\n008,one blue bird\n")
    (folder / "rows.csv").write_text("age,visits,spend\n31,2,9.5\n")
    (folder / "config.json").write_text(json.dumps({"id2label": dict(enumerate(["cat", "bird", "fish"]))}))
    (folder / "photos").mkdir()
    Image.new("RGB", (40, 30), "red").save(folder / "photos/1.jpg")
    (folder / "bucket/users").mkdir(parents=True)
    save_table(folder / "bucket/users/1.parquet", age=[31, 58], visits=[2, 0], spend=[9.5, 0.0])
