"""The output folder: reading it, resuming it, and refusing to mix two jobs in it."""

import json
import shutil
import time
import uuid
from functools import partial

import dask.dataframe as dd
import duckdb
import fsspec
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import dataflow_rt as dfrt
from dataflow_rt.batch.output import UNFINISHED, open_output
from dataflow_rt.cli import main
from tests.batch import jobs
from tests.batch.jobs import WEIGHTS, assert_complete, linear, parts, read, run, save_linear, save_rows


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_pyarrow_pandas_and_dask_read_it_in_order(tmp_path, out, small_parts):
    rows = [None if 16 <= index < 64 else [index, 0, 0] for index in range(300)]
    run(linear(), jobs.save_table(tmp_path / "a.parquet", id=range(300), x=rows), out, keep="id")
    assert len(parts(out)) > 10
    for frame in (pq.read_table(out).to_pandas(), pd.read_parquet(out), dd.read_parquet(out).compute()):
        assert list(frame.columns) == ["id", "y", "error"]
        assert frame["id"].tolist() == list(range(300))
        assert frame["error"].notna().sum() == frame["y"].isna().sum() == 48
        assert frame["y"].iloc[-1].tolist() == [0, 299]


def test_an_interrupted_job_is_unreadable_until_it_is_resumed(tmp_path, out, small_parts):
    seen, stops = [], [150]

    def preprocess(row):
        if row["id"] in stops:
            raise KeyboardInterrupt
        seen.append(row["id"])
        return row["x"]

    job = partial(dfrt.run_batch, linear(), save_rows(tmp_path / "a.parquet", 300), out, keep="id")
    with pytest.raises(KeyboardInterrupt):
        job(preprocess=preprocess)
    for reader in (
        pq.read_table,
        pd.read_parquet,
        dd.read_parquet,
        lambda x: duckdb.read_parquet(f"{x}/*.parquet"),
    ):
        with pytest.raises(Exception, match="UNFINISHED"):
            reader(str(out))
    committed = set(pq.read_table(parts(out))["id"].to_pylist())
    assert len(committed) >= 100
    seen.clear(), stops.clear()
    assert job(preprocess=preprocess).resumed_rows == len(committed)
    assert sorted(seen) == sorted(set(range(300)) - committed)
    assert_complete(read(out), 300)


def test_only_missing_parts_are_done_again(tmp_path, out, small_parts, calls):
    source = save_rows(tmp_path / "a.parquet", 300)
    run(linear(), source, out, keep="id")
    lost = [parts(out)[index] for index in (0, 2, -1)]
    missing = len(pq.read_table(lost))
    lost[0].write_bytes(b"damaged")
    with pytest.raises(dfrt.Error, match=r"damaged .* delete it"):
        run(linear(), source, out, keep="id")
    for part in lost:
        part.unlink()
    calls.clear()
    assert_complete(run(linear(), source, out, keep="id"), 300)
    assert sum(rows for rows, _ in calls) == missing


def test_another_job_is_refused_with_the_reason_and_nothing_changes(tmp_path, out):
    source, model = save_rows(tmp_path / "a.parquet", 5), save_linear(tmp_path / "m.onnx", external=True)
    job = partial(run, out=out, keep="id")
    job(model, source, backend="numpy")
    before = contents(out)
    # Neither a copy, nor another backend, nor compiling first makes it another job.
    job(
        dfrt.compile(model, backend=["numpy", "cpu"]),
        shutil.copy(source, tmp_path / "copy.parquet"),
        batch_size=2,
    )
    job(model, source, backend="numpy")
    with pytest.raises(dfrt.Error, match="--normalize was not given, and is true"):
        job(model, source, backend="numpy", normalize=True)
    with pytest.raises(dfrt.Error, match="the source has changed"):
        job(model, save_rows(tmp_path / "b.parquet", 5, start=1), backend="numpy")
    graph_file = model.read_bytes()
    assert save_linear(model, WEIGHTS + 1, external=True).read_bytes() == graph_file
    with pytest.raises(dfrt.Error, match=r"the model is another.*--overwrite"):
        job(model, source, backend="numpy")
    assert contents(out) == before


def scale_by(factor):
    return lambda row: np.array(row["x"]) * factor


def test_graphs_functions_and_tokenizers_are_known_by_content(tmp_path, out, tokenizer):
    source = save_rows(tmp_path / "a.parquet", 5)
    run(linear(), source, out, preprocess=scale_by(2))
    run(linear(), source, out, preprocess=scale_by(2))
    with pytest.raises(dfrt.Error, match="--preprocess was"):
        run(linear(), source, out, preprocess=scale_by(3))
    with pytest.raises(dfrt.Error, match="the model is another"):
        run(linear(WEIGHTS + 1), source, out, preprocess=scale_by(2))
    run(jobs.encoder(), source, out, text="id", tokenizer=tokenizer, overwrite=True)
    run(jobs.encoder(), source, out, text="id", tokenizer=shutil.copy(tokenizer, tmp_path / "moved.json"))
    tokenizer.write_text(tokenizer.read_text().replace("fish", "fowl"))
    with pytest.raises(dfrt.Error, match="--tokenizer was"):
        run(jobs.encoder(), source, out, text="id", tokenizer=tokenizer)


def test_a_folder_in_format_1_resumes(tmp_path, out):
    """As the first release wrote it. These hashes must never change."""
    (tmp_path / "a.csv").write_text('x\n"[0,0,0]"\n"[1,2,3]"\n')
    out.mkdir()
    (out / UNFINISHED).touch()
    job = {
        "format": 1,
        "model": "c916c5dfe85993e1129dd95420efc0f267b280dbd027448a3260c9eadfd89d2c",
        "source": "e6b4eb85aab43b15db14fee9cc584c29a57c3e1d146fa8e316746a8353692e46",
        "rows": 2,
        "settings": {"outputs": ["y"]},
    }
    (out / "_job.json").write_text(json.dumps(job))
    jobs.save_table(out / "part-000000000000.parquet", y=[[7.0]], error=[None])
    assert run(linear(), tmp_path / "a.csv", out, outputs="y")["y"] == [[7], [16, 22]]
    (out / "_job.json").write_text(json.dumps(job | {"format": 2}))
    with pytest.raises(dfrt.Error, match="later release"):
        run(linear(), tmp_path / "a.csv", out, outputs="y")


@pytest.mark.parametrize("name", ["notes.txt", "part-000000000000.parquet"])
def test_a_folder_that_is_not_ours_is_left_alone(tmp_path, out, name):
    out.mkdir()
    (out / name).write_text("mine")
    with pytest.raises(dfrt.Error, match="which no batch job wrote"):
        run(linear(), save_rows(tmp_path / "a.parquet", 5), out, overwrite=True)
    assert contents(out) == {name: b"mine"}


def test_a_source_that_changes_under_the_job_stops_it(tmp_path, out, small_parts):
    source = save_rows(tmp_path / "a.parquet", 300)

    def preprocess(row):
        source.touch()
        return row["x"]

    with pytest.raises(dfrt.InputError, match="changed while the job ran"):
        run(linear(), source, out, preprocess=preprocess)
    assert (out / UNFINISHED).exists()


@pytest.mark.parametrize("remote", [False, True])
def test_a_second_job_on_the_folder_is_refused(tmp_path, out, remote):
    url, source = f"memory://{uuid.uuid4().hex}" if remote else str(out), save_rows(tmp_path / "a.parquet", 5)
    with open_output(url), pytest.raises(dfrt.Error, match="another job is writing"):
        dfrt.run_batch(linear(), source, url, overwrite=True)
    assert dfrt.run_batch(linear(), source, url).rows == 5


def test_a_lease_ends_and_a_job_that_lost_its_lease_stops(tmp_path):
    system, url = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}"
    source = save_rows(tmp_path / "a.parquet", 5)

    def lease(seconds):
        held = {"host": "elsewhere", "pid": 1, "job": "other", "until": time.time() + seconds}
        system.pipe_file(f"{url}/_lock", json.dumps(held).encode())

    lease(30)
    with pytest.raises(dfrt.Error, match="on elsewhere; if it has died"):
        dfrt.run_batch(linear(), source, url)
    lease(-1)
    with pytest.raises(dfrt.Error, match="process 1 on elsewhere"):
        dfrt.run_batch(linear(), source, url, preprocess=lambda row: lease(30) or row["x"])
    assert not system.glob(f"{url}/part-*")


def test_the_command_its_summary_and_its_exit_status(tmp_path, out, capsys):
    (tmp_path / "a.csv").write_text("id,a,b,c\n007,1,2,3\n008,,2,3\n")
    (tmp_path / "mine.py").write_text("def total(outputs):\n    return {'total': outputs['y'].sum()}\n")
    start = [
        "batch",
        str(save_linear(tmp_path / "m.onnx")),
        str(tmp_path / "a.csv"),
        str(out),
        "--backend=numpy",
    ]
    assert main(start) == 1
    assert "--input x=COLUMN" in capsys.readouterr().err
    for _ in range(2):
        assert (
            main([*start, "--input", "x=a,b,c", "--keep", "id", "--postprocess", f"{tmp_path}/mine.py:total"])
            == 3
        )
    printed = capsys.readouterr()
    assert printed.out.count("1 good, 1 bad") == 2
    assert "row 1: column 'a' is null" in printed.out
    assert "2/2" in printed.err
    assert read(out) == {"id": ["007", "008"], "total": [38, None], "error": [None, "column 'a' is null"]}
    assert main([*start, "--input", "x=b,b,c", "--overwrite"]) == 0
