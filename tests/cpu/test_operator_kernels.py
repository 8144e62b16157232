"""The kernels and decompositions of the less common operators, against the reference."""

import numpy as np
import pytest

import dataflow_rt as dfrt
from dataflow_rt.backends.cpu.native.elements import COMPARISONS, DTYPES
from tests.core.checks import assert_close, graph_of, normal, reference
from tests.cpu.draws import Draws
from tests.cpu.guards import SEEDS, check_kernel, run_guarded, run_kernel


def _shape(draw, least_rank=1):
    shape = draw.numbers(draw.number(least_rank, 4), 1, 5)
    shape[draw.number(0, len(shape) - 1)] = draw.number(1, draw.pick(20, 150))
    return shape


def _of_type(draw, shape, dtype):
    values = draw.values(shape, 3)
    return draw.holding(
        np.asarray(values if np.dtype(dtype).kind == "f" else values.astype(int)).astype(dtype)
    )


def _broadcasting(draw, shape):
    return [size if draw.chance(0.7) else 1 for size in shape][draw.number(0, len(shape)) :]


def elements(draw):
    shape = _shape(draw)
    name, dtype = draw.pick(("Sub", "int64"), ("Mul", "float16"), ("Less", "float32"), ("And", "bool"))
    a, b = _of_type(draw, shape, dtype), _of_type(draw, _broadcasting(draw, shape), dtype)
    return draw.op(name, *draw.pick((a, b), (b, a)))


def where(draw):
    shape, dtype = _shape(draw), draw.pick("float32", "int64")
    return draw.op("Where", *(_of_type(draw, _broadcasting(draw, shape), t) for t in ("bool", dtype, dtype)))


def functions(draw):
    name, attributes = draw.pick(
        ("Elu", {"alpha": 1.5}), ("ThresholdedRelu", {"alpha": 0.2}), ("Softsign", {})
    )
    return draw.op("Sum", *(draw.op(name, draw.tensor([3, 37]), **attributes) for _ in range(3)))


def gather(draw):
    x = _of_type(draw, _shape(draw), draw.pick("float32", "bool"))
    axis = draw.number(-x.type.rank, x.type.rank - 1)
    size = x.type.shape[axis]
    indices = draw.rng.integers(-size, size, draw.pick((), (1,), (3, 2), (300,)))
    if draw.chance(0.3):
        return draw.op("Gather", x, draw.pick(indices, np.arange(size // 2, size)[None]), axis=axis)
    return draw.op("Gather", x, draw.holding(np.asarray(indices, draw.pick(np.int32, np.int64))), axis=axis)


def gather_elements(draw):
    x = draw.tensor(shape := _shape(draw))
    axis = draw.number(0, len(shape) - 1)
    size, shape[axis] = shape[axis], draw.number(1, 200)
    return draw.op("GatherElements", x, draw.holding(draw.rng.integers(-size, size, shape)), axis=axis)


def rotary_embedding(draw):
    batch, heads, length, half = *draw.numbers(3, 1, 4), draw.number(1, 20)
    size = 2 * half + draw.pick(0, 4)
    x = draw.tensor(draw.pick((batch, heads, length, size), (batch, length, heads * size)))
    rows = draw.pick(1, batch), length
    positions = draw.holding(draw.rng.integers(0, 9, rows)) if draw.chance() else None
    tables = [draw.weights((9, half) if positions else (*rows, half)) for _ in range(2)]
    attributes = {"interleaved": draw.number(0, 1), "num_heads": heads, "rotary_embedding_dim": 2 * half}
    return draw.op("RotaryEmbedding", x, *tables, positions, **attributes)


def pad(draw):
    shape, mode = _shape(draw), draw.pick("constant", "edge", "reflect", "wrap")
    pads = [draw.number(0, 3 if mode in ("constant", "edge") else min(size - 1, 3)) for size in shape * 2]
    return draw.op("Pad", draw.tensor(shape), pads, draw.weights(()) if draw.chance() else None, mode=mode)


def tile(draw):
    shape = _shape(draw)
    return draw.op("Tile", draw.tensor(shape), draw.numbers(len(shape), 1, 3))


def triangle(draw):
    return draw.op("Trilu", draw.tensor(_shape(draw, 2)), draw.number(-6, 6), upper=draw.number(0, 1))


def running_sum(draw):
    x = _of_type(draw, _shape(draw), draw.pick("float32", "int64"))
    return draw.op("CumSum", x, draw.number(-x.type.rank, x.type.rank - 1))


def log_softmax(draw):
    x = draw.tensor(_shape(draw), 10)
    return draw.op("LogSoftmax", x, axis=draw.number(-x.type.rank, x.type.rank - 1))


def resize(draw):
    shape, mode = _shape(draw, 2), draw.pick("nearest", "linear", "cubic")
    sizes = [size if draw.chance() else draw.number(1, 2 * size + 1) for size in shape]
    transformation = draw.pick("half_pixel", "asymmetric", "align_corners")
    attributes = {"coordinate_transformation_mode": transformation, "antialias": draw.number(0, 1)}
    return draw.op("Resize", draw.tensor(shape), None, None, sizes, mode=mode, **attributes)


def channel_normalization(draw):
    groups, width = draw.number(1, 12), draw.number(1, 4)
    spatial = draw.pick([draw.number(8, 2500)], draw.numbers(2, 3, 12))
    x = draw.holding(draw.values([draw.number(1, 3), groups * width, *spatial]) + 3)
    parameters = [draw.weights([groups * width]) for _ in range(2)]
    if draw.chance():
        return draw.op("InstanceNormalization", x, *parameters)
    return draw.activated(draw.op("GroupNormalization", x, *parameters, num_groups=groups))


def transposed_convolution(draw):
    rank, depth, filters = draw.number(1, 3), *draw.numbers(2, 1, 20)
    strides = draw.numbers(rank, 1, 3)
    kernel = [stride + draw.number(0, 2) for stride in strides]
    pads = [draw.number(0, size - 1) for size in kernel * 2]
    extra = [draw.number(0, min(pad, stride - 1)) for pad, stride in zip(pads[rank:], strides, strict=True)]
    x = draw.tensor([draw.number(1, 2), depth, *draw.numbers(rank, 4, 7)])
    w, bias = draw.values([depth, filters, *kernel], 0.2), draw.values([filters]) if draw.chance() else None
    return draw.op("ConvTranspose", x, w, bias, strides=strides, pads=pads, output_padding=extra)


def contraction(draw):
    equation = draw.pick("ij,jk", "bik,bjk->bij", "bhqd,bkhd->bqhk", "abc,cbd->da", "bi,bi->b", "i,ji->j")
    sizes = {label: draw.number(1, 9) for label in equation}
    terms = equation.split("->")[0].split(",")
    return draw.op("Einsum", *(draw.tensor([sizes[c] for c in term]) for term in terms), equation=equation)


def attention(draw):
    batch, shared, sharing, queries, keys, past = *draw.numbers(3, 1, 3), *draw.numbers(3, 1, 9)
    depth, width, is_packed, past = *draw.numbers(2, 1, 20), draw.chance(), past * draw.chance()
    heads = shared * sharing
    q, k, v = (
        draw.tensor((batch, length, count * size) if is_packed else (batch, count, length, size))
        for count, length, size in ((heads, queries, depth), (shared, keys, depth), (shared, keys, width))
    )
    cache = [draw.tensor((batch, shared, past, size)) for size in (depth, width) if past]
    seen = draw.values([*_broadcasting(draw, [batch, heads, queries]), past + keys]) > 0.3
    bias = np.where(seen, draw.values(seen.shape), -np.inf)
    mask = draw.holding(draw.pick(seen, bias)) if draw.chance(0.7) else None
    attributes = {"is_causal": draw.number(0, 1), "q_num_heads": heads, "kv_num_heads": shared}
    y, *presents = draw.builder.add("Attention", [q, k, v, mask, *cache], attributes, outputs=1 + len(cache))
    for index, present in enumerate(presents):
        draw.builder.output(f"present{index}", present)
    return y


def grid_sample(draw):
    x = draw.tensor([images := draw.number(1, 3), draw.number(1, 40), *draw.numbers(2, 1, 9)])
    grid = draw.tensor([images, *draw.numbers(2, 1, 12), 2])
    padding = draw.pick("zeros", "border")
    return draw.op("GridSample", x, grid, align_corners=draw.number(0, 1), padding_mode=padding)


OPERATORS = [
    *(elements, where, functions, gather, gather_elements, rotary_embedding, pad, tile, triangle),
    *(running_sum, grid_sample),
    *(log_softmax, resize, channel_normalization, transposed_convolution, contraction, attention),
]


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
@pytest.mark.parametrize("operator", OPERATORS)
def test_an_operator_runs_natively_and_agrees_with_the_reference(operator, seed):
    draw = Draws([seed, *operator.__name__.encode()], dfrt.GraphBuilder())
    draw.output(operator(draw))
    graph = draw.builder.build()
    assert_close(run_guarded(graph, draw.inputs, threads=1 + seed % 3), reference(graph, draw.inputs), 2e-5)


_EDGES = np.array([0, -0.0, 0.7, -1.5, 2.5, 200.9, 65519, 65520, 6e-8, 1e-9, np.inf, -np.inf, np.nan], "f4")


@pytest.mark.parametrize("to", ["float16", "bool", "int32", "int64", "uint8"])
def test_a_cast_from_float32_rounds_as_numpy_does(to):
    x = np.tile(_EDGES if to in ("float16", "bool") else np.abs(_EDGES[:6]), 9)
    check_kernel(lambda b, x: b.op("Cast", x, to=np.dtype(to)), tolerance=0, x=x)


def test_a_float_beyond_an_integer_type_becomes_its_least_value():
    x = np.tile(np.float32([3e9, -3e9, np.nan, -7.9]), 9)
    y = run_kernel(lambda b, x: b.op("Cast", x, to=np.dtype(np.int32)), x=x)
    assert y.tolist() == [-(2**31), -(2**31), -(2**31), -7] * 9


@pytest.mark.skipif(np.float16 not in DTYPES, reason="this processor cannot convert float16")
def test_every_float16_converts_exactly():
    halves = np.arange(2**16).astype(np.uint16).view(np.float16)
    check_kernel(lambda b, x: b.op("Cast", x, to=np.dtype(np.float32)), tolerance=0, x=halves)


@pytest.mark.parametrize(("name", "dtype"), [*((c, "float32") for c in COMPARISONS), ("Max", "float16")])
def test_every_pair_of_edge_values_compares_as_numpy_does(name, dtype):
    x = np.delete(_EDGES, 7).astype(dtype)
    check_kernel(lambda b, x, y: b.op(name, x, y), tolerance=0, x=x[:, None], y=x)


@pytest.mark.parametrize("index", [4, -5, 2**40, -(2**63)])
@pytest.mark.parametrize("name", ["Gather", "GatherElements"])
def test_an_index_out_of_range_reads_nothing_and_names_the_node(name, index):
    indices = np.zeros((5000, 3), np.int64)
    indices[4000, 1] = index
    with pytest.raises(dfrt.Error, match=f"'lookup'.*index {index} is out of range for size 4"):
        run_kernel(lambda b, x, i: b.op(name, x, i, name="lookup"), threads=2, x=normal(4, 3), i=indices)


@pytest.mark.parametrize("position", [-1, 9])
def test_a_position_beyond_the_rotary_tables_is_refused(position):
    def body(b, x, positions):
        return b.op("RotaryEmbedding", x, normal(9, 2), normal(9, 2), positions)

    with pytest.raises(dfrt.Error, match=f"position_ids .* holds {position}"):
        run_kernel(body, x=normal(1, 1, 2, 4), positions=np.array([[0, position]]))


@pytest.mark.parametrize(
    ("padding", "expected"), [("zeros", [0, 0, 0, 0, np.nan]), ("border", [4, 1, 2, 3, np.nan])]
)
def test_a_grid_may_point_anywhere(padding, expected):
    far = [[1e9, 1e9], [-3e38, -1e9], [np.inf, -np.inf], [-1e20, 3e38], [np.nan, 0]]
    inputs = {"x": np.float32([[[[1, 2], [3, 4]]]]), "grid": np.float32([[far]])}
    graph = graph_of(lambda b, *xs: b.op("GridSample", *xs, padding_mode=padding), **inputs)
    for outputs in run_guarded(graph, inputs), reference(graph, inputs):
        np.testing.assert_array_equal(outputs["y"].ravel(), expected)


def test_log_softmax_keeps_a_tiny_loss_and_a_nan():
    x = np.float32([[30, 0, -np.inf], [1, 1, 1], [0, np.nan, 1]])
    y = run_kernel(lambda b, x: b.op("LogSoftmax", x), x=x)
    np.testing.assert_allclose(y, [[-np.exp(-30), -30, -np.inf], [-np.log(3)] * 3, [np.nan] * 3], rtol=1e-5)


def test_attention_gives_zeros_for_a_hidden_query_and_keeps_a_nan():
    q, mask = normal(1, 1, 3, 4), np.array([[False] * 3, [True] * 3, [True] * 3])
    q[0, 0, 1, 0] = np.nan
    y = run_kernel(
        lambda b, q, k, mask: b.op("Attention", q, k, k, mask), q=q, k=normal(1, 1, 3, 4), mask=mask
    )
    assert (y[0, 0, 0] == 0).all() and np.isnan(y[0, 0, 1]).all() and np.isfinite(y[0, 0, 2]).all()


def test_decompositions_serve_any_shape_and_keep_rows_apart():
    def body(b, x):
        y = b.op("ConvTranspose", x, normal(4, 4, 3, 3), strides=[2, 2], pads=[1] * 4, output_padding=[1, 1])
        y = b.op("GroupNormalization", y, normal(4), normal(4), num_groups=2)
        return b.op("Trilu", b.op("Einsum", y, y, equation="bcij,bckj->bcik")), y

    graph = graph_of(body, x=("batch", 4, "height", "width"))
    with dfrt.compile(graph) as model:
        assert not {"ConvTranspose", "Einsum"} & {op.type for op in model.engine.graph.operations}
        assert model.engine.row_axes
        for x in normal(1, 4, 1, 2), normal(3, 4, 5, 4), normal(0, 4, 2, 2):
            assert_close(model.run({"x": x}), reference(graph, {"x": x}))
