"""What a caller may pass, what is refused, and who owns the memory."""

import re

import numpy as np
import pytest

import dataflow_rt as dfrt
from tests.core.checks import assert_close, assert_owned, graph_of, normal, reference
from tests.core.models import layers, layers_inputs


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def unaligned(x):
    return np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


FORMS = {
    "transposed": np.asfortranarray,
    "strided": lambda x: x.repeat(2, axis=-1)[..., ::2],
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "read-only": read_only,
    "unaligned": unaligned,
    "big-endian": lambda x: x.astype(">f4"),
    "float64": lambda x: x.astype(np.float64),
    "list": np.ndarray.tolist,
    "memoryview": memoryview,
    "subclass": np.ma.masked_array,
}


@pytest.mark.parametrize("granularity", ["auto", "op"])
def test_every_form_of_an_array_gives_the_same_and_is_left_alone(backend, executor, granularity):
    graph, inputs = layers(), layers_inputs(5)
    with dfrt.compile(graph, backend, executor, granularity) as model:
        for form in FORMS.values():
            given = {name: form(x) for name, x in inputs.items()}
            outputs = model.run(given)
            assert_close(outputs, reference(graph, inputs))
            assert_owned(outputs, *map(np.asarray, given.values()), *model.run(given).values())
            np.testing.assert_array_equal(given["x"], layers_inputs(5)["x"])
        repeated = inputs | {"x": np.broadcast_to(inputs["x"][0], (5, 64))}
        assert_close(model.run(repeated), reference(graph, repeated))
        assert inputs["x"].flags.writeable


@pytest.mark.parametrize("granularity", ["auto", "op"])
def test_an_empty_batch_gives_empty_outputs(backend, executor, granularity):
    with dfrt.compile(layers(), backend, executor, granularity) as model:
        assert [y.shape for y in model.run(layers_inputs(0)).values()] == [(0, 64), (0, 64)]


def test_an_empty_list_is_an_empty_batch():
    with dfrt.compile(layers()) as model:
        assert model.run({"x": [], "ids": []})["y"].shape == (0, 64)


def echo(dtype, value):
    with dfrt.compile(graph_of(lambda b, x: x, dtype, x=("n",))) as model:
        return model.run({"x": value})["y"]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("int64", np.int32([-5, 7])),
        ("int32", np.int64([-(2**31), 2**31 - 1])),
        ("int64", np.uint64([2**63 - 1])),
        ("uint8", [0, 255]),
        ("int64", [1.0, -3.0]),
        ("int64", [True, False]),
        ("bool", [0, 1]),
        ("float32", [1, 2]),
        ("float32", [0.5, np.inf]),
        (object, np.array(["a", "é"])),
        (object, ["ends in NUL\0", ""]),
    ],
)
def test_a_value_that_fits_is_converted(dtype, value):
    y = echo(dtype, value)
    assert (y.dtype, y.tolist()) == (dtype, list(value))


@pytest.mark.parametrize(
    ("dtype", "value", "came"),
    [
        ("int64", [1, 1.5], "1.5"),
        ("int64", [np.nan], "nan"),
        ("int64", [2.0**63], "9.2"),
        ("int32", [2**31], "2147483648"),
        ("int64", np.uint64([2**63]), "9223372036854775808"),
        ("int64", [10**30], "object"),
        ("uint8", [-1], "-1"),
        ("bool", [2], "2"),
        ("float32", [1e39], "1e+39"),
        ("float32", [1j], "complex"),
        ("float32", ["1"], "<U1"),
        ("float32", None, "object"),
        ("float32", [[1], [1, 2]], "not an array"),
        ("float32", np.zeros(2, "V4"), "V4"),
        ("float32", np.ma.masked_array([1.0], [True]), "masked"),
        ("float32", 1.0, "shape []"),
        ("float32", np.zeros((2, 3)), "shape [2, 3]"),
        (object, ["a", 1], "not all str"),
        (object, [b"a"], "not all str"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_with_what_is_needed_and_what_came(dtype, value, came):
    with pytest.raises(
        dfrt.InputError, match=rf"'x' needs {np.dtype(dtype)}\[n\], and got .*{re.escape(came)}"
    ):
        echo(dtype, value)


X, IDS = layers_inputs(3).values()


@pytest.mark.parametrize("method", ["run", "submit", "task_graph"])
@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": X}, "'ids' is missing; the model takes 'x': float32[batch, 64]"),
        ({"x": X, "id": IDS}, "no input 'id'"),
        ({"x": X, "ids": IDS, 0: X}, "no input 0"),
        ([X, IDS], "a dict by name"),
        ({"x": X[:, 1:], "ids": IDS}, "'x' needs float32[batch, 64], and got shape [3, 63]"),
        ({"x": X, "ids": IDS[1:]}, "'ids' needs float32[batch], and got shape [2], while batch is 3 in 'x'"),
    ],
)
def test_wrong_names_and_shapes_are_refused(method, inputs, message):
    with dfrt.compile(layers()) as model, pytest.raises(dfrt.InputError, match=re.escape(message)):
        getattr(model, method)(inputs).result()


@pytest.mark.parametrize(
    ("body", "shapes"),
    [
        (lambda b, x, y: b.op("MatMul", x, y), [(2, 3), (4, 5)]),
        (lambda b, x, y: b.op("Add", b.op("MatMul", x, normal(3, 5)), y), [(2, 3), (3, 5)]),
        (lambda b, x, y: b.op("Conv", x, y), [(1, 3, 8), (4, 2, 3)]),
        (lambda b, x, y: b.op("Conv", x, normal(4, 3, 5), y), [(1, 3, 8), (3,)]),
        (lambda b, x, y: b.op("Conv", x, normal(4, 3, 5), y), [(1, 3, 2), (4,)]),
        (lambda b, x, y: b.op("LayerNormalization", x, y), [(2, 30), (3,)]),
        (lambda b, x, y: b.op("Concat", b.op("Relu", x), y, axis=0), [(2, 30), (2, 3)]),
    ],
)
def test_free_sizes_that_do_not_fit_an_operation_never_reach_its_kernel(backend, body, shapes):
    graph = graph_of(body, **{name: [None] * len(shape) for name, shape in zip("xy", shapes, strict=True)})
    with dfrt.compile(graph, backend) as model, pytest.raises(dfrt.InputError, match="node"):
        model.run({name: normal(*shape) for name, shape in zip("xy", shapes, strict=True)})


def test_one_name_may_stand_twice_for_one_output_but_not_for_two():
    builder = dfrt.GraphBuilder()
    x = builder.input("x", "float32", (2,))
    y = builder.op("Neg", x)
    for name, operand in ("y", y), ("x", x), ("y", y):
        builder.output(name, operand)
    with pytest.raises(dfrt.ModelError, match="two different outputs called 'y'"):
        builder.output("y", x)
    with dfrt.compile(builder.build()) as model:
        assert_close(model.run({"x": [1, 2]}), {"y": np.float32([-1, -2]), "x": np.float32([1, 2])})


@pytest.mark.parametrize("granularity", ["auto", "op"])
def test_outputs_of_unknown_shape_belong_to_the_caller_too(backend, granularity):
    def body(b, x, shape):
        constant = b.op("Reshape", normal(6), shape)
        return b.op("Reshape", x, shape), constant, (found := b.op("NonZero", x)), b.op("Transpose", found)

    inputs = {"x": normal(6), "shape": np.array([2, 3])}
    graph = graph_of(body, **inputs)
    with dfrt.compile(graph, backend, granularity=granularity) as model:
        outputs = model.run(inputs)
        assert_owned(outputs, *inputs.values(), *model.run(inputs).values())
    assert_close(outputs, reference(graph, inputs))


def test_a_model_keeps_its_weights_when_the_array_that_gave_them_changes():
    w = normal(100, 100)
    builder = dfrt.GraphBuilder()
    builder.output("y", builder.op("MatMul", builder.input("x", "float32", (1, 100)), w))
    w[:] = 0
    with dfrt.compile(builder.build()) as model:
        assert_close(model.run({"x": normal(1, 100)}), {"y": normal(1, 100) @ normal(100, 100)})
