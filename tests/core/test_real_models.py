"""Whole models against onnxruntime."""

from functools import cache

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import dataflow_rt as dfrt
from benchmarks.cpu import relative_error
from benchmarks.models import MODELS
from benchmarks.peers import onnxruntime_session
from tests.core.checks import normal
from tests.core.models import small_inception


@cache
def minilm():
    shapes = [(1, 128), (1, 2), (3, 17), (20, 45)]
    cases = [MODELS["minilm"].inputs(*shape, varied_masks=True) for shape in shapes]
    return with_expected(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), cases)


@cache
def inception():
    cases = [{"image": normal(batch, 3, *sides)} for batch, *sides in [(1, 64, 64), (2, 9, 13), (33, 75, 50)]]
    return with_expected(small_inception().SerializeToString(), cases)


def with_expected(source, cases):
    session = onnxruntime_session(source, threads=1)
    names = [output.name for output in session.get_outputs()]
    return source, [(inputs, dict(zip(names, session.run(None, inputs), strict=True))) for inputs in cases]


@pytest.mark.parametrize("load", [minilm, inception])
def test_a_model_agrees_with_onnxruntime(load, backend, executor):
    source, cases = load()
    with dfrt.compile(source, backend, executor, threads=2) as model:
        for inputs, expected in cases:
            assert relative_error(model.run(inputs), expected) < 1e-4


@pytest.mark.parametrize("load", [minilm, inception])
def test_a_model_agrees_with_a_task_for_each_operation(load, executor):
    source, cases = load()
    inputs, expected = cases[1]
    with dfrt.compile(source, executor=executor, granularity="op", poison=True) as model:
        assert relative_error(model.run(inputs), expected) < 1e-4


@pytest.mark.parametrize("load", [minilm, inception])
def test_a_model_takes_an_empty_batch(load, backend):
    source, cases = load()
    inputs, expected = cases[1]
    with dfrt.compile(source, backend) as model:
        outputs = model.run({name: array[:0] for name, array in inputs.items()})
    assert [y.shape for y in outputs.values()] == [y[:0].shape for y in expected.values()]


def test_minilm_is_fused_and_sliced():
    with dfrt.compile(minilm()[0]) as model:
        types = [operation.type for operation in model.engine.graph.operations]
        assert model.engine.row_axes
    counts = [
        types.count(name) for name in ("FusedAttention", "FullyConnected", "LayerNormalization", "MatMul")
    ]
    assert counts == [6, 24, 13, 0]


def test_a_token_past_the_vocabulary_is_refused():
    source, cases = minilm()
    inputs, expected = cases[1]
    with dfrt.compile(source) as model:
        with pytest.raises(dfrt.Error, match=r"Gather.*1000000"):
            model.run(inputs | {"input_ids": np.full_like(inputs["input_ids"], 10**6)})
        assert relative_error(model.run(inputs), expected) < 1e-4
