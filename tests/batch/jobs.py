"""Tiny models, sources and readers for the tests of batch inference."""

import subprocess
import sys
import time

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
from onnx import TensorProto, helper, numpy_helper

import dataflow_rt as dfrt

WORDS = ["[PAD]", "[UNK]", "[CLS]", "red", "green", "blue", "fish", "bird", "cat", "one", "two", "café"]
TABLE = np.random.default_rng(0).normal(size=(len(WORDS), 4)).astype(np.float32)
WEIGHTS = np.arange(6, dtype=np.float32).reshape(3, 2)


def build(make, backend="numpy", **inputs):
    """A model from a function of a builder and its inputs, each given as (dtype, shape)."""
    builder = dfrt.GraphBuilder()
    outputs = make(builder, *(builder.input(name, *type_) for name, type_ in inputs.items()))
    for name, operand in outputs.items():
        builder.output(name, operand)
    return dfrt.compile(builder.build(), backend=backend)


def linear(weights=WEIGHTS, batch="n"):
    return build(lambda b, x: {"y": b.op("MatMul", x, weights)}, x=("float32", (batch, 3)))


def encoder(honours_mask=True, shape=("n", "length"), backend="numpy"):
    """Each token's vector plus the mean of its text's, which is wrong under padding without the mask."""

    def make(b, ids, mask):
        vectors = b.op("Gather", TABLE, ids)
        weights = b.op("Unsqueeze", b.op("Cast", mask, to=np.dtype("float32")), [2])
        if honours_mask:
            total = b.op("ReduceSum", b.op("Mul", vectors, weights), [1])
            mean = b.op("Div", total, b.op("ReduceSum", weights, [1]))
        else:
            mean = b.op("ReduceMean", vectors, [1])
        return {"hidden": b.op("Mul", b.op("Add", vectors, mean), weights)}

    return build(make, backend, input_ids=("int64", shape), attention_mask=("int64", shape))


def hidden_of(text, max_length=512):
    ids = [2, *(WORDS.index(word) if word in WORDS else 1 for word in text.split())][:max_length]
    return TABLE[ids] + TABLE[ids].mean(axis=0)


def texts(count, longest=40):
    rng = np.random.default_rng(count)
    return [" ".join(rng.choice(WORDS[3:], rng.integers(1, longest))) for _ in range(count)]


def save_tokenizer(path):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A", "[CLS] $A $B:1", [("[CLS]", 2)])
    tokenizer.add_special_tokens(["[CLS]"])
    # As published tokenizers do, unasked.
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=8)
    tokenizer.save(str(path))
    return path


def save_onnx(path, nodes, inputs, outputs, constants, external=False):
    """Inputs are (name, element type, shape), and outputs are names."""
    graph = helper.make_graph(
        nodes,
        "tiny",
        [helper.make_tensor_value_info(*entry) for entry in inputs],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    path.with_suffix(".data").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=external, location=f"{path.stem}.data", size_threshold=0)
    return path


def save_linear(path, weights=WEIGHTS, external=False):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    return save_onnx(path, nodes, [("x", TensorProto.FLOAT, ["n", 3])], ["y"], {"w": weights}, external)


def features(count):
    return np.arange(3 * count, dtype=np.float32).reshape(count, 3)


def save_rows(path, count, start=0, **options):
    x = features(start + count)[start:]
    table = pa.table({"id": np.arange(start, start + count), "x": pa.array(list(x), pa.list_(pa.float32()))})
    pq.write_table(table, path, **options)
    return path


def save_table(path, **columns):
    pq.write_table(pa.table(columns), path)
    return path


def run(model, source, out, client=None, **settings):
    """The output's columns, as lists."""
    dfrt.run_batch(model, source, out, client, progress=False, **settings)
    return read(out)


def read(out):
    return pq.read_table(out).to_pydict()


def assert_complete(columns, count):
    assert columns["id"] == list(range(count))
    assert columns["error"] == [None] * count
    assert columns["y"] == (features(count) @ WEIGHTS).tolist()


def parts(out):
    return sorted(out.glob("part-*.parquet"))


def command(*arguments):
    return [sys.executable, "-m", "dataflow_rt", "batch", "--backend", "numpy", *map(str, arguments)]


def run_command(*arguments):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=120)


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
