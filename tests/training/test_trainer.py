import json
import zipfile

import numpy as np
import pytest

import dataflow_rt as dfrt
from dataflow_rt import array_files
from tests.core.checks import graph_of, normal, reference
from tests.training.models import assert_same_weights, batch, classifier


def trained(graph=None, steps=3, **options):
    with dfrt.Trainer(graph or classifier(), learning_rate=0.05, **options) as trainer:
        losses = [trainer.step(*batch(seed=step)) for step in range(steps)]
    return trainer, losses


def linear(w):
    return graph_of(lambda b, x: b.op("MatMul", x, b.constant(w, name="w")), x=("n", len(w)))


@pytest.mark.parametrize("options", [{}, {"momentum": 0.8}, {"optimizer": "adam"}], ids=str)
def test_updates_follow_their_formulas(options, backend):
    x, target, w = normal(6, 4), normal(6, 2), normal(4, 2).astype(np.float64)
    first = second = 0
    with dfrt.Trainer(linear(normal(4, 2)), "mse", learning_rate=0.1, backend=backend, **options) as trainer:
        for step in range(1, 6):
            trainer.learning_rate = rate = 0.1 / step
            assert trainer.step({"x": x}, target) == pytest.approx(np.mean((x @ w - target) ** 2), rel=1e-5)
            g = 2 * x.T @ (x @ w - target) / target.size
            if "optimizer" in options:
                first, second = 0.9 * first + 0.1 * g, 0.999 * second + 0.001 * g * g
                w -= rate * first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.999**step)) + 1e-8)
            else:
                first = options.get("momentum", 0) * first + g
                w -= rate * first
    assert_same_weights(trainer.weights, {"w": w}, 1e-5)


@pytest.mark.parametrize("class_axis", [None, 1])
def test_cross_entropy_over_positions_leaves_out_padding(class_axis, backend):
    w, x = normal(4, 5), normal(2, 3, 4)
    labels = np.array([[0, 4, -100], [2, -100, 1]])
    order = (0, 2, 1) if class_axis else (0, 1, 2)
    graph = graph_of(lambda b, x: b.op("Transpose", b.op("MatMul", x, w), perm=order), x=("n", "t", 4))
    with dfrt.Trainer(graph, learning_rate=1, class_axis=class_axis, backend=backend) as trainer:
        loss = trainer.step({"x": x}, labels)
    rows, classes = x[labels >= 0], labels[labels >= 0]
    chances = np.exp(rows @ w) / np.exp(rows @ w).sum(1, keepdims=True)
    assert loss == pytest.approx(-np.log(chances[range(4), classes]).mean(), rel=1e-5)
    assert_same_weights(trainer.weights, {"constant": w - rows.T @ (chances - np.eye(5)[classes]) / 4}, 1e-5)


@pytest.mark.parametrize("last", ["Softmax", "LogSoftmax"])
def test_a_final_softmax_is_seen_through_and_kept(last):
    (plain, expected), (trainer, losses) = trained(), trained(classifier(last=last))
    assert losses == pytest.approx(expected, rel=1e-5)
    assert_same_weights(trainer.weights, plain.weights, 1e-5)
    assert trainer.graph().operations[-1].type == last


@pytest.mark.parametrize("granularity", ["auto", "op"])
def test_every_executor_takes_the_same_steps(backend, executor, granularity):
    expected, _ = trained(backend="numpy", momentum=0.9)
    trainer, _ = trained(
        backend=backend, executor=executor, granularity=granularity, momentum=0.9, poison=True
    )
    assert_same_weights(trainer.weights, expected.weights, 1e-5)


def bound_task(trainer):
    engine = trainer._model.engine
    values = trainer._values(*batch(), *trainer._progress)
    ((part),) = engine.parts(tuple((value.dtype, value.shape) for value in values))
    (task,) = part.binding.tasks
    return task.plan


def test_the_frozen_part_is_fused_and_saves_nothing():
    graph = classifier()
    with dfrt.Trainer(graph, learning_rate=0.1, train="head.*") as trainer:
        assert trainer.weight_names == ("head.weight", "head.bias")
        trainer.step(*batch())
        plan, operations = bound_task(trainer), trainer._model.engine.graph.operations
    (conv,) = (operation for operation in operations if "Conv" in operation.type)
    assert conv.attributes["activation"].operator == "Relu" and conv.operands[1].is_constant
    pool = max(index for index, step in enumerate(plan.steps) if step.operator == "MaxPool")
    results = {x.buffer for step in plan.steps if step.operator == "FusedConv" for x in step.outputs}
    assert results and all(plan.lifetimes[buffer].last <= pool for buffer in results)
    assert len(plan.steps[pool].outputs) == 1
    kept = {x.name: x.type.value for x in trainer.graph().constants()}
    for before in graph.constants():
        assert (kept[before.name] == before.type.value).all() == before.name.startswith("body")


def test_an_extra_tensor_lives_from_the_forward_pass_to_the_backward_one():
    with dfrt.Trainer(classifier()) as trainer:
        plan, memory = bound_task(trainer), trainer.plan(*batch())
    place = {step.operator: index for index, step in enumerate(plan.steps)}
    forward = plan.steps[place["MaxPool"]]
    winners = forward.outputs[1].buffer
    assert winners in plan.offsets
    assert plan.lifetimes[winners][:2] == (place["MaxPool"], place["MaxPoolGradient"])
    assert plan.lifetimes[forward.inputs[0].buffer].last == place["MaxPool"]
    assert all(plan.lifetimes[x.buffer][:2] == (place["MaxPool"],) * 2 for x in forward.scratch)
    assert memory.lower_bound_bytes <= memory.peak_bytes < memory.unshared_bytes


def test_only_weights_are_trained_unless_a_constant_is_named():
    b = dfrt.GraphBuilder()
    names = "scale", "bias", "mean", "variance"
    x = b.op(
        "BatchNormalization",
        b.input("x", "float32", (2, 3)),
        *(b.constant([1.0, 2, 3], name=n) for n in names),
    )
    x = b.op("Add", b.op("Mul", x, b.constant(0.5, name="heat")), b.constant([0, 0, -1e9], name="mask"))
    b.output("y", b.op("Clip", x, -5.0, 5.0))
    assert dfrt.Trainer(b.build()).weight_names == ("scale", "bias")
    assert dfrt.Trainer(b.build(), train=["heat", "*"], freeze="b*").weight_names == ("scale", "heat")
    with pytest.raises(dfrt.Error, match="no weight matches 'mean'; the model's weights are 'scale', 'bias'"):
        dfrt.Trainer(b.build(), train="mean")


def test_an_operator_with_no_gradient_is_named_unless_it_is_frozen():
    graph = classifier(middle="Atan")
    with pytest.raises(dfrt.ModelError, match="no gradient for Atan node 'middle'"):
        dfrt.Trainer(graph)
    assert trained(graph, freeze="body.*")[0].steps == 3


def test_rounding_to_integers_is_not_taken_for_a_dead_end():
    def body(b, x):
        rounded = b.op("DequantizeLinear", b.op("QuantizeLinear", b.op("MatMul", x, normal(2, 2)), 0.1), 0.1)
        return b.op("MatMul", rounded, normal(2, 3))

    with pytest.raises(dfrt.ModelError, match="no gradient for QuantizeLinear"):
        dfrt.Trainer(graph_of(body, x=(1, 2)))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_loss_that_is_not_finite_changes_nothing(bad, backend):
    inputs, target = batch(seed=1)
    with dfrt.Trainer(classifier(), "cross_entropy", "adam", 0.05, backend=backend) as trainer:
        trainer.step(*batch(seed=0))
        with pytest.raises(dfrt.DivergenceError, match=r"the loss is (nan|inf) at step 2"):
            trainer.step({"x": np.full_like(inputs["x"], bad)}, target)
        trainer.step(inputs, target)
    assert trainer.steps == 2
    assert_same_weights(trainer.weights, trained(steps=2, optimizer="adam", backend=backend)[0].weights, 1e-6)


def test_a_gradient_that_is_not_finite_changes_nothing(backend):
    graph = graph_of(lambda b, x: b.op("Sqrt", b.op("Mul", x, [0.0, 1.0])), x=(1, 2))
    with dfrt.Trainer(graph, "mse", backend=backend) as trainer:
        with pytest.raises(dfrt.DivergenceError, match="an update is not finite"):
            trainer.step({"x": [[1, 1]]}, [[2, 2]])
        assert trainer.weights["constant"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("inputs", "target", "message"),
    [
        (batch()[0], [0, 1, 2, 3], "holds 3, and class indices must be at least 0 and below 3"),
        (batch()[0], [0, 1, 2, -1], "holds -1"),
        (batch()[0], [0, 1, 2, 0.5], "value 0.5"),
        (batch()[0], [0], r"class indices of shape \[4\], and has shape \[1\]"),
        (batch()[0], np.eye(4, 3), r"shape \[4\], and has shape \[4, 3\]"),
        (batch()[0], [-100] * 4, "nothing to learn"),
        (batch()[0], None, "target"),
        (*batch(rows=0), "the batch is empty"),
        ({"z": 0}, [0], r"no input 'z'; the model takes 'x': float32\[batch, 2, 8, 8\]$"),
        ({"x": normal(4, 2, 8)}, [0] * 4, "input 'x' needs"),
    ],
)
def test_a_bad_batch_is_refused(inputs, target, message):
    with dfrt.Trainer(classifier()) as trainer, pytest.raises(dfrt.InputError, match=message):
        trainer.step(inputs, target)
    assert trainer.steps == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "hinge"}, "loss must be one of"),
        ({"optimizer": "lion"}, "optimizer must be one of"),
        ({"learning_rate": float("nan")}, "learning_rate must be"),
        ({"momentum": 1}, "momentum must be"),
        ({"optimizer": "adam", "momentum": 0.9}, "momentum is for sgd"),
        ({"optimizer": "adam", "betas": (0.9, 1)}, "betas"),
        ({"train": []}, "nothing to train"),
        ({"train": 3}, "names or patterns"),
        ({"output": "z"}, "no output 'z'"),
        ({"class_axis": 2}, "along axis 2"),
        ({"precision": "float16"}, "needs precision float32"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(dfrt.Error, match=message):
        dfrt.Trainer(classifier(), **options)


def test_the_graph_has_the_present_weights_and_the_source_is_untouched():
    graph, (inputs, target) = classifier(), batch()
    before = reference(graph, inputs)["y"]
    with dfrt.Trainer(graph, learning_rate=0.1) as trainer:
        trainer.step(inputs, target)
        trainer.weights["head.bias"][:] = 99
        logits = reference(trainer.graph(), inputs)["y"]
        expected = np.mean(np.log(np.exp(logits).sum(1)) - logits[range(4), target])
        assert trainer.step(inputs, target) == pytest.approx(expected, rel=1e-5)
    np.testing.assert_array_equal(reference(graph, inputs)["y"], before)


@pytest.mark.parametrize("options", [{"momentum": 0.9}, {"optimizer": "adam"}], ids=str)
def test_a_resumed_run_matches_an_unbroken_one(options, backend, tmp_path):
    unbroken, losses = trained(steps=6, backend=backend, **options)
    trained(steps=3, backend=backend, **options)[0].save_checkpoint(tmp_path / "saved", {"epoch": 1})
    with dfrt.Trainer(classifier(), learning_rate=0.05, backend=backend, **options) as trainer:
        assert trainer.load_checkpoint(tmp_path / "saved") == {"epoch": 1}
        later = [trainer.step(*batch(seed=step)) for step in range(trainer.steps, 6)]
    # The GPU chooses among kernels by timing them, and they round differently.
    tolerance = 1e-5 if backend == "cuda" else 0
    assert later == pytest.approx(losses[3:], rel=0, abs=tolerance)
    assert_same_weights(trainer.weights, unbroken.weights, tolerance)


def test_a_checkpoint_is_plain_arrays_with_a_version(tmp_path):
    trainer, _ = trained(momentum=0.5)
    trainer.save_checkpoint(path := tmp_path / "saved.npz")
    arrays = dict(np.load(path, allow_pickle=False))
    header = json.loads(arrays["header"].tobytes())
    assert (header["version"], header["steps"]) == (1, 3)
    np.testing.assert_array_equal(arrays["weight/body.weight"], trainer.weights["body.weight"])
    arrays["header"] = np.frombuffer(json.dumps({**header, "version": 2}).encode(), np.uint8)
    np.savez(path, **arrays)
    with pytest.raises(dfrt.Error, match="checkpoint format 2"):
        trainer.load_checkpoint(path)
    np.savez(path, header=np.array([{}], object))
    with pytest.raises(dfrt.Error, match="plain arrays"):
        trainer.load_checkpoint(path)


def test_a_checkpoint_of_another_run_or_a_damaged_one_changes_nothing(tmp_path):
    trained(train="head.*")[0].save_checkpoint(path := tmp_path / "saved")
    for graph, options, message in [
        (classifier(), {}, "differ in 'weight/body.weight'"),
        (classifier(), {"train": "head.*", "optimizer": "adam"}, "is for sgd"),
        (classifier(seed=1), {"train": "head.*"}, "other operators or frozen weights"),
    ]:
        with pytest.raises(dfrt.Error, match=message):
            dfrt.Trainer(graph, **options).load_checkpoint(path)
    whole, trainer = path.read_bytes(), dfrt.Trainer(classifier(), train="head.*")
    for damaged in b"", whole[:-30], whole[:700] + bytes([whole[700] ^ 1]) + whole[701:]:
        path.write_bytes(damaged)
        with pytest.raises(dfrt.Error):
            trainer.load_checkpoint(path)
    assert trainer.steps == 0


def test_a_failed_write_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    trainer, _ = trained()
    trainer.save_checkpoint(path := tmp_path / "saved")
    whole = path.read_bytes()

    def disk_full(member, *_, **__):
        member.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(array_files.np.lib.format, "write_array", disk_full)
    with pytest.raises(dfrt.Error, match="No space left"):
        trainer.save_checkpoint(path)
    assert path.read_bytes() == whole and zipfile.is_zipfile(path) and list(tmp_path.iterdir()) == [path]
