"""Ways to write a small graph, and to hold a compiled one against the plain reference."""

import numpy as np

import dataflow_rt as dfrt
from dataflow_rt.ir.interpreter import interpret


def graph_of(body, dtype="float32", **inputs):
    """`body(builder, *operands)` returns one output or several. An input is a shape, or an array like it."""
    builder = dfrt.GraphBuilder()
    operands = [
        builder.input(name, like.dtype, like.shape)
        if isinstance(like, np.ndarray)
        else builder.input(name, dtype, like)
        for name, like in inputs.items()
    ]
    results = body(builder, *operands)
    for index, result in enumerate(results if isinstance(results, tuple | list) else [results]):
        builder.output(f"y{index or ''}", result)
    return builder.build()


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def reference(graph, inputs):
    values = interpret(graph, [inputs[operand.name] for operand in graph.inputs])
    return dict(zip(graph.output_names, values, strict=True))


def assert_close(actual, expected, tolerance=1e-4):
    """Outputs by name. Floats may differ by `tolerance` of each one's largest finite value, or of 1."""
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (wanted.dtype, wanted.shape), name
        if wanted.dtype.kind == "f":
            scale = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=1))
            np.testing.assert_allclose(actual[name], wanted, rtol=0, atol=tolerance * scale, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], wanted, err_msg=name)


def assert_owned(outputs, *others):
    """The caller may write each output, and that changes nothing else."""
    arrays = list(outputs.values())
    for index, array in enumerate(arrays):
        assert array.flags.writeable and array.flags.c_contiguous
        assert not any(np.shares_memory(array, other) for other in (*arrays[:index], *others))


def assert_runs_right(graph, inputs, tolerance=1e-4, **options):
    with dfrt.compile(graph, **options) as model:
        outputs = model.run(inputs)
    assert_close(outputs, reference(graph, inputs), tolerance)
    return outputs
