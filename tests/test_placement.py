"""Placement between two CPU backends, and, where there is a GPU, between that and a CPU."""

import json
import pickle
import sys
import threading
import time

import numpy as np
import pytest

import dataflow_rt as dfrt
from dataflow_rt.cli import main
from dataflow_rt.lowering.lower import ready_to_place
from dataflow_rt.lowering.reference import ReferenceFunction
from dataflow_rt.passes.precision import narrow_storage
from dataflow_rt.runtime import automatic
from dataflow_rt.scheduler import partition
from dataflow_rt.scheduler.placement import Job, place_jobs
from tests.conftest import has_gpu
from tests.core.checks import assert_close, assert_owned, graph_of, normal, reference
from tests.core.random_graphs import random_graph, random_inputs


@pytest.fixture
def pair(backend):
    """The backend, and another beside it."""
    return [backend, "numpy" if backend == "cpu" else "cpu"]


def network(b, x):
    features = b.op("Relu", b.op("Conv", x, normal(8, 3, 3, 3), name="conv"))
    pooled = b.op("Flatten", b.op("MaxPool", features, kernel_shape=(2, 2), strides=(2, 2), name="pool"))
    return b.op("Softmax", b.op("MatMul", pooled, normal(72, 5) / 30, name="dense"), name="softmax"), features


GRAPH = graph_of(network, x=("batch", 3, 8, 8))
INPUTS = {"x": normal(2, 3, 8, 8)}


def homes(model):
    return {op.name: op.backend for op in model.engine.graph.operations}


def test_a_node_comes_before_its_operator_and_that_before_the_default(pair, executor):
    first, second = pair
    placement = dfrt.Placement(first, {"Conv": second, "MatMul": second}, {"dense": first, "softmax": second})
    with dfrt.compile(GRAPH, pair, executor, placement=placement, poison=True) as model:
        assert [homes(model)[name] for name in ("conv", "pool", "dense", "softmax")] == [
            second,
            first,
            first,
            second,
        ]
        assert [op.type for op in model.engine.graph.operations].count("Permute") == 2
        assert_close(model.run(INPUTS), reference(GRAPH, INPUTS))
        assert_close(pickle.loads(pickle.dumps(model)).run(INPUTS), reference(GRAPH, INPUTS))


@pytest.mark.parametrize("seed", range(15))
def test_any_placement_of_a_random_graph_is_right(seed, pair):
    graph, rng = random_graph(seed), np.random.default_rng(seed)
    nodes = {op.name: pair[1] for op in ready_to_place(graph).operations if rng.random() < 0.5}
    inputs = random_inputs(graph, 3, seed)
    with dfrt.compile(graph, pair, placement=dfrt.Placement(pair[0], nodes=nodes), poison=True) as model:
        outputs = model.run(inputs)
    assert_close(outputs, reference(graph, inputs))
    assert_owned(outputs, *inputs.values())


def test_branches_on_two_backends_overlap(pair, monkeypatch):
    """Each branch waits inside its function until the other has come as far."""
    meeting, compute = threading.Barrier(2, timeout=20), ReferenceFunction.compute

    def waiting(function, inputs):
        if function.operation.type == "CumProd":
            meeting.wait()
        return compute(function, inputs)

    def body(b, x):
        return b.op("Add", b.op("CumProd", x, 0, name="down"), b.op("CumProd", x, 1, name="across"))

    monkeypatch.setattr(ReferenceFunction, "compute", waiting)
    monkeypatch.setattr(partition, "TASK_SECONDS", 1e-9)  # Branches this short would not get a task each.
    inputs = {"x": normal(60, 60)}
    graph = graph_of(body, **inputs)
    placement = dfrt.Placement(pair[0], nodes={"across": pair[1]})
    with dfrt.compile(graph, pair, threads=2, placement=placement) as model:
        assert_close(model.run(inputs), reference(graph, inputs))


@pytest.mark.parametrize(
    ("placement", "message"),
    [
        (dfrt.Placement("tpu"), "names the backend 'tpu'"),
        (dfrt.Placement(operators={"Relu": "cpu"}), "operator 'Relu'.*fused.*Conv"),
        (dfrt.Placement("cpu", nodes={"conv2": "cpu"}), "node 'conv2'.*conv, dense"),
    ],
)
def test_a_name_that_matches_nothing_is_refused(placement, message):
    with pytest.raises(dfrt.Error, match=message):
        dfrt.compile(GRAPH, ["cpu", "numpy"], placement=placement)


def test_measured_costs_are_kept_and_used_again(pair, tmp_path, monkeypatch):
    placement = dfrt.Placement(profile=tmp_path / "costs.json")
    with dfrt.compile(GRAPH, pair, placement=placement) as model:
        assert_close(model.submit(INPUTS).result(), reference(GRAPH, INPUTS))
        chosen = homes(model)
    (costs,) = json.loads(placement.profile.read_text())["costs"].values()
    assert all(costs["kernels"][name]["conv"] > 0 for name in pair)

    monkeypatch.setattr(automatic, "least_seconds", None)
    with dfrt.compile(GRAPH, pair, placement=placement) as model:
        assert_close(model.run(INPUTS), reference(GRAPH, INPUTS))
        assert homes(model) == chosen


def test_each_node_goes_where_it_is_quick(tmp_path, monkeypatch):
    """Two nodes are slowed, each on one backend, until no noise could hide it."""
    from dataflow_rt.backends.cpu import CpuBackend
    from dataflow_rt.backends.numpy import NumpyBackend

    class Slow:
        def __init__(self, function):
            self.prepare, self.function = function.prepare, function

        def run(self, *tensors):
            time.sleep(0.05)
            self.function.run(*tensors)

    for kind, node in (CpuBackend, "down"), (NumpyBackend, "across"):
        monkeypatch.setattr(
            kind, "shared", lambda _, f, node=node: Slow(f) if f.operation.name == node else f
        )
    inputs = {"x": normal(4, 4)}
    graph = graph_of(
        lambda b, x: b.op("CumProd", b.op("CumProd", x, 0, name="down"), 1, name="across"), **inputs
    )
    with dfrt.compile(graph, ["cpu", "numpy"], placement=dfrt.Placement(profile=tmp_path / "costs")) as model:
        assert_close(model.run(inputs), reference(graph, inputs))
        assert (homes(model)["down"], homes(model)["across"]) == ("numpy", "cpu")


@pytest.mark.parametrize(
    "text", ["", "[]", '{"format": 2, "costs": {}}', '{"format": 1, "costs": {"a": {}}}']
)
def test_a_file_that_is_no_profile_is_refused_and_left_alone(tmp_path, text):
    (path := tmp_path / "notes.json").write_text(text)
    with pytest.raises(dfrt.Error, match="cannot read the placement profile"):
        dfrt.compile(GRAPH, ["cpu", "numpy"], placement=dfrt.Placement(profile=path))
    assert path.read_text() == text


def test_the_command_line_places_by_hand(tmp_path, capsys):
    import onnx

    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 20]> g (float[2] x) => (float[2] y) {y = Neg(x)}'
    )
    onnx.save(model, tmp_path / "m.onnx")
    np.savez(tmp_path / "x.npz", x=normal(2))
    files = [str(tmp_path / name) for name in ("m.onnx", "x.npz")]
    command = ["run", *files, "-o", str(tmp_path / "y.npz"), "--backend", "cpu,numpy", "--place-operator"]
    assert not main([*command, "Neg", "numpy"])
    np.testing.assert_array_equal(np.load(tmp_path / "y.npz")["y"], -normal(2))
    assert main([*command, "Conv", "numpy"]) and "operator 'Conv'" in capsys.readouterr().err


def test_a_transfer_that_costs_more_than_it_saves_is_not_made():
    chain = [
        Job({"gpu": 1, "cpu": 9}, {}),
        Job({"gpu": 3, "cpu": 1}, {0: 100}),
        Job({"gpu": 1, "cpu": 9}, {1: 100}),
    ]
    assert place_jobs(chain, lambda *_: 0.5) == (4, ("gpu", "cpu", "gpu"))
    # Greed alone would move the second job, and then pay to come back.
    assert place_jobs(chain, lambda *_: 1.5) == (5, ("gpu", "gpu", "gpu"))


def test_without_overlap_branches_stay_on_the_quicker_device():
    branches = [Job({"gpu": 2, "cpu": 3}, {})] * 2
    assert place_jobs(branches, lambda *_: 0, overlap=False) == (4, ("gpu", "gpu"))


def test_narrow_storage_keeps_the_interface_and_leaves_large_weights_wide():
    def body(b, x):
        return b.op("MatMul", x, normal(16, 4), name="usual"), b.op(
            "MatMul", x, normal(16, 4) * 1e6, name="large"
        )

    inputs = {"x": normal(3, 16)}
    graph = graph_of(body, **inputs)
    narrowed = narrow_storage(ready_to_place(graph), np.dtype(np.float16))
    dtypes = {op.name: op.outputs[0].type.dtype for op in narrowed.operations if op.type == "FullyConnected"}
    assert dtypes == {"usual": np.float16, "large": np.float32}
    assert_close(reference(narrowed, inputs), reference(graph, inputs), 2e-3)


def test_a_sum_that_many_layers_add_to_is_not_narrowed():
    def body(b, total):
        for seed in range(3):
            total = b.op(
                "Add",
                b.op("MatMul", b.op("Tanh", b.op("Mul", total, 1e-6)), normal(16, 16, seed=seed)),
                total,
            )
        return total

    inputs = {"x": 1e5 + normal(3, 16)}  # Beyond float16's range, and far beyond its digits.
    graph = graph_of(body, **inputs)
    narrowed = narrow_storage(ready_to_place(graph), np.dtype(np.float16))
    layers = [op for op in narrowed.operations if op.type == "FullyConnected"]
    assert [op.operands[1].type.dtype for op in layers] == [np.float16] * 3
    assert_close(reference(narrowed, inputs), reference(graph, inputs), 1e-6)


@pytest.mark.parametrize("backends", ["cuda", ["cuda", "cpu"]])
def test_without_cupy_or_a_gpu_nothing_runs_on_the_cpu_instead(backends, monkeypatch):
    if has_gpu():
        monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(dfrt.Error, match=r"backend 'cuda' (needs.*pip install|finds no GPU.*backend='cpu')"):
        dfrt.compile(GRAPH, backends)
