"""What binding reuses from other shapes and other layers must change no result."""

import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache

import dask.local
import numpy as np
import pytest

import dataflow_rt as dfrt
from dataflow_rt.lowering import binding, program, staged_run, stages
from dataflow_rt.lowering.staged_run import STAGED_CALLS
from tests.core.checks import assert_close, assert_owned, assert_runs_right, graph_of, normal, reference
from tests.core.random_graphs import random_graph, random_inputs

LAYERS, HEADS, SIZE, WORDS = 3, 2, 16, 50
WIDTH = HEADS * SIZE
KINDS = ("plain", "rotary", "uneven", "float mask")


@cache
def decoder(kind):
    """Layers of attention over a cache. A rotary one finds its positions from the cache's length."""
    b = dfrt.GraphBuilder()
    ids = b.input("ids", "int64", ("batch", "length"))
    mask = b.input("mask", "float32" if kind == "float mask" else "int64", ("batch", "total"))
    caches = [b.input(f"past{n}", "float32", ("batch", HEADS, "past", SIZE)) for n in range(2 * LAYERS)]
    past, length = (b.op("Gather", b.op("Shape", x), axis) for x, axis in ((caches[0], 2), (ids, 1)))
    total = b.op("Add", past, length)
    positions, columns = b.op("Unsqueeze", b.op("Range", past, total, 1), [1]), b.op("Range", 0, total, 1)
    seen = b.op("Gather", b.op("Cast", mask, to=np.dtype(bool)), columns, axis=1)
    allowed = b.op("And", b.op("Unsqueeze", seen, [1, 2]), b.op("LessOrEqual", columns, positions))
    penalty = b.op("Where", allowed, np.float32(0), np.float32(-1e4))
    turn = b.op("Cos", b.op("Mul", b.op("Cast", positions, to=np.dtype("float32")), normal(SIZE)))
    factors = [b.constant(normal(3, 1, HEADS, 1, SIZE, seed=seed)) for seed in (0, 1)]

    def product(x, columns, seed):
        return b.op("MatMul", x, normal(WIDTH, columns, seed=seed) / 6)

    def heads(x):
        return b.op("Transpose", b.op("Reshape", x, [0, 0, HEADS, SIZE]), perm=(0, 2, 1, 3))

    x = b.op("Gather", normal(WORDS, WIDTH), ids)
    for layer in range(LAYERS):
        q, k, v = (heads(product(x, WIDTH, 4 * layer + n)) for n in range(3))
        if kind == "rotary":
            q, k = b.op("Mul", q, turn), b.op("Mul", k, turn)
        k, v = (b.op("Concat", caches[2 * layer + n], new, axis=2) for n, new in enumerate((k, v)))
        b.output(f"present{2 * layer}", k)
        b.output(f"present{2 * layer + 1}", v)
        if kind == "uneven":  # Layers that look alike, but for a small constant or a large one.
            k = b.op("Mul", k, np.float32(2 + layer // 2))
            v = b.op("Mul", v, factors[layer % 2])
            v = b.op("ReduceMax", v, [0], keepdims=0)
        scores = b.op("Add", b.op("MatMul", q, b.op("Transpose", k, perm=(0, 1, 3, 2))), penalty)
        y = b.op("Transpose", b.op("MatMul", b.op("Softmax", scores), v), perm=(0, 2, 1, 3))
        x = b.op("Add", x, b.op("Tanh", product(b.op("Reshape", y, [0, 0, WIDTH]), WIDTH, 4 * layer + 3)))
    b.output("logits", product(x, WORDS, 0))
    return b.build()


def step(past, length=1, batch=1):
    rng = np.random.default_rng([past, length, batch])
    mask = rng.random((batch, past + length)) < 0.8
    mask[:, 0] = True
    caches = {f"past{n}": normal(batch, HEADS, past, SIZE, seed=n) for n in range(2 * LAYERS)}
    return {"ids": rng.integers(0, WORDS, (batch, length)), "mask": mask.astype(np.int64), **caches}


@pytest.fixture
def bound(monkeypatch):
    """The types of the operations in each graph that is bound from now on."""
    graphs, reorder = [], binding.reorder
    monkeypatch.setattr(
        binding, "reorder", lambda graph: graphs.append([x.type for x in graph.operations]) or reorder(graph)
    )
    return graphs


SPLIT = {"backend": ["cpu", "numpy"], "placement": dfrt.Placement("cpu", {"Concat": "numpy"})}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "options", [{"backend": "cpu"}, {"backend": "numpy"}, {"poison": True}, SPLIT], ids=str
)
def test_shapes_in_any_order_give_what_a_fresh_model_gives(kind, options):
    rng = np.random.default_rng(KINDS.index(kind))
    shapes = [
        (0, 5, 1),
        (1, 1, 1),
        (2, 1, 1),
        (17, 1, 1),
        (3, 4, 1),
        (9, 1, 3),
        (8, 1, 3),
        (2, 1, 1),
        (4, 2, 0),
    ]
    with dfrt.compile(decoder(kind), threads=2, **options) as model:
        for shape in rng.permutation(shapes).tolist():
            inputs = step(*shape)
            outputs = model.run(inputs)
            with dfrt.compile(decoder(kind), threads=2, **options) as fresh:
                assert_close(outputs, fresh.run(inputs), tolerance=0)
            assert_close(outputs, reference(decoder(kind), inputs))
            assert_owned(outputs, *inputs.values())


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("kind", ["plain", "rotary"])
def test_a_longer_cache_binds_one_attention_and_no_weights(kind, batch, bound):
    with dfrt.compile(decoder(kind)) as model:
        model.run(step(0, 5, batch))
        model.run(step(5, 1, batch))
        bound.clear()
        model.run(step(6, 1, batch))
    (types,) = bound
    assert types.count("FusedAttention") == 1 and "FullyConnected" not in types


def test_a_shape_that_keeps_coming_is_bound_whole_once(bound):
    with dfrt.compile(decoder("plain")) as model:
        model.run(step(2))
        first = model.run(step(3))
        bound.clear()
        for _ in range(2 * STAGED_CALLS):
            assert_close(model.run(step(3)), first, tolerance=0)
    (types,) = bound
    assert types.count("FusedAttention") == LAYERS


def test_plans_and_task_graphs_do_not_depend_on_earlier_shapes(executor):
    inputs = step(7)
    shapes = {name: value.shape for name, value in inputs.items()}
    with dfrt.compile(decoder("plain"), executor=executor) as fresh:
        plan, outputs = fresh.plan(shapes), fresh.run(inputs)
    with dfrt.compile(decoder("plain"), executor=executor) as model:
        model.run(step(6))
        assert_close(model.submit(inputs).result(), outputs, tolerance=0)
        assert model.plan(shapes) == plan
        results = dask.local.get_sync(*model.task_graph(inputs))
    assert_close(dict(zip(outputs, results, strict=True)), outputs, tolerance=0)


@pytest.mark.parametrize(
    ("wrong", "error"),
    [({"mask": np.ones((1, 4), np.int64)}, dfrt.InputError), ({"ids": [[WORDS]]}, dfrt.ExecutionError)],
)
def test_a_bad_step_gets_the_error_that_a_first_call_gets(wrong, error):
    with dfrt.compile(decoder("plain")) as fresh, pytest.raises(error) as first:
        fresh.run(step(6) | wrong)
    with dfrt.compile(decoder("plain")) as model:
        model.run(step(5))
        with pytest.raises(error) as later:
            model.run(step(6) | wrong)
        assert_close(model.run(step(6)), reference(decoder("plain"), step(6)))
    assert str(later.value) == str(first.value)


def test_threads_decode_at_once_and_old_bindings_go(monkeypatch):
    monkeypatch.setattr(program, "MOST_BINDINGS", 3)
    living, bind = weakref.WeakSet(), staged_run.bind_concrete
    monkeypatch.setattr(staged_run, "bind_concrete", lambda *given: living.add(x := bind(*given)) or x)

    def call(past):
        assert_close(model.run(step(past)), reference(decoder("rotary"), step(past)))

    with dfrt.compile(decoder("rotary"), threads=2) as model, ThreadPoolExecutor(4) as pool:
        list(pool.map(call, np.random.default_rng(0).integers(1, 30, 80).tolist()))
        # A stage before each layer's attention and one after the last, and three for the attention.
        assert len(living) == LAYERS + 1 + 3


def test_a_dropped_decoder_is_freed_at_once():
    model = dfrt.compile(decoder("plain"))
    for past in 1, 2:
        model.run(step(past))
    alive = weakref.ref(model.engine.program)
    gc.disable()
    try:
        del model
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "60"))))
def test_a_random_graph_cut_anywhere_agrees_with_the_reference(seed, monkeypatch):
    graph, rng, alternating = random_graph(seed), np.random.default_rng(seed), stages._alternating
    monkeypatch.setattr(stages, "_LEAST_STAGES", 1)
    monkeypatch.setattr(stages, "_light_sizes", lambda _, named: frozenset(named))
    monkeypatch.setattr(
        stages,
        "_alternating",
        lambda placed, _: alternating(placed, {x for x in placed if rng.random() < 0.5}),
    )
    monkeypatch.setattr(staged_run, "suppress", nullcontext)
    with dfrt.compile(graph, ("cpu", "numpy")[seed % 3 == 0], poison=seed % 2 == 0) as model:
        for batch in 2, 5, 1, 3:
            inputs = random_inputs(graph, batch, seed)
            outputs = model.run(inputs)
            assert_close(outputs, reference(graph, inputs))
            assert_owned(outputs, *inputs.values())


def test_like_layers_on_known_values_keep_their_own_weights(backend):
    def body(b, x):
        positions = b.op("Range", 0, b.op("Gather", b.op("Shape", x), 0), 1)
        column = b.op("Unsqueeze", b.op("Cast", positions, to=np.dtype("float32")), [1])
        return [b.op("Add", x, b.op("Mul", column, normal(100, seed=seed))) for seed in (1, 2)]

    assert_runs_right(graph_of(body, x=("length", 100)), {"x": normal(5, 100)}, backend=backend)
