"""Whole files: their interface, batches, control flow, state and the ways that weights are stored."""

import pickle

import numpy as np
import pytest

import dataflow_rt as dfrt
from tests.tflite.cases import CASES, TANH, byte_weights, floats, lstm_inputs, normal, result, stored, strides
from tests.tflite.files import (
    Subgraph,
    Tensor,
    assert_agrees,
    given,
    litert,
    op,
    run,
    table,
    write,
)


def agree(*subgraphs, feeds=None, **options):
    data, feeds = write(*subgraphs), feeds or subgraphs[0].feeds
    with dfrt.compile(data, **options) as model:
        assert_agrees(run(model, feeds), litert(data)(feeds))


def classifier():
    """int8, with a batch of 1 built into its shapes and its Reshape."""
    x = stored("int8", 1, 6, 6, 3)
    x.name = "image"
    weights, bias, scale = byte_weights("int8", (4, 3, 3, 3), 0, True)
    conv = op("CONV_2D", [x, weights, bias], result("int8", scale), "Conv2D", **strides(2))
    flat = op("RESHAPE", [*conv.outputs, [1, 36]], result("int8", scale))
    weights = byte_weights("int8", (5, 36), 0, False)[0]
    dense = op("FULLY_CONNECTED", [*flat.outputs, weights, None], result("int8", 1.5, 3), "FullyConnected")
    return Subgraph([conv, flat, dense], outputs=[*dense.outputs, *conv.outputs])


def test_inputs_and_outputs_show_their_quantisation_and_answer_to_both_names():
    graph = classifier()
    model = dfrt.compile(write(graph, signatures=[("serve", 0, ["pixels"])]))
    (image,), (scores, features) = model.inputs, model.outputs
    assert (image.name, image.dtype, image.shape) == ("image", np.int8, ("batch", 6, 6, 3))
    assert (image.quantization.scale, image.quantization.zero_point) == (np.float32(0.043), -9)
    assert (scores.shape, scores.quantization.scale, scores.quantization.zero_point) == (("batch", 5), 1.5, 3)
    assert features.shape == ("batch", 3, 3, 4)
    assert_agrees(list(model.run({"pixels": graph.feeds[0]}).values()), run(model, graph.feeds))


@pytest.mark.parametrize("options", [{}, {"granularity": "op"}, {"poison": True}, {"memory_limit": "60KB"}])
def test_each_row_of_a_batch_gets_the_answer_that_it_would_alone(executor, options):
    data, x = write(classifier()), stored("int8", 37, 6, 6, 3).feed
    expected = map(np.concatenate, zip(*map(litert(data), x[:, None, None]), strict=True))
    model = pickle.loads(pickle.dumps(dfrt.compile(data, executor=executor, **options)))
    assert_agrees(run(model, [x]), list(expected))


def test_a_batch_stays_as_declared_where_rows_would_mix():
    data = write(Subgraph([op("SUM", [floats(1, 3), [0]], "float32", "Reducer", keepDims=True)]))
    with pytest.raises(dfrt.Error, match=r"needs float32\[1, 3\]"):
        run(dfrt.compile(data), [normal(2, 3)])


def test_free_sizes_follow_the_signature():
    x, w = floats(1, 1, 1, 2), normal(3, 3, 3, 2)
    x.fields["shapeSignature"] = [-1, -1, -1, 2]

    def file(source):
        return write(
            Subgraph([op("CONV_2D", [source, w, np.zeros(3, "f")], "float32", "Conv2D", **strides(2))])
        )

    model = dfrt.compile(file(x))
    for fixed in floats(2, 5, 8, 2), floats(1, 4, 3, 2):
        assert_agrees(run(model, [fixed.feed]), litert(file(fixed))([fixed.feed]))


def test_a_signature_chooses_its_subgraph():
    graphs = [Subgraph([op(kind, [floats(2)])]) for kind in ("NEG", "SQUARE")]
    data = write(*graphs, signatures=[("negate", 0, ["a"]), ("square", 1, ["b"])])
    assert [y.tolist() for y in dfrt.compile(data).run({"a": [2, 3]}).values()] == [[-2, -3]]
    squarer = dfrt.compile(dfrt.load(data, signature="square"))
    assert [y.tolist() for y in squarer.run({"b": [2, 3]}).values()] == [[4, 9]]
    with pytest.raises(dfrt.Error, match=r"no signature 'cube'.*negate.*square"):
        dfrt.load(data, signature="cube")


def test_tensors_with_one_name_are_told_apart():
    a, b = (given(np.float32([n]), name="x") for n in (5, 3))
    assert [
        y.tolist()
        for y in dfrt.compile(write(Subgraph([op("SUB", [a, b], "float32", "Sub")])))
        .run({"x": [5], "x_1": [3]})
        .values()
    ] == [[2]]


@pytest.mark.parametrize("condition", [False, True])
def test_if(condition):
    main = op(
        "IF",
        [given([condition]), floats(3)],
        Tensor(shape=(3,)),
        "If",
        thenSubgraphIndex=1,
        elseSubgraphIndex=2,
    )
    agree(Subgraph([main]), *(Subgraph([op(kind, [floats(3)])]) for kind in ("NEG", "EXP")))


@pytest.mark.parametrize("trips", [0, 3])
@pytest.mark.parametrize("grows", [False, True])
def test_while(trips, grows, backend):
    def states():
        return [given(np.int32(trips)), floats(2)]

    count, x = inputs = states()
    fewer = op("SUB", [count, np.int32(1)], "int32", "Sub")
    step = op("CONCATENATION", [x, x], options="Concatenation") if grows else op("MUL", [x, x], options="Mul")
    body = Subgraph([fewer, step], inputs, fewer.outputs + step.outputs)
    inputs = states()
    test = Subgraph([op("GREATER", [inputs[0], np.int32(0)], "bool")], inputs)
    main = op("WHILE", states(), ["int32", "float32"], "While", condSubgraphIndex=1, bodySubgraphIndex=2)
    agree(Subgraph([main]), test, body, backend=backend)


def test_a_composite_runs_its_decomposition():
    main = op(
        "STABLEHLO_COMPOSITE",
        [floats(3)],
        options="StableHLOComposite",
        name="f",
        decompositionSubgraphIndex=1,
    )
    model = dfrt.compile(write(Subgraph([main]), Subgraph([op("NEG", [floats(3)])])))
    assert run(model, [[1, 2, 3]])[0].tolist() == [-1, -2, -3]


def assert_carries_state(data, feeds):
    """Exposed state follows LiteRT from call to call; otherwise every call is the first."""
    stateful, reference = dfrt.compile(dfrt.load(data, expose_state=True)), litert(data)
    state = {
        x.name: np.zeros([1 if n == "batch" else n for n in x.shape], x.dtype) for x in stateful.inputs[1:]
    }
    answers = [reference(feeds) for _ in range(3)]
    assert not np.allclose(answers[0], answers[1])
    for expected in answers:
        outputs = stateful.run({stateful.inputs[0].name: feeds[0], **state})
        state = {name: outputs.pop(f"{name}:next") for name in state}
        assert_agrees(list(outputs.values()), expected)
    pure = dfrt.compile(data)
    for _ in range(2):
        assert_agrees(run(pure, feeds), answers[0])


def test_variable_tensors():
    graph = Subgraph([op("LSTM", lstm_inputs(floats(1, 3), 1), options="LSTM", fusedActivationFunction=TANH)])
    assert_carries_state(write(graph), graph.feeds)


def test_resource_variables():
    def handle():
        return op("VAR_HANDLE", [], Tensor("resource"), "VarHandle", container="", sharedName="total")

    first, own = handle(), handle()
    start = Subgraph([first, op("ASSIGN_VARIABLE", [*first.outputs, np.zeros(3, np.float32)], [])])
    read = op("READ_VARIABLE", own.outputs, Tensor(shape=(3,)))
    add = op("ADD", [floats(3), *read.outputs], Tensor(shape=(3,)), "Add")
    once = op("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)
    main = Subgraph(
        [once, own, read, add, op("ASSIGN_VARIABLE", own.outputs + add.outputs, [])], None, add.outputs
    )
    assert_carries_state(write(main, start), main.feeds)


def test_float16_weights():
    weights = op("DEQUANTIZE", [normal(5, 4).astype(np.float16)], Tensor(shape=(5, 4)))
    agree(
        Subgraph(
            [weights, op("FULLY_CONNECTED", [floats(2, 4), *weights.outputs, None], options="FullyConnected")]
        )
    )


def sparse_file():
    """Two of the four 2 by 2 blocks of a matrix."""

    def indices(*values):
        return table("Int32Vector", values=list(values))

    dense = table("DimensionMetadata", format=0, denseSize=2)
    compressed = table(
        "DimensionMetadata",
        format=1,
        arraySegmentsType=1,
        arraySegments=indices(0, 1, 2),
        arrayIndicesType=1,
        arrayIndices=indices(1, 0),
    )
    sparsity = table(
        "SparsityParameters",
        traversalOrder=[0, 1, 2, 3],
        blockMap=[0, 1],
        dimMetadata=[dense, compressed, dense, dense],
    )
    weights = op("DENSIFY", [Tensor(shape=(4, 4), data=normal(8).tobytes(), fields={"sparsity": sparsity})])
    return Subgraph([weights, op("ADD", [floats(4, 4), *weights.outputs], options="Add")])


def test_sparse_weights():
    agree(sparse_file())


def test_strings():
    texts = Tensor("string", (2,), data=np.int32([2, 16, 18, 21]).tobytes() + b"noyes")
    model = dfrt.compile(
        write(Subgraph([op("GATHER", [texts, given(np.int32([1, 0, 1]))], "string", "Gather")]))
    )
    assert run(model, [[1, 0, 1]])[0].tolist() == ["yes", "no", "yes"]


def test_the_graph_does_not_depend_on_the_file_afterwards(tmp_path):
    graph, _ = CASES["FULLY_CONNECTED"]
    (path := tmp_path / "named like.onnx").write_bytes(data := write(graph))
    loaded = dfrt.load(path)
    path.write_bytes(b"")
    assert_agrees(run(dfrt.compile(loaded), graph.feeds), litert(data)(graph.feeds))


@pytest.mark.parametrize("kind", ["ADD", "SUB"])
@pytest.mark.parametrize("scales", [(0.043, 0.0291, 0.0613), (0.5, 0.25, 1), (1, 1e-4, 0.3), (3, 2, 1e-3)])
def test_every_pair_of_bytes_adds_exactly(kind, scales):
    a, b = (given(x.astype(np.int8), s, 7) for x, s in zip(np.mgrid[:256, :256], scales, strict=False))
    agree(Subgraph([op(kind, [a, b], result("int8", scales[2]), kind.title())]))
