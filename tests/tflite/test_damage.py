"""Damaged files give an Error or a result, and never anything else. FUZZ_ROUNDS asks for a longer search."""

import os
import zipfile
from contextlib import suppress

import numpy as np
import pytest

import dataflow_rt as dfrt
from tests.tflite.cases import CASES, floats, normal
from tests.tflite.files import Subgraph, Tensor, constant, op, write
from tests.tflite.test_models import classifier, sparse_file
from tests.tflite.test_nnpackage import files, zipped

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 3))
# Mutated windows each compile a kernel of their own, so only a longer search takes the tuned backend.
BACKEND = "cpu" if "FUZZ_ROUNDS" in os.environ else "numpy"
_TELLING_WORDS = np.int32([0, 1, 2, 3, -1, -2, 127, 65536, 2**31 - 1, -(2**31)])


def mutated(data, random):
    damaged = np.frombuffer(data, np.uint8).copy()
    for _ in range(random.integers(1, 3)):
        at = random.integers(len(data) // 4) * 4
        if random.random() < 0.5:
            damaged[at : at + 4] = random.choice(_TELLING_WORDS, 1).view(np.uint8)
        else:
            damaged[at + random.integers(4)] = random.integers(256)
    return damaged.tobytes()


def test_mutated_files():
    random = np.random.default_rng(0)
    graphs = [graph for graph, _ in CASES.values()] + [classifier(), sparse_file()] * 20
    refused = 0
    for graph in graphs:
        data = write(graph)
        for _ in range(ROUNDS if len(data) < 4000 else 0):
            try:
                loaded = dfrt.load(mutated(data, random))
            except dfrt.Error:
                refused += 1
                continue
            with suppress(dfrt.Error), dfrt.compile(loaded, BACKEND, memory_limit="64MB") as model:
                model.run({x.name: feed for x, feed in zip(model.inputs, graph.feeds, strict=False)})
    assert 0 < refused < ROUNDS * len(graphs)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_mutated_archives(compression):
    random, data = np.random.default_rng(0), zipped(files(), compression=compression)
    for _ in range(50 * ROUNDS):
        with suppress(dfrt.Error):  # Checksums catch any change to the models.
            assert dfrt.load(mutated(data, random)).output_names == ("NEG", "SUB")


def test_every_truncation_is_refused():
    data = write(classifier())
    for length in range(8, len(data) - 16, 7):
        with pytest.raises(dfrt.Error, match="damaged"):
            dfrt.load(data[:length])


def itself():
    return op("IF", [np.array([True]), floats(1)], options="If", thenSubgraphIndex=0, elseSubgraphIndex=0)


@pytest.mark.parametrize(
    ("operator", "message"),
    [
        (op("NEG", [Tensor(shape=(9,), data=bytes(8))]), "does not fit its shape"),
        (op("NEG", [Tensor(shape=(1,), fields={"buffer": 99})]), "buffer 99 of"),
        (op("NEG", [Tensor(shape=(1,), name="lost")]), "'lost' is used"),
        (
            op("NEG", [Tensor(shape=(1 << 20, 1 << 20), fields={"isVariable": True})]),
            "over 268435456 elements",
        ),
        (op("NEG", [floats(1)], "int32"), "gives float32"),
        (op("DEQUANTIZE", [constant(np.int8([1]), 0.5, 300)]), "zero point"),
        (op("DEQUANTIZE", [constant(np.int8([1]), np.nan)]), "impossible scales"),
        (op("CONV_2D", [floats(1, 4, 4, 2), normal(1, 1, 1, 2)], options="Conv2D"), "strides"),
        (op("SVDF", [floats(1)]), "not supported: SVDF"),
        (op("edgetpu-custom-op", [floats(1)]), "not supported: edgetpu-custom-op"),
        (op("TFLite_Detection_PostProcess", [floats(1)], raw=b"\xff\x01"), "damaged"),
        (itself(), "calls itself"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_says_what_is_wrong(operator, message):
    with pytest.raises(dfrt.Error, match=message):
        dfrt.load(write(Subgraph([operator])))
