import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import dataflow_rt as dfrt
from tests.batch.jobs import WEIGHTS, build, encoder, features, hidden_of, linear


@pytest.mark.parametrize("batch", ["n", 1])
def test_an_array_is_lazy_and_has_true_chunks(calls, batch):
    x = features(5)
    y = dfrt.predict(linear(batch=batch), da.from_array(x.astype(np.float64), chunks=((3, 0, 2), 2)))
    assert (y.chunks, y.dtype, calls) == (((3, 0, 2), (2,)), np.float32, [])
    np.testing.assert_array_equal(y.compute(), x @ WEIGHTS)
    assert y.compute().dtype == np.float32


def test_several_inputs_and_outputs_run_the_model_once(calls):
    def make(b, p, q):
        return {"sum": b.op("Add", p, q), "best": b.op("ArgMax", p, axis=1, keepdims=0)}

    model, x = build(make, p=("float32", ("n", "k")), q=("float32", ("n", "k"))), features(6)
    (outputs,) = dask.compute(dfrt.predict(model, {"p": da.from_array(x, 3), "q": da.from_array(x, 2)}))
    np.testing.assert_array_equal(outputs["sum"], 2 * x)
    assert outputs["best"].tolist() == [2] * 6
    assert calls == [(3, 3), (3, 3)]


def test_an_unknown_number_of_rows():
    x = da.from_array(features(6), (2, 3))
    np.testing.assert_array_equal(dfrt.predict(linear(), x[x[:, 0] > 7]).compute(), features(6)[3:] @ WEIGHTS)


def test_arrays_that_do_not_fit():
    with pytest.raises(dfrt.InputError, match=r"shape \[3\], and this is \[4\]"):
        dfrt.predict(linear(), da.ones((5, 4)))
    with pytest.raises(dfrt.Error, match=r"model\.run"):
        dfrt.predict(linear(), features(2))
    with pytest.raises(dfrt.InputError, match=r"row 1 of a block of 2 failed: .*Gather"):
        dfrt.predict(encoder(), da.from_array(np.array([[3, 4], [3, 99]]))).compute()


def test_a_dataframe_keeps_its_index_and_isolates_bad_rows(tokenizer, calls, out):
    source = pd.DataFrame(
        {"n": range(5), "text": ["red fish", None, "cat", "one two", "blue"]}, index=list("abcde")
    )
    frame = dd.from_pandas(source, chunksize=1)
    results = dfrt.predict(
        encoder(), frame[frame.n != 2], text="text", tokenizer=tokenizer, pool="mean", keep="n"
    )
    assert not calls
    computed = results.compute()
    assert computed.dtypes.equals(results.dtypes)
    assert computed["n"].to_dict() == {"a": 0, "b": 1, "d": 3, "e": 4}
    assert computed["error"].dropna().to_dict() == {"b": "column 'text' is null"}
    np.testing.assert_allclose(computed["embedding"]["d"], hidden_of("one two").mean(axis=0), atol=1e-5)
    results.to_parquet(out)
    computed.to_parquet(out.with_name("pandas.parquet"))
    for stored in (pd.read_parquet(out), pd.read_parquet(out.with_name("pandas.parquet"))):
        assert stored["embedding"]["d"].dtype == np.float32
        assert stored["embedding"]["d"].tolist() == computed["embedding"]["d"]
    assert dd.read_parquet(out)["embedding"].isna().sum().compute() == 1


def test_feature_columns_and_integer_results():
    model = build(lambda b, x: {"best": b.op("ArgMax", x, axis=1, keepdims=0)}, x=("float32", ("n", 2)))
    frame = dd.from_pandas(pd.DataFrame({"a": [1, np.nan, 5], "b": [2, 2, 2]}), chunksize=1)
    best = dfrt.predict(model, frame, inputs={"x": ["a", "b"]}).compute()["best"]
    pd.testing.assert_series_equal(best, pd.Series([1, None, 0], dtype="Int64", name="best"))


def test_feature_columns_of_several_types_keep_their_order():
    source = pd.DataFrame({"a": [1.0, 4], 7: [2, 5], "b": [3.0, 6], "c": pd.array([7, 8], "Int32")})
    for names in (["b", "a", "a"], ["c", "7", "b"]):
        y = dfrt.predict(linear(), dd.from_pandas(source, 1), inputs={"x": names}).compute()["y"]
        assert y.tolist() == (source.rename(columns=str)[names].to_numpy(float) @ WEIGHTS).tolist()


def test_cells_of_arrays_and_postprocess():
    with dask.config.set({"dataframe.convert-string": False}):
        frame = dd.from_pandas(pd.DataFrame({"x": [np.ones((1, 3)), None, np.zeros((1, 3))]}), npartitions=1)
    settings = {"postprocess": lambda outputs: {"total": outputs["y"].sum()}}
    with pytest.raises(dfrt.Error, match="meta"):
        dfrt.predict(linear(), frame, **settings)
    totals = dfrt.predict(linear(), frame, meta={"total": "float64"}, **settings).compute()["total"]
    np.testing.assert_array_equal(totals, [15, np.nan, 0])
