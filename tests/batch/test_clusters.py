"""Jobs on real worker processes, all on loopback."""

import os
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pyarrow.parquet as pq
import pytest
from distributed import Client, LocalCluster
from PIL import Image

import dataflow_rt as dfrt
from dataflow_rt.batch import hosting
from dataflow_rt.batch.output import UNFINISHED
from dataflow_rt.options import usable_cores
from dataflow_rt.scheduler.clusters import local_cluster
from tests.batch import jobs
from tests.batch.jobs import (
    WEIGHTS,
    assert_complete,
    features,
    linear,
    parts,
    read,
    run,
    save_rows,
    wait_until,
)

SLOW_FUNCTIONS = """
import os, time

def slowly(row):
    folder = os.environ["JOB_FOLDER"]
    with open(f"{folder}/seen", "a") as file:
        print(row["id"], file=file)
    time.sleep(0 if os.path.exists(f"{folder}/hurry") else 0.02)
    return row["x"]
"""


@contextmanager
def users_cluster(workers, **options):
    """With Dask's own settings, as a user's would have."""
    loopback = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    environment = dict(os.environ)
    with (
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            protocol="tcp://",
            dashboard_address=None,
            scheduler_kwargs=loopback,
            **options,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]


@pytest.fixture(scope="module")
def shared_client():
    with users_cluster(2) as client:
        yield client


@pytest.fixture
def client(shared_client):
    shared_client.wait_for_workers(2)
    return shared_client


def pins(client):
    on_workers = client.run(lambda dask_worker: list(dask_worker.plugins)).values()
    names = [*client.cluster.scheduler.worker_plugins, *(name for names in on_workers for name in names)]
    return [name for name in names if name.startswith("dataflow-rt-pin")]


def test_partitions_of_3_0_and_2_rows(client, tmp_path, out):
    (tmp_path / "in").mkdir()
    for index, (count, start) in enumerate([(3, 0), (0, 3), (2, 3)]):
        save_rows(tmp_path / "in" / f"{index}.parquet", count, start)
    assert_complete(run(linear(), tmp_path / "in", out, client, keep="id"), 5)
    assert not pins(client)

    x = features(5)
    frame = dd.from_map(lambda rows: pd.DataFrame(rows, columns=list("abc")), [x[:3], x[:0], x[3:]])
    with client.as_current():
        lazy = [dfrt.predict(linear(), da.from_array(x, ((3, 0, 2), 3)))]
        lazy.append(dfrt.predict(linear(), frame, inputs={"x": list("abc")}))
        array, table = (client.compute(collection).result() for collection in lazy)
    np.testing.assert_array_equal(array, x @ WEIGHTS)
    np.testing.assert_array_equal(np.stack(table["y"]), x @ WEIGHTS)


def test_a_row_of_50000_characters(client, tmp_path, out, tokenizer):
    texts = [*jobs.texts(40), "blue fish " * 5000, "red"]
    (tmp_path / "a.csv").write_text("\n".join(["text", *texts]))
    settings = {"text": "text", "tokenizer": tokenizer, "pool": "mean"}
    summary = dfrt.run_batch(jobs.encoder(), tmp_path / "a.csv", out, client.scheduler.address, **settings)
    assert (summary.bad_rows, summary.truncated_rows) == (0, 1)
    assert read(out)["truncated"] == [False] * 40 + [True, False]
    np.testing.assert_allclose(
        read(out)["embedding"], [jobs.hidden_of(x).mean(axis=0) for x in texts], atol=1e-4
    )


def test_rerunning_into_an_old_folder(client, tmp_path, out, small_parts):
    assert_complete(run(linear(), save_rows(tmp_path / "a.parquet", 200), out, client, keep="id"), 200)
    shorter = save_rows(tmp_path / "b.parquet", 5)
    with pytest.raises(dfrt.Error, match="the source has changed"):
        run(linear(), shorter, out, client, keep="id")
    assert_complete(read(out), 200)
    assert_complete(run(linear(), shorter, out, client, keep="id", overwrite=True), 5)


def test_a_full_disk(client, tmp_path, out, small_parts, monkeypatch):
    from dataflow_rt.batch.output import Output

    def fill_after_three_parts(self, *part, commit=Output.commit):
        if len(parts(out)) >= 3:
            (out / ".draft").symlink_to("/dev/full")
        commit(self, *part)

    source = save_rows(tmp_path / "a.parquet", 300)
    with monkeypatch.context() as patch:
        patch.setattr(Output, "commit", fill_after_three_parts)
        with pytest.raises(dfrt.Error, match=r"No space left on device.*resumes"):
            run(linear(), source, out, client, keep="id")
    assert sorted(os.listdir(out))[:3] == [UNFINISHED, "_job.json", "_lock"]
    assert not pins(client)
    kept = len(pq.read_table(parts(out)))
    assert dfrt.run_batch(linear(), source, out, client, keep="id").resumed_rows == kept >= 48
    assert_complete(read(out), 300)


def test_a_killed_worker(client, tmp_path, out, small_parts):
    def die_once(row):
        if row["id"] == 100 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return row["x"]

    source = save_rows(tmp_path / "a.parquet", 300)
    assert_complete(run(linear(), source, out, client, keep="id", preprocess=die_once), 300)
    assert (tmp_path / "died").exists()


@pytest.mark.parametrize("own_cluster", [False, True])
def test_a_row_that_kills_its_worker(request, tmp_path, out, own_cluster):
    def die(row):
        if row["id"] == 20:
            os.kill(os.getpid(), signal.SIGKILL)
        return row["x"]

    where = {"workers": 2} if own_cluster else {"client": request.getfixturevalue("client")}
    columns = run(linear(), save_rows(tmp_path / "a.parquet", 60), out, keep="id", preprocess=die, **where)
    assert "killed its worker" in columns["error"][20]
    assert columns["y"][20] is None
    columns["error"][20], columns["y"][20] = None, (features(21)[20] @ WEIGHTS).tolist()
    assert_complete(columns, 60)


@pytest.mark.parametrize(
    ("how", "where"),
    [(signal.SIGKILL, "--scheduler"), (signal.SIGKILL, "--workers"), (signal.SIGINT, "--workers")],
)
def test_a_killed_client_resumes_without_redoing_its_parts(request, tmp_path, out, how, where):
    client = request.getfixturevalue("client") if where == "--scheduler" else None
    (tmp_path / "slow.py").write_text(SLOW_FUNCTIONS.replace('os.environ["JOB_FOLDER"]', repr(str(tmp_path))))
    job = [
        jobs.save_linear(tmp_path / "m.onnx"),
        save_rows(tmp_path / "a.parquet", 5000),
        out,
        "--keep",
        "id",
    ]
    job += ["--preprocess", f"{tmp_path}/slow.py:slowly"]
    arguments = jobs.command(*job, where, client.scheduler.address if client else 2)
    # A shell's background jobs inherit an ignored SIGINT, and the tests may be one.
    as_in_a_terminal = {
        "start_new_session": True,
        "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    }
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, **as_in_a_terminal) as process:
        try:
            wait_until(lambda: out.exists() and parts(out))
            children = psutil.Process(process.pid).children(recursive=True)
            if how == signal.SIGINT:
                os.killpg(process.pid, how)  # Ctrl-C reaches the workers too.
            else:
                process.kill()
            errors = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    if how == signal.SIGINT:
        assert process.returncode == 130
        assert "the same command resumes" in errors
        assert "Traceback" not in errors
    wait_until(lambda: not any(map(is_alive, children)) and not (client and pins(client)))
    assert (out / UNFINISHED).exists()
    committed = pq.read_table(parts(out))["id"].to_pylist()
    (tmp_path / "hurry").touch()
    (tmp_path / "seen").unlink()
    finished = jobs.run_command(*job)
    assert finished.returncode == 0, finished.stderr
    assert not set(committed) & set(map(int, (tmp_path / "seen").read_text().split()))
    assert_complete(read(out), 5000)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture(scope="module")
def distant(tmp_path_factory):
    """Workers with a cache of their own, where alone they look for models."""
    cache = tmp_path_factory.mktemp("distant")
    with users_cluster(0, env={"DATAFLOW_RT_CACHE": str(cache)}) as client:
        yield client, cache


def requests_for(client, model):
    return client.get_events(f"dataflow-rt-wanted-{model.engine.artifact.name}")


def test_late_joiners_that_cannot_see_the_models_folder(distant, tmp_path, out, small_parts, monkeypatch):
    client, cache = distant
    monkeypatch.setattr("dataflow_rt.scheduler.shipping.PIECE_BYTES", 1000)
    weights = np.random.default_rng().integers(0, 9, (3, 200)).astype(np.float32)
    (tmp_path / "model").mkdir()
    model = dfrt.compile(jobs.save_linear(tmp_path / "model/m.onnx", weights, external=True), backend="numpy")
    shutil.rmtree(tmp_path / "model")

    def wait_for_both(row):
        (tmp_path / f"worker-{os.getpid()}").touch()
        time.sleep(0 if len(list(tmp_path.glob("worker-*"))) > 1 else 0.05)
        return row["x"]

    client.cluster.scale(0)
    wait_until(lambda: not client.nthreads())
    with ThreadPoolExecutor() as pool:
        job = pool.submit(
            run, model, save_rows(tmp_path / "a.parquet", 1000), out, client, preprocess=wait_for_both
        )
        wait_until(lambda: pins(client) or job.done())
        client.cluster.scale(1)
        wait_until(lambda: parts(out) or job.done())
        client.cluster.scale(2)
        assert job.result()["y"] == (features(1000) @ weights).tolist()
    assert len(list(tmp_path.glob("worker-*"))) == 2
    assert len(requests_for(client, model)) == 1
    assert (cache / "artifacts" / model.engine.artifact.name).is_dir()
    assert not pins(client)


def test_pickled_models_and_their_tasks_reach_distant_workers(distant):
    client, _ = distant
    client.cluster.scale(2)
    client.wait_for_workers(2)
    x, models = features(4), [linear(WEIGHTS + step) for step in (1, 2, 3)]
    with client.as_current():
        call = partial(lambda model, _: (model.run({"x": x})["y"], model.engine.threads), models[0])
        futures = [client.submit(call, worker, workers=[worker]) for worker in client.nthreads()]
        for y, threads in client.gather(futures):
            np.testing.assert_array_equal(y, x @ (WEIGHTS + 1))
            assert threads == 1
        np.testing.assert_array_equal(client.get(*models[1].task_graph({"x": x}))[0], x @ (WEIGHTS + 2))
        lazy = dfrt.predict(models[2], da.from_array(x, (1, 3)))
        np.testing.assert_array_equal(client.compute(lazy).result(), x @ (WEIGHTS + 3))
    assert [len(requests_for(client, model)) for model in models] == [1, 1, 1]


@pytest.mark.parametrize("shared_disk", [True, False])
def test_images_are_sent_only_to_workers_that_cannot_see_them(
    client, tmp_path, out, monkeypatch, shared_disk
):
    from dataflow_rt.batch.encoders.images import ImageEncoder
    from tests.batch.test_images import UNSCALED, colours_model

    (tmp_path / "photos").mkdir()
    for index in range(40):
        Image.new("L", (8, 8), index).save(tmp_path / "photos" / f"{index}.png")
    sent, with_contents = [], ImageEncoder.with_contents
    monkeypatch.setattr(ImageEncoder, "with_contents", lambda *given: sent.append(1) or with_contents(*given))
    source = tmp_path / "photos"
    if not shared_disk:  # This path leads to the photos in this process alone.
        monkeypatch.chdir(source)
        monkeypatch.setattr("dataflow_rt.batch.sources.listing.Listing.folder", "/proc/self/cwd")
    columns = run(colours_model(), source, out, client, image_size=2, **UNSCALED)
    np.testing.assert_allclose(np.array(columns["y"])[:, 0], range(40), atol=1e-3)
    assert bool(sent) != shared_disk


def test_our_own_cluster_is_loopback_only_and_gives_each_worker_its_share():
    environment = dict(os.environ)
    with local_cluster([2, 1], gpus=["3", "5"]) as client:
        seen = client.run(
            lambda dask_worker: (dask_worker.state.nthreads, os.environ["CUDA_VISIBLE_DEVICES"])
        )
        assert sorted(seen.values()) == [(1, "5"), (2, "3")]
        processes = map(psutil.Process, [os.getpid(), *client.run(os.getpid).values()])
        sockets = [x for process in processes for x in process.net_connections() if x.status == "LISTEN"]
        assert {x.laddr.ip for x in sockets} == {"127.0.0.1"}
        model = linear()
        threads = client.gather(
            [client.submit(lambda m, _: m.engine.threads, model, x, workers=[x]) for x in seen]
        )
        assert sorted(threads) == [1, min(2, usable_cores())]
    assert dict(os.environ) == environment
    assert dask.config.get("distributed.scheduler.allowed-failures") > 0


def test_there_are_no_more_gpu_workers_than_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,2")
    assert hosting._choose_gpus(2) == ["4", "2"]
    with pytest.raises(dfrt.Error, match="--workers is 3, and 2 are visible"):
        hosting._choose_gpus(3)
