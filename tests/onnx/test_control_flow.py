"""Subgraphs, functions and sequences."""

import numpy as np
import pytest

import dataflow_rt as dfrt
from tests.onnx.models import assert_agrees, assert_gives, floats, parse, run

X = floats(3, 4)


def output_types(model):
    return [str(output.type).replace(" ", "") for output in dfrt.load(model).outputs]


NESTED_IF = """
g (bool a, bool b, float[n, 4] x) => (float[] y) <float[4] w = {1, 2, 3, 4}> {
    doubled = Concat<axis = 0>(x, x)
    y = If(a) <
        then_branch = t () => (float[] r) {
            r = If(b) <
                then_branch = tt () => (float[] s) { s = Mul(doubled, w) },
                else_branch = te () => (float[] s) { s = Identity(doubled) }>
        },
        else_branch = e () => (float[] r) { twice = Concat<axis = 0>(x, x)  r = Add(twice, doubled) }>
}"""


@pytest.mark.parametrize(("a", "b"), [(True, True), (True, False), (False, True)])
def test_branches_read_values_from_any_depth(a, b):
    model = parse(NESTED_IF)
    model.graph.output[0].type.Clear()
    assert_agrees(model, {"a": np.array(a), "b": np.array(b), "x": X})


def test_an_if_keeps_what_its_branches_agree_on():
    model = parse("""
    g (bool c, float[n, 4] x) => (float[n, 4] same, float[m, 4] other) {
        same, other = If(c) <
            then_branch = t () => (float[n, 4] p, float[m, 4] q) { p = Relu(x)  q = Neg(x) },
            else_branch = e () => (float[n, 4] p, float[m, 4] q) { p = Abs(x)  q = Concat<axis = 0>(x, x) }>
    }""")
    with dfrt.compile(model) as compiled:
        assert [output.shape for output in compiled.outputs] == [("n", 4), (None, 4)]
    for condition in True, False:
        assert_agrees(model, {"c": np.array(condition), "x": X})


SQUEEZE_IF_ONE = """
g (float[SIZE, 4] x) => (float[] y) <int64[1] zero = {0}, int64[1] one = {1}> {
    rows = Shape<end = 1>(x)
    is_one = Equal(rows, one)
    y = If(is_one) <
        then_branch = t () => (float[] r) { r = Squeeze(x, zero) },
        else_branch = e () => (float[] r) { r = Neg(x) }>
}"""


@pytest.mark.parametrize("size", ["3", "n"])
def test_a_branch_that_is_not_taken_need_not_fit(size):
    assert_gives(parse(SQUEEZE_IF_ONE.replace("SIZE", size)), {"x": X}, [-X])


def test_a_branch_on_a_size_is_taken_at_run_time():
    assert_gives(parse(SQUEEZE_IF_ONE.replace("SIZE", "n")), {"x": X[:1]}, [X[0]])


GROWING_LOOP = """
g (int64 trips, float[n, 4] x) => (float[m, 4] grown, float[n, 4] total, float[k, n, 4] steps)
<bool go = {1}> {
    grown, total, steps = Loop(trips, go, x, x) <
        body = b (int64 i, bool c, float[p, 4] a, float[n, 4] s)
            => (bool d, float[q, 4] a2, float[n, 4] s2, float[n, 4] step) {
            d = Identity(c)
            a2 = Concat<axis = 0>(a, x)
            f = Cast<to = 1>(i)
            s2 = Add(s, f)
            step = Mul(s2, x)
        }>
}"""


@pytest.mark.parametrize("trips", [1, 4])
def test_a_loop_may_change_the_shapes_of_its_states(trips):
    assert_agrees(parse(GROWING_LOOP), {"trips": np.array(trips), "x": X})


def test_a_loop_keeps_the_sizes_that_do_not_change():
    with dfrt.compile(parse(GROWING_LOOP)) as model:
        assert [output.shape for output in model.outputs] == [(None, 4), ("n", 4), (None, "n", 4)]


@pytest.mark.parametrize("trips", [0, -1])
def test_a_loop_that_never_runs_gives_empty_outputs_of_the_right_shape(trips):
    expected = [X, X, np.empty((0, 3, 4), np.float32)]
    assert_gives(parse(GROWING_LOOP), {"trips": np.array(trips), "x": X}, expected)


def test_states_that_trade_places_trade_shapes():
    model = parse("""
    g (int64 trips, float[2] a, float[3] b) => (int64[1] size) {
        p, q = Loop(trips, "", a, b) <body = l (int64 i, bool c, float[u] x, float[v] y)
            => (bool d, float[v] x2, float[u] y2) { d = Identity(c)  x2 = Identity(y)  y2 = Identity(x) }>
        size = Shape(p)
    }""")
    for trips in range(3):
        inputs = {"trips": np.array(trips), "a": floats(2), "b": floats(3)}
        assert_gives(model, inputs, [np.int64([2 + trips % 2])])


def test_nested_loops_each_change_a_size():
    model = parse("""
    g (int64 trips, float[n] x) => (float[m] y) {
        y = Loop(trips, "", x) <body = outer (int64 i, bool c, float[p] a) => (bool d, float[q] a2) {
            d = Identity(c)
            a2 = Loop(trips, "", a) <body = inner (int64 j, bool e, float[r] b) => (bool f, float[s] b2) {
                f = Identity(e)
                own = Shape(b)
                outers = Shape(a)
                gap = Sub(own, outers)
                mark = Cast<to = 1>(gap)
                b2 = Concat<axis = 0>(b, mark)
            }>
        }>
    }""")
    assert_agrees(model, {"trips": np.array(3), "x": floats(2)})


def test_a_for_loop_ignores_its_bodys_condition():
    model = parse("""
    g (int64 trips, float x) => (float y) {
        y = Loop(trips, "", x) <body = b (int64 i, bool c, float a) => (bool d, float a2) {
            d = Not(c)
            a2 = Add(a, a)
        }>
    }""")
    assert_gives(model, {"trips": np.array(3), "x": np.array(1, np.float32)}, [np.array(8, np.float32)])


def test_a_while_loop_stops_on_its_data():
    model = parse("""
    g (float x) => (float y, float[k] seen) <bool go = {1}, float limit = {100}> {
        y, seen = Loop("", go, x) <body = b (int64 i, bool c, float a) => (bool d, float a2, float out) {
            a2 = Add(a, a)
            d = Less(a2, limit)
            out = Identity(a)
        }>
    }""")
    assert_agrees(model, {"x": np.array(3, np.float32)})


SCAN = """
g (float[4] first, float[4, n] x, float[n, 4] z) => (float[4] last, float[4, n] all) {
    last, all = Scan(first, x, z) <
        num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [0, 1],
        scan_output_axes = [1], scan_output_directions = [1],
        body = b (float[4] s, float[4] p, float[4] q) => (float[4] s2, float[4] out) {
            product = Mul(s, p)
            s2 = Add(product, q)
            out = Sub(s2, first)
        }>
}"""


def test_scan_follows_axes_and_directions():
    assert_agrees(parse(SCAN), {"first": floats(4), "x": floats(4, 3), "z": X})


def test_scan_over_nothing():
    first = floats(4)
    assert_gives(parse(SCAN), {"first": first, "x": floats(4, 0), "z": X[:0]}, [first, floats(4, 0)])


def test_scan_8_has_a_length_for_each_row():
    text = """
    g (int64[2] lengths, float[2, 4] first, float[2, 3, 4] x) => (float[2, 4] last, float[2, 3, 4] all) {
        last, all = Scan(lengths, first, x) <num_scan_inputs = 1, directions = [1],
            body = b (float[4] s, float[4] p) => (float[4] t, float[4] out) { t = Add(s, p)  out = Neg(t) }>
    }"""
    assert_agrees(parse(text, 8), {"lengths": np.int64([3, 2]), "first": floats(2, 4), "x": floats(2, 3, 4)})


def test_an_error_in_a_body_names_its_node():
    model = parse("""
    g (int64 trips, float[3] x) => (float[k] y) {
        y = Loop(trips, "") <body = b (int64 i, bool c) => (bool d, float picked) {
            d = Identity(c)
            picked = Gather(x, i)
        }>
    }""")
    with pytest.raises(dfrt.Error, match="Gather node 'picked'"):
        run(model, {"trips": 4, "x": floats(3)})


def test_functions_nest_and_take_attributes_and_defaults():
    model = parse("""
    g (float[n, 4] x) => (float[n, 4] a, float[n, 4] b) { a = test.Outer<slope = 0.5>(x)  b = test.Outer(a) }
    <domain: "test", opset_import: ["test": 1]>
    Outer <slope: float = 0.25> (x) => (y) { y = test.Inner<alpha: float = @slope>(x) }
    <domain: "test", opset_import: ["": 18]>
    Inner <alpha> (x, low) => (y) { a = LeakyRelu<alpha: float = @alpha>(x)  y = Clip(a, low) }
    """)
    assert_gives(model, {"x": X}, [np.where(X < 0, X * slope, X) for slope in np.float32([0.5, 0.125])])


def test_a_sequence_of_known_length_keeps_its_shapes():
    model = parse("""
    g (float[n, 5] x) => (float[n, 1] y, float[n, 5] z) <int64 two = {2}, int64 last = {-1}> {
        parts = SplitToSequence<axis = 1>(x, two)
        y = SequenceAt(parts, last)
        z = ConcatFromSequence<axis = 1>(parts)
    }""")
    assert output_types(model) == ["float32[n,1]", "float32[n,5]"]
    assert_agrees(model, {"x": floats(3, 5)})


def test_a_sequence_grows_in_a_loop():
    model = parse("""
    g (int64 trips, float[4] x) => (float[k, 4] y) {
        empty = SequenceEmpty()
        all = Loop(trips, "", empty) <body = b (int64 i, bool c, seq(float[4]) s)
            => (bool d, seq(float[4]) s2) {
            d = Identity(c)
            f = Cast<to = 1>(i)
            item = Mul(x, f)
            s2 = SequenceInsert(s, item)
        }>
        y = ConcatFromSequence<axis = 0, new_axis = 1>(all)
    }""")
    assert_agrees(model, {"trips": np.array(3), "x": floats(4)})


def test_a_position_past_a_sequence_names_the_node():
    model = parse(
        "g (float[n] x, int64 at) => (float[1] y) { s = SplitToSequence(x)  y = SequenceAt(s, at) }"
    )
    with pytest.raises(dfrt.Error, match=r"SequenceAt node 'y'.*position 3 is out of range"):
        run(model, {"x": floats(3), "at": 3})


def test_gradient_sums_over_broadcast_axes():
    model = parse("""
    g (float[n, 4] a, float[4] b) => (float[n, 4] da, float[4] db) {
        c = Div(a, b)
        y = Sub(c, a)
        da, db = ai.onnx.preview.training.Gradient<xs = ["a", "b"], y = "y">(a, b)
    }""")
    model.opset_import.add(domain="ai.onnx.preview.training", version=1)
    b = np.float32([1, 2, -4, 0.5])
    assert_gives(model, {"a": X, "b": b}, [np.broadcast_to(1 / b - 1, X.shape), (-X / b**2).sum(0)])
