"""Show a job's time and memory as its source grows, and what a chunk costs the client and the scheduler.

The model is small, so that everything around it shows. The cluster is a scheduler and two workers, each a
process of its own on loopback.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from distributed import Client

import dataflow_rt as dfrt
from benchmarks import timing

FEATURES, HIDDEN, CLASSES = 64, 512, 16
LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
Processes = dict[str, list[psutil.Process]]


def save_perceptron(path: Path) -> None:
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        perceptron (float[n, {FEATURES}] x) => (float[n, {CLASSES}] y) {{
            a = MatMul(x, w0)  b = Relu(a)  c = MatMul(b, w1)  d = Relu(c)  y = MatMul(d, w2)
        }}""")
    rng = np.random.default_rng(0)
    for index, shape in enumerate([(FEATURES, HIDDEN), (HIDDEN, HIDDEN), (HIDDEN, CLASSES)]):
        weights = rng.normal(0, 0.05, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{index}"))
    onnx.save(model, path)


def _save_source(path: Path, rows: int) -> Path:
    values = np.random.default_rng(0).random(rows * FEATURES, np.float32)
    table = pa.table({"id": np.arange(rows), "x": pa.FixedSizeListArray.from_arrays(values, FEATURES)})
    pq.write_table(table, path, use_dictionary=False)
    return path


@contextmanager
def _cluster(folder: Path) -> Iterator[tuple[Client, Processes]]:
    card = folder / "scheduler.json"
    card.unlink(missing_ok=True)
    with ExitStack() as stack:

        def start(*arguments: str) -> psutil.Process:
            command = [sys.executable, "-m", "dask", *arguments, *LOOPBACK, "--scheduler-file", str(card)]
            process = stack.enter_context(psutil.Popen(command, stderr=subprocess.DEVNULL))
            stack.callback(process.kill)
            return process

        processes = {
            "scheduler": [start("scheduler", "--port", "0")],
            "worker": [start("worker", "--nthreads", "1", "--no-nanny") for _ in range(2)],
        }
        client = stack.enter_context(Client(scheduler_file=str(card), set_as_default=False))
        client.wait_for_workers(2, timeout=60)
        yield client, processes


def _watch(arguments: list[object], others: Processes) -> dict[str, object]:
    """The command's time, and the most memory that a process of each kind held."""
    command = [sys.executable, "-m", "dataflow_rt", "batch", "--overwrite", "--quiet", *map(str, arguments)]
    began, peaks = time.perf_counter(), dict.fromkeys(["client", *others], 0)
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as job:
        while job.poll() is None:
            for kind, processes in {"client": [job], **others}.items():
                with suppress(psutil.NoSuchProcess):
                    peaks[kind] = max(peaks[kind], *(x.memory_info().rss for x in processes))
            time.sleep(0.02)
    if job.returncode:
        sys.exit(job.returncode)
    seconds = time.perf_counter() - began
    return {"seconds": f"{seconds:.1f}", **{f"{kind}, MiB": peak >> 20 for kind, peak in peaks.items()}}


def _overheads(model: Path, source: Path, folder: Path) -> list[dict[str, object]]:
    """Processor time for each chunk and for each megabyte, from a job of many chunks and one of few."""
    small = _save_source(folder / "small.parquet", 8000)
    work, seconds = [], []
    with _cluster(folder) as (client, processes), dfrt.compile(model) as compiled:
        watched = [psutil.Process(), *processes["scheduler"]]

        def counters() -> np.ndarray:
            tasks = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
            return np.array([tasks, *(sum(process.cpu_times()[:2]) for process in watched)])

        for path, most_rows in [(small, 1 << 16), (small, 16), (source, 1 << 16)]:
            before = counters()
            with patch("dataflow_rt.batch.chunks._MOST_ROWS", most_rows):
                rows = dfrt.run_batch(
                    compiled, path, folder / "out", client, overwrite=True, progress=False
                ).rows
            tasks, *used = counters() - before
            work.append([tasks, rows * 4 * (FEATURES + CLASSES) / 1e6])
            seconds.append(used)
    costs = np.linalg.solve(work[1:], seconds[1:]).T * 1e3  # The first job only warms up.
    return [
        {"process": name, "ms a chunk": f"{chunk:.1f}", "ms a megabyte": f"{megabyte:.1f}"}
        for name, (chunk, megabyte) in zip(["client", "scheduler"], costs, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 300_000, 1_000_000, 3_000_000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, out = folder / "model.onnx", folder / "out"
        save_perceptron(model)
        sources = {rows: _save_source(folder / f"{rows}.parquet", rows) for rows in options.rows}
        _watch([model, sources[min(sources)], out], {})  # Fills the cache.
        lines: list[dict[str, object]] = []
        for rows, source in sources.items():
            lines.append(
                {"where": "one process", "rows": f"{rows:,}", **_watch([model, source, out, "--keep=id"], {})}
            )
        for rows, source in sources.items():
            with _cluster(folder) as (client, processes):
                job = [model, source, out, "--keep=id", "--scheduler", client.scheduler.address]
                lines.append({"where": "two workers", "rows": f"{rows:,}", **_watch(job, processes)})
            assert np.array_equal(pq.read_table(out, columns=["id"])["id"], np.arange(rows))
        print(timing.report(lines, ["dataflow-rt", "distributed"]))
        print(f"\n{timing.table(_overheads(model, sources[max(sources)], folder))}")


if __name__ == "__main__":
    main()
