"""What the rules promise of the tensor operators is true, on seeded random uses."""

import os
import random
from contextlib import suppress

import numpy as np
import pytest
from onnx import helper

from dataflow_rt.errors import ModelError
from dataflow_rt.ir.dims import Sym, Undecided, evaluate, exact_quotient, names_in
from dataflow_rt.ir.inference import infer_outputs
from dataflow_rt.ir.types import TensorType
from dataflow_rt.ops.registry import BAD_OPERANDS, find_operator
from tests.ops.tensor_cases import BATCH, CASES, Sizes

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


class Use:
    """One random use of an operator, with values for its inputs."""

    def __init__(self, name, seed, batches=(0, 1, 2, 3), lengths=(0, 1, 2, 5)):
        r, rng = random.Random(seed), np.random.default_rng(seed)
        self.operator, self.case = find_operator(name), CASES[name](r)
        self.attributes = self.operator.complete_attributes(self.case.inputs, self.case.attributes, name)
        self.sizes = {"batch": r.choice(batches), "length": r.choice(lengths)}
        self.types = [x.type() for x in self.case.inputs]
        self.values = [x.value(self.sizes, rng) for x in self.case.inputs]

    def infer(self, types):
        with suppress(ModelError):
            return infer_outputs(self.operator, types, self.attributes, self.case.outputs, "", ModelError)

    def compute(self, values):
        with suppress(*BAD_OPERANDS):
            return self.operator.evaluate(np, values, self.attributes, self.case.outputs)

    def __repr__(self):
        return f"{self.case} at {self.sizes}"


def holds(type_, value, sizes):
    if type_.dtype != value.dtype:
        return False
    if type_.known_shape is None:
        return True
    claims = list(zip(type_.shape, value.shape, strict=True))
    if type_.value is not None or type_.symbolic is not None:
        claims += zip(type_.dims(), value.flat, strict=True)
    return all(
        names_in([dim]) - sizes.keys() or evaluate(dim, sizes) == real
        if isinstance(dim, Sym)
        else dim == real
        for dim, real in claims
    )


@pytest.mark.parametrize("name", CASES)
def test_inferred_types_are_the_real_ones(name):
    checked = 0
    for seed in range(200):
        # In a reshape of nothing, -1 could be any size, and a size that happens to be 0 copies another.
        use = Use(name, seed, (1, 2, 3), (1, 2, 5)) if name == "Reshape" else Use(name, seed)
        if (results := use.compute(use.values)) is None:
            continue
        concrete = [
            TensorType.of(value) if isinstance(x, Sizes) else TensorType(value.dtype, value.shape)
            for x, value in zip(use.case.inputs, use.values, strict=True)
        ]
        opaque = [TensorType(type_.dtype, type_.shape) for type_ in use.types]
        rankless = [TensorType(type_.dtype) for type_ in use.types]
        for types in use.types, concrete, opaque, rankless:
            inferred = use.infer(types)
            assert inferred is not None, use
            assert all(holds(t, r, use.sizes) for t, r in zip(inferred, results, strict=True)), (
                use,
                inferred,
            )
        checked += 1
    assert checked >= 40


@pytest.mark.parametrize("name", CASES)
def test_rules_refuse_the_shapes_that_compute_refuses(name):
    for seed in range(200):
        use = Use(name, seed)
        if use.infer([TensorType.of(value) for value in use.values]) is not None:
            # Only an index or a divisor may still be at fault.
            with suppress(IndexError, ZeroDivisionError):
                use.operator.evaluate(np, use.values, use.attributes, use.case.outputs)
        else:
            assert use.compute(use.values) is None, use


def batch_axis(type_):
    """The axis that carries the batch, or None. Undecided if the batch shows in any other way."""
    axes = [axis for axis, dim in enumerate(type_.shape) if "batch" in names_in([dim])]
    if not axes:
        return None
    rest = exact_quotient(type_.shape[axes[0]], BATCH)
    if len(axes) > 1 or rest is None or "batch" in names_in([rest]):
        raise Undecided
    return axes[0]


def proven_axes(use):
    """The batch axes of the inputs and of the outputs, if the rules call the rows independent."""
    holders = {i for i, t in enumerate(use.types) if t.symbolic is not None and "batch" in names_in(t.dims())}
    if not holders <= set(use.operator.shape_inputs) or (outputs := use.infer(use.types)) is None:
        return None
    with suppress(Undecided):
        before, after = [batch_axis(t) for t in use.types], [batch_axis(t) for t in outputs]
        arguments, attributes = (before, *use.types), {**use.attributes, "batch": BATCH}
        if None not in after and use.operator.apply(use.operator.rows, arguments, attributes, len(after)):
            return before, after


@pytest.mark.parametrize("name", [name for name in CASES if find_operator(name).rows])
def test_a_batch_of_independent_rows_equals_its_rows_joined(name):
    checked = 0
    for seed in range(300):
        use = Use(name, seed, batches=[2], lengths=[2, 3])
        if (axes := proven_axes(use)) is None or (whole := use.compute(use.values)) is None:
            continue
        halves = []
        for half in 0, 1:
            values = [
                x.value({**use.sizes, "batch": 1}, None)
                if isinstance(x, Sizes)
                else (value if axis is None else np.split(value, 2, axis)[half])
                for x, value, axis in zip(use.case.inputs, use.values, axes[0], strict=True)
            ]
            halves.append(use.compute(values))
        for result, axis, *parts in zip(whole, axes[1], *halves, strict=True):
            np.testing.assert_allclose(np.concatenate(parts, axis), result, rtol=1e-6, err_msg=repr(use))
        checked += 1
    assert checked >= 5


@pytest.mark.parametrize("name", [name for name in CASES if find_operator(name).view])
def test_views_of_contiguous_tensors_copy_nothing(name):
    for seed in range(50):
        use = Use(name, seed)
        source = use.values[0].copy()
        for result in use.compute([source, *use.values[1:]]) or []:
            assert result.size == 0 or np.shares_memory(result, source), use


def run_onnxruntime(name, values, attributes, count):
    feeds = {f"x{i}": value.copy() for i, value in enumerate(values)}
    outputs = [f"y{i}" for i in range(count)]
    graph = helper.make_graph(
        [helper.make_node(name, list(feeds), outputs, **attributes)],
        name,
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(output) for output in outputs],
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 26)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


@pytest.mark.parametrize("name", CASES)
def test_results_agree_with_onnxruntime(name):
    checked = 0
    for seed in range(40):
        use = Use(name, seed, batches=[1, 3], lengths=[1, 3, 5])
        if (results := use.compute(use.values)) is None:
            continue
        try:
            expected = run_onnxruntime(name, use.values, use.case.attributes, use.case.outputs)
        except Exception:  # It takes less than the standard allows, and its errors share no base class.
            continue
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=1e-5, strict=True, err_msg=repr(use))
        checked += 1
    assert checked >= 5
