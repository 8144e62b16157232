"""A row's result never depends on its neighbours, and a bad row never costs them theirs."""

import numpy as np
import pytest

import dataflow_rt as dfrt
from dataflow_rt.batch import batching
from dataflow_rt.ir.types import Quantization
from tests.batch import jobs
from tests.batch.jobs import TABLE, WEIGHTS, build, encoder, features, hidden_of, run, save_rows, save_table

F32 = np.dtype("float32")


def embed(model, tmp_path, texts, **settings):
    source = save_table(tmp_path / "a.parquet", text=texts)
    return run(
        model, source, tmp_path / "out", text="text", tokenizer=tmp_path / "tokenizer.json", **settings
    )


@pytest.mark.parametrize("pool", [None, "mean", "cls"])
def test_texts_are_padded_together_and_each_gets_its_own_result(tmp_path, tokenizer, calls, pool, backend):
    texts = jobs.texts(300)
    columns = embed(encoder(backend=backend), tmp_path, texts, pool=pool)
    for text, result in zip(texts, columns["embedding" if pool else "hidden"], strict=True):
        hidden = hidden_of(text)
        expected = {None: hidden, "mean": hidden.mean(axis=0), "cls": hidden[0]}[pool]
        np.testing.assert_allclose(result, expected, atol=1e-5)
    assert len(calls) < 100
    if backend != "cuda":
        assert max(rows * length for rows, length in calls) <= batching.CPU.tokens


def test_rows_are_grouped_by_length(tmp_path, tokenizer, calls, monkeypatch):
    monkeypatch.setattr("dataflow_rt.batch.chunks.FIRST_ROWS", 4096)
    texts = jobs.texts(1000, longest=100)
    embed(encoder(), tmp_path, texts, pool="mean")
    assert sum(rows * length for rows, length in calls) < 1.12 * sum(len(x.split()) + 1 for x in texts)
    assert len(set(calls)) < 50


def test_a_model_that_padding_changes_is_never_padded(tmp_path, tokenizer, calls):
    texts = jobs.texts(300, longest=12)
    columns = embed(encoder(honours_mask=False), tmp_path, texts)
    for text, result in zip(texts, columns["hidden"], strict=True):
        np.testing.assert_allclose(result, hidden_of(text), atol=1e-5)
    assert max(rows for rows, _ in calls) > 2


def test_a_fixed_length_is_the_limit_and_is_padded_to(tmp_path, tokenizer, calls):
    texts = ["red", "one two red fish blue fish"]
    columns = embed(encoder(shape=(1, 4)), tmp_path, texts, pool="mean")
    np.testing.assert_allclose(columns["embedding"], [hidden_of(x, 4).mean(axis=0) for x in texts], atol=1e-5)
    assert columns["truncated"] == [False, True]
    assert calls == [(1, 4), (1, 4)]


def test_truncation_nulls_and_normalising(tmp_path, tokenizer, out):
    texts = ["red " * 9, None, "red " * 10, "", "blue fish"]
    columns = embed(encoder(), tmp_path, texts, max_length=10, pool="mean", normalize=True)
    assert list(columns) == ["embedding", "truncated", "error"]
    assert columns["truncated"] == [False, False, True, False, False]
    assert columns["error"] == [None, "column 'text' is null", None, None, None]
    mean = hidden_of("blue fish").mean(axis=0)
    np.testing.assert_allclose(columns["embedding"][4], mean / np.linalg.norm(mean), atol=1e-5)


def test_pairs_prefixes_types_and_positions(tmp_path, tokenizer, out):
    def make(b, *inputs):
        return {
            name: b.op("Identity", x) for name, x in zip(["ids", "types", "positions"], inputs, strict=True)
        }

    kind = ("int32", ("n", "length"))
    model = build(make, input_ids=kind, token_type_ids=kind, position_ids=kind)
    source = save_table(tmp_path / "a.parquet", a=["red", "red fish"], b=["blue cat", "cat"])
    columns = run(model, source, out, text="a", text_pair="b", prefix="one ", tokenizer=tokenizer)
    assert columns["ids"] == [[2, 9, 3, 5, 8], [2, 9, 3, 6, 8]]
    assert columns["types"] == [[0, 0, 0, 1, 1], [0, 0, 0, 0, 1]]
    assert columns["positions"] == [[0, 1, 2, 3, 4]] * 2


def test_a_row_that_fails_in_a_padded_call_is_isolated(tmp_path, out):
    rows = [[3 + (index + step) % 8 for step in range(2 + index % 9)] for index in range(60)]
    rows[41][0] = 999
    columns = run(encoder(), save_table(tmp_path / "a.parquet", input_ids=rows), out)
    assert [row for row, error in enumerate(columns["error"]) if error] == [41]
    assert "Gather" in columns["error"][41]
    for ids, result in zip(rows[42:], columns["hidden"][42:], strict=True):
        np.testing.assert_allclose(result, TABLE[ids] + TABLE[ids].mean(axis=0), atol=1e-5)


def test_without_a_mask_rows_are_grouped_by_exact_shape(tmp_path, out, calls):
    model = build(lambda b, x: {"y": b.op("ReduceMean", x, [1], keepdims=0)}, x=("float32", ("n", "length")))
    rows = [[index] * (1 + index % 3) for index in range(12)]
    assert run(model, save_table(tmp_path / "a.parquet", x=rows), out)["y"] == list(range(12))
    assert sorted(calls) == [(4, 1), (4, 2), (4, 3)]


def test_rows_run_singly_where_independence_is_not_proved(tmp_path, out, calls):
    def make(b, x):  # As dynamic quantisation does, this scales by the whole batch's largest value.
        return {"y": b.op("Div", x, b.op("ReduceMax", x))}

    columns = run(build(make, x=("float32", ("n", 3))), save_rows(tmp_path / "a.parquet", 5), out)
    np.testing.assert_allclose(columns["y"], features(5) / features(5).max(axis=1, keepdims=True))
    assert calls == [(1, 3)] * 5


@pytest.mark.parametrize("batch", [1, 4])
def test_a_batch_size_built_into_the_model(tmp_path, out, calls, batch):
    jobs.assert_complete(
        run(jobs.linear(batch=batch), save_rows(tmp_path / "a.parquet", 5), out, keep="id"), 5
    )
    assert calls == [(batch, 3)] * 5


def test_outputs_of_every_form(tmp_path, out):
    def make(b, x, scale):
        scaled = b.op("Mul", x, scale)
        return {
            "transposed": b.op("Transpose", scaled),
            "positive": b.op("Greater", b.op("ReduceMin", x, [1], keepdims=0), 0),
            "found": b.op("Compress", b.op("Reshape", x, [-1]), b.op("Greater", b.op("Reshape", x, [-1]), 1)),
            "half": b.op("Cast", x, to=np.dtype("float16")),
        }

    model = build(make, x=("float32", ("n", 3)), scale=("float32", ()))
    columns = run(model, save_table(tmp_path / "a.parquet", x=[[0, 1, 2], [3, 4, 5]], scale=[1, 2]), out)
    assert columns["transposed"] == [[0, 1, 2], [6, 8, 10]]
    assert columns["positive"] == [False, True]
    assert columns["found"] == [[2], [3, 4, 5]]
    assert columns["half"] == [[0, 1, 2], [3, 4, 5]]


def test_each_kind_of_bad_cell(tmp_path, out):
    model = build(lambda b, x: {"y": b.op("Neg", x)}, x=("int8", ("n", 2, 2)))
    cells = [None, [[1, 2], [3]], [[1, 2], [3, None]], [[1, 2], None], [[1, 2, 3]], [[1, 2], [3, 400]], []]
    good = [[1, 2], [3, 4]]
    columns = run(model, save_table(tmp_path / "a.parquet", x=[good, *cells, good]), out)
    assert columns["y"] == [[[-1, -2], [-3, -4]], *[None] * 7, [[-1, -2], [-3, -4]]]
    reasons = ["is null", "unequal", "holds a null", "column 'x'", "shape [2, 2]", "400", "shape [2, 2]"]
    for error, reason in zip(columns["error"][1:-1], reasons, strict=True):
        assert reason in error


def test_functions(tmp_path, out, small_parts):
    def preprocess(row):
        return {"x": np.array(row["x"]) / (row["id"] != 3 or None)}

    def postprocess(outputs):
        first = outputs["y"][0]
        return {
            "inverse": 1 / int(first - 10),
            "large": [float(first)] * int(first > 1000),
            "y": outputs["y"],
        }

    source = save_rows(tmp_path / "a.parquet", 100)
    columns = run(jobs.linear(), source, out, preprocess=preprocess, postprocess=postprocess)
    assert columns["error"][0].startswith("postprocess raised ZeroDivisionError")
    assert columns["error"][3].startswith("preprocess raised TypeError")
    assert sum(map(bool, columns["error"])) == 2
    assert (columns["large"][1], columns["large"][99]) == ([], [1792])
    assert columns["y"][4:] == (features(100) @ WEIGHTS)[4:].tolist()


def quantized_identity(shape, dtype="int8", scale=0.5, zero_point=10):
    builder = dfrt.GraphBuilder()
    quantization = Quantization(np.array(scale, F32), np.array(zero_point, dtype))
    x = builder.input("x", dtype, shape, quantization=quantization)
    builder.output("y", builder.add("Abs" if dtype == "uint8" else "Max", [x], quantization=quantization)[0])
    return dfrt.compile(builder.build(), backend="numpy")


def test_quantised_models_take_stored_or_real_values(tmp_path, out):
    model, source = (
        quantized_identity((1, 3)),
        save_table(tmp_path / "a.parquet", x=[[1.0, 2, 100], [0.6, 0, 0]]),
    )
    assert run(model, source, out)["y"] == [[1, 2, 100], None]
    assert run(model, source, out, real_values=True, overwrite=True)["y"] == [[1, 2, 58.5], [0.5, 0, 0]]


def test_a_job_whose_first_rows_all_fail_stops_early(tmp_path, out, small_parts):
    seen = []

    def preprocess(row):
        seen.append(row)
        return row["x"][:2]

    source = save_table(tmp_path / "a.parquet", x=[None] * 50 + [[1, 2, 3]] * 5000)
    with pytest.raises(
        dfrt.InputError, match=r"first 32 rows .* shape \[3\], and this is \[2\].*--keep-going"
    ):
        run(jobs.linear(), source, out, preprocess=preprocess)
    assert len(seen) < 2500
    assert run(jobs.linear(), source, out, overwrite=True)["y"][50:] == [[16, 22]] * 5000


def test_a_device_that_fails_stops_the_job_and_spoils_no_row(tmp_path, out, small_parts, calls, monkeypatch):
    source, working = save_rows(tmp_path / "a.parquet", 300), dfrt.CompiledModel.run

    def failing(self, inputs):
        if len(calls) > 5:
            raise dfrt.ExecutionError("the GPU failed")
        return working(self, inputs)

    with monkeypatch.context() as patch:
        patch.setattr(dfrt.CompiledModel, "run", failing)
        with pytest.raises(dfrt.Error, match="has run before: the GPU failed"):
            run(jobs.linear(), source, out, keep="id")
    jobs.assert_complete(run(jobs.linear(), source, out, keep="id"), 300)


@pytest.mark.parametrize("ending", ["Identity", "Softmax", "LogSoftmax", "Sigmoid"])
def test_scores_are_probabilities_whatever_the_model_ends_in(tmp_path, out, ending):
    model = build(lambda b, x: {"y": b.op(ending, b.op("MatMul", x, WEIGHTS))}, x=("float32", ("n", 3)))
    (scores,) = run(model, save_table(tmp_path / "a.parquet", x=[[1, 0, 0]]), out, top_k=2)["scores"]
    np.testing.assert_allclose(scores, [0.7310586, 0.5 if ending == "Sigmoid" else 0.2689414], rtol=1e-5)


def test_an_output_that_is_named_for_probabilities_takes_no_softmax(tmp_path, out):
    model = build(lambda b, x: {"output_probability": b.op("Abs", x)}, x=("float32", ("n", 2)))
    source = save_table(tmp_path / "a.parquet", x=[[0.25, 0.75]])
    assert run(model, source, out, top_k=2)["scores"] == [[0.75, 0.25]]


def test_a_quantised_output_from_0_to_1_holds_probabilities(tmp_path, out):
    source = save_table(tmp_path / "a.parquet", x=[[64, 192, 0]])
    columns = run(quantized_identity((1, 3), "uint8", 1 / 256, 0), source, out, top_k=2)
    assert (columns["classes"], columns["scores"]) == ([[1, 0]], [[0.75, 0.25]])


def test_a_device_gets_few_shapes_and_decodes_ahead(tmp_path, tokenizer, calls, monkeypatch):
    from dataflow_rt.batch.forward import Forward

    monkeypatch.setattr(Forward, "on_device", property(lambda _: True, lambda *_: None), raising=False)
    monkeypatch.setattr("dataflow_rt.batch.encoders.text._WINDOW", 100)
    texts = jobs.texts(1000, longest=64)
    columns = embed(encoder(), tmp_path, texts, pool="mean")
    np.testing.assert_allclose(columns["embedding"], [hidden_of(x).mean(axis=0) for x in texts], atol=1e-5)
    assert len({shape for shape in calls if shape[0] > 2}) <= 12


def test_bad_first_rows_do_not_stop_a_job_that_has_good_ones(tmp_path, out, small_parts):
    source = save_table(tmp_path / "a.parquet", x=[None] * 100 + [[1]] * 31 + [[1, 2, 3]] + [[1]] * 100)
    assert run(jobs.linear(), source, out)["y"] == [None] * 131 + [[16, 22]] + [None] * 100
    source = save_table(tmp_path / "b.parquet", x=[[1]] * 40)
    assert run(jobs.linear(), source, out, keep_going=True, overwrite=True)["y"] == [None] * 40


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pool": "max"}, "--pool must be one of mean, cls"),
        ({"pool": "mean"}, "a vector for each token"),
        ({"max_length": 5}, "--max-length applies only with --text"),
        ({"batch_size": 0}, "--batch-size must be"),
        ({"workers": 0}, "--workers must be"),
        ({"text": "id"}, "--tokenizer"),
        ({"text": "id", "tokenizer": "absent.json"}, "takes token ids"),
        ({"image": "id"}, "1 or 3 channels"),
        ({"outputs": "z"}, "no output 'z'"),
        ({"inputs": {"z": "x"}}, "no input 'z'"),
        ({"keep": "name"}, "no column 'name'; a.parquet has 'id', 'x'"),
        ({"keep": "y"}, "two columns called 'y'"),
        ({"labels": ["only one"]}, "1 labels, and 'y' .* 2 classes"),
        ({"separator": ";"}, "--separator does not apply"),
        ({"colour": "red"}, "no setting 'colour'"),
        ({"threads": 1}, "compiled already"),
    ],
)
def test_mistakes_are_refused_before_the_folder_is_made(tmp_path, out, settings, message):
    with pytest.raises(dfrt.Error, match=message):
        run(jobs.linear(), save_rows(tmp_path / "a.parquet", 2), out, **settings)
    assert not out.exists()
